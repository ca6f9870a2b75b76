// The dense kernel's entry and launch. docs/kernels/dense.md explains its schedule.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm90/dense_consumer.cuh"
#include "cuda/sm90/dense_producer.cuh"
#include "cuda/tensor_map.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType, class Shape, bool kPlain>
__global__ __launch_bounds__(Shape::kThreads,
                             1) void dense_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kProducerRegisters = Shape::kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = Shape::kConsumers == 2 ? 232 : 160;
  static_assert(kPlain == (Shape::kMasking == core::Masking::kWindow));
  auto& shared = dynamic_shared<Shared<kType, Shape>>();
  if (threadIdx.x == 0) shared.init_barriers();
  if (threadIdx.x == kWarpSize && arguments.box_rows > 0) {
    ptx::prefetch_tensor_map(arguments.key_map);
    ptx::prefetch_tensor_map(arguments.value_map);
  }
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    Producer<kType, Shape>(arguments, shared).run();
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<kType, Shape, kPlain>(arguments, shared, warpgroup - 1).run();
  }
}

/// Describes the caches to the copy engine, if it can take them.
inline void map_caches(Arguments& arguments, int block) {
  const core::AttentionProblem& problem = arguments.problem;
  const bool paged = problem.batch.page_table.present();
  const int page_size = problem.k.page_size.value();
  const int box_rows = !paged ? block : page_size % 16 == 0 ? 16 : 8;
  if (problem.k.is_e4m3() || problem.v.is_e4m3() || (paged && page_size % box_rows != 0)) return;
  const auto keys = map_cache(problem.k, problem.kv_heads, box_rows);
  const auto values = map_cache(problem.v, problem.kv_heads, box_rows);
  if (!keys || !values) return;
  arguments.key_map = *keys;
  arguments.value_map = *values;
  arguments.box_rows = box_rows;
  if (paged) arguments.key_alignment = core::Divisor(box_rows);
}

template <DType kType, class Shape, bool kPlain>
void launch_dense(const core::AttentionProblem& problem, const core::PlanView& plan,
                  const core::Partials& partials, const core::Target& target) {
  Arguments arguments{{}, {}, problem, plan, partials, {problem, plan}, 0, {}, false};
  map_caches(arguments, Shape::kBlock);
  // A query then has the same blocks in any tile, so a prompt may be cut into chunks anywhere.
  if (problem.batch_invariant) arguments.key_alignment = core::Divisor(Shape::kBlock);
  arguments.fences_every_step = arguments.box_rows == 0 && !(problem.k.is_e4m3() && problem.v.is_e4m3());
  launch<dense_kernel<kType, Shape, kPlain>>(
      {static_cast<unsigned>(plan.workers), Shape::kThreads, sizeof(Shared<kType, Shape>)}, target,
      arguments);
}

}  // namespace foveal::cuda::sm90::dense
