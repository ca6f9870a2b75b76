// How the warps of a dense kernel start, and how its consumers take turns.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/dense/block_loader.cuh"
#include "cuda/sm90/dense/job_poster.cuh"
#include "cuda/sm90/dense/query_loader.cuh"

namespace foveal::cuda::sm90::dense {

/// The consumers take turns at the tensor cores, so that one's softmax runs under another's products.
template <int kConsumers>
struct Turns {
  static FOVEAL_DEVICE void start(int consumer) {
    if (consumer == kConsumers - 1) pass(consumer);
  }
  static FOVEAL_DEVICE void wait(int consumer) { ptx::sync_threads(1 + consumer, 2 * kWarpgroupSize); }
  static FOVEAL_DEVICE void pass(int consumer) {
    ptx::arrive_threads(consumer + 1 < kConsumers ? 2 + consumer : 1, 2 * kWarpgroupSize);
  }
};

/// By every warp but the first. None has more than one task.
template <class Memory>
FOVEAL_DEVICE void set_up(const Arguments& arguments, Memory& shared, int warp) {
  constexpr int kFreeWarp = 1 + pipeline::EarlyReads::kRegions;
  if (warp < kFreeWarp) arguments.early_reads.prefetch_region(warp - 1);
  if (threadIdx.x == kFreeWarp * kWarpSize) {
    shared.init_barriers();
    ptx::fence_async_proxy();
  }
  if (threadIdx.x == (kFreeWarp + 1) * kWarpSize && arguments.box_rows > 0) {
    for (const Source& source : arguments.sources) ptx::prefetch_tensor_map(source.boxes.map);
  }
}

/// A kernel's body. In the first warpgroup each warp has one task, and runs as far ahead as its ring allows.
/// The others are consumers. `Memory` is a `Shared`, or derives from one.
template <DType kType, Shape kShape, class Consumer, class Memory = Shared<kShape>>
FOVEAL_DEVICE void run_roles(const Arguments& arguments) {
  static_assert(sizeof(Memory) <= kSharedLimit);
  constexpr int kProducerRegisters = kShape.consumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = kShape.consumers == 2 ? 232 : 160;
  __builtin_assume(!arguments.problem.is_sparse);
  auto& shared = dynamic_shared<Memory>();
  const int warp = warp_index();
  // All else waits for the first job, so its poster leaves the setting up to the others.
  if (warp == 0) {
    ptx::wait_for_previous_kernel();
    JobPoster<kShape>(arguments, shared).open_list();
  } else {
    set_up(arguments, shared, warp);
    ptx::wait_for_previous_kernel();
  }
  __syncthreads();
  if constexpr (kShape.cluster > 1) {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
  // The first of a mixed step's two kernels may have nothing to do. The other one checks the plan.
  if (arguments.plan.unplanned_rows.empty() && warp_uniform(shared.tiles.items().count()) == 0) {
    // If it is launched any sooner, that one takes 5 to 8 microseconds longer (H200).
    constexpr unsigned kLeastStay = 700;
    if (blockIdx.x == 0) ptx::spin(kLeastStay);
    return;
  }

  // Code past a kernel's first 64 KB starts cold, and ptxas lays these branches out last to first.
  const int warpgroup = warpgroup_index();
  if (warpgroup > 0) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(arguments, shared, warpgroup - 1).run();
  } else {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp >= 2) {
      BlockLoader<kType, kShape>(arguments, shared, warp - 2).run();
      ptx::allow_next_kernel();
    } else if (warp == 1) {
      QueryLoader<kShape>(arguments.problem, shared).run();
    } else {
      JobPoster<kShape>(arguments, shared).post_usual_jobs();
    }
  }
  // Asking anew who this is keeps the code at the end.
  if (warp_uniform(fresh_thread_index()) == 0) JobPoster<kShape>(arguments, shared).post_other_jobs();
}

/// A cluster lies along y, so that its blocks are one worker of the plan.
template <Shape kShape, class Memory = Shared<kShape>>
LaunchShape launch_shape(const core::PlanView& plan) {
  return {dim3(static_cast<unsigned>(plan.workers), kShape.cluster), kShape.threads(), sizeof(Memory),
          dim3(1, kShape.cluster)};
}

}  // namespace foveal::cuda::sm90::dense
