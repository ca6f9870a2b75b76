// Attention on any card from Ampere on. All warps load and all compute, with one barrier a buffer:
//
//   buffer n      wait, expand | barrier | scores, softmax | wait, expand | barrier | values
//   buffer n - 1                         | refill ...
//
// docs/kernels/portable.md describes the schedule and the shapes.
#pragma once

#include <iterator>
#include <utility>

#include "cuda/launch.cuh"
#include "cuda/pipeline/tile_queue.cuh"
#include "cuda/sm80/attention_layout.cuh"
#include "cuda/sm80/key_stream.cuh"
#include "cuda/sm80/warp_rows.cuh"

namespace foveal::cuda::sm80 {

/// What is the same for all threads stays out of their registers.
template <int kKeys>
struct Control {
  TileFacts facts;
  StreamControl<kKeys> stream;
  pipeline::TileQueue<> tiles;
  bool is_done;
};

FOVEAL_DEVICE void study(const core::AttentionProblem& problem, TileFacts& facts) {
  const auto tile = pipeline::ListedTile::of(problem, facts.tile);
  facts.tile = tile;
  const bool is_scaled = is_scaled_late(problem) && !tile.keys.empty();
  facts.scale = is_scaled ? problem.scores.plain_scale(tile.request.index, tile.kv_head) : 1;
}

template <DType kType, int kShapeIndex>
__global__ __launch_bounds__(kMostWarps* kWarpSize,
                             1) void attention_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                      const __grid_constant__ core::PlanView plan,
                                                      const __grid_constant__ core::Partials partials,
                                                      const __grid_constant__ AttentionLayout layout,
                                                      const __grid_constant__ pipeline::Gathers gathers) {
  auto& control = dynamic_shared<Control<kShapes[kShapeIndex].key_block>>();
  static_assert(sizeof(control) <= kControlBytes);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp_index() == 0) control.tiles.start(problem, plan);
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) {
      control.is_done = !control.tiles.next(problem, plan, partials, control.facts.tile);
      if (!control.is_done) study(problem, control.facts);
    }
    __syncthreads();
    if (__any_sync(kAllLanes, control.is_done)) return;

    KeyStream<kType, kShapeIndex> stream(problem, layout, gathers, control.facts.tile, control.stream);
    WarpRows<kType, kShapeIndex>::note_cancelled(problem, control.facts);
    WarpRows<kType, kShapeIndex> rows(problem, layout, control.facts);
    while (true) {
      // Asked anew, under the wait for the buffer: the products leave no register for it.
      const uint32_t own_work = __any_sync(kAllLanes, rows.has_rows()) ? ~0U : Contents::kEnd;
      const Contents contents{stream.advance().bits & own_work};
      if (contents.has(Contents::kKeys))
        rows.weigh(stream.buffer(), contents.has(Contents::kNote), stream.note());
      if (contents.has(Contents::kValues)) rows.accumulate(stream.buffer());
      if (__any_sync(kAllLanes, contents.has(Contents::kEnd))) break;
    }
    if (rows.has_rows()) rows.finish(partials, stream.memory());
  }
}

template <DType kType>
void launch_attention(const core::AttentionProblem& problem, const core::PlanView& plan,
                      const core::Partials& partials, const AttentionLayout& layout,
                      const core::Target& target) {
  const LaunchShape grid{static_cast<unsigned>(plan.workers), layout.warps * kWarpSize,
                         static_cast<size_t>(layout.shared_bytes)};
  const pipeline::Gathers gathers(problem, plan);
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((kIndex == layout.shape
          ? launch<attention_kernel<kType, kIndex>>(grid, target, problem, plan, partials, layout, gathers)
          : void()),
     ...);
  }
  (std::make_integer_sequence<int, std::size(kShapes)>());
}

}  // namespace foveal::cuda::sm80
