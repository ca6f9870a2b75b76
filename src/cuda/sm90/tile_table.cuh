// A worker's next tiles, resolved all at once into shared memory. Each takes several dependent loads, which
// would otherwise stall the pipeline at every tile.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm90/key_blocks.cuh"
#include "cuda/sm90/plan_prefetch.cuh"

namespace foveal::cuda::sm90 {

/// The kernels that gather their keys have one warpgroup that scores them and two that load them.
inline constexpr int kBlockThreads = 3 * kWarpgroupSize;
inline constexpr int kLoaderThreads = 2 * kWarpgroupSize;
inline constexpr int kLoaderWarps = kLoaderThreads / kWarpSize;

enum BarrierName : int { kWholeBlock, kScorers, kLoaders, kFirstFreeBarrier };

/// Where a sparse tile ends without the invalid tail of its last list. By a whole warp.
FOVEAL_DEVICE int end_of_present_keys(const core::AttentionProblem& problem, const Gathers& gathers,
                                      const ListedTile& tile) {
  constexpr int kDepth = 4;
  const int list_begin = tile.keys.end > tile.request.extra_begin ? tile.request.extra_begin : 0;
  const Stretch list(gathers, tile, max(tile.keys.begin, list_begin), core::kMaxInt);
  int last = -1;
#pragma unroll 1
  for (int end = warp_uniform(list.keys().size()); (end > 0) & (last < 0); end -= kDepth * kWarpSize) {
    const auto own_key = [&](int i) { return max(end - 1 - i * kWarpSize - lane_index(), 0); };
    core::IndexEntry entries[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) entries[i] = list.fetch_entry(problem, own_key(i));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) last = max(last, list.leads_to_row(entries[i]) ? own_key(i) : -1);
    last = __reduce_max_sync(kAllLanes, last);
  }
  return list.keys().begin + last + 1;
}

template <int kCapacity>
class TileTable {
 public:
  FOVEAL_DEVICE const ListedTile& operator[](int index) const { return tiles_[index]; }

  FOVEAL_DEVICE int size() const { return min(left_, kCapacity); }

  /// Calls `run()` for each tableful of the block's list. All threads call it; the loaders fill the table.
  template <bool kIsLoader, class Run>
  FOVEAL_DEVICE void for_each_round(const core::AttentionProblem& problem, const Gathers& gathers,
                                    const core::PlanView& plan, const Run& run) {
    if constexpr (!kIsLoader) prefetch_items(plan);
    for (int done = 0;; done += kCapacity) {
      if (done > 0) ptx::sync_threads(kWholeBlock, kBlockThreads);
      if constexpr (kIsLoader) fill(problem, gathers, plan, done);
      ptx::sync_threads(kWholeBlock, kBlockThreads);
      if (warp_uniform(left_) > 0) run();
      if (warp_uniform(left_) <= kCapacity) return;
      done = warp_uniform(done_);  // Frees a register during the run.
    }
  }

 private:
  /// Shorter lists are not worth searching for a tail of invalid indices.
  static constexpr int kLeastTrimmedKeys = 129;

  FOVEAL_DEVICE void fill(const core::AttentionProblem& problem, const Gathers& gathers,
                          const core::PlanView& plan, int done) {
    const core::Range items = plan.lists[blockIdx.x].items;
    const int warp = warp_index() % kLoaderWarps;
    const int index = lane_index() * kLoaderWarps + warp;
    if (index == 0) {
      done_ = done;
      left_ = items.size() - done;
    }
    bool ends_invalid = false;
    if (index < min(items.size() - done, kCapacity)) {
      const ListedTile tile(problem, core::resolve(problem, plan.items[items.begin + done + index]));
      tiles_[index] = tile;
      if (problem.is_sparse & (tile.keys.size() >= kLeastTrimmedKeys)) {
        const Stretch last(gathers, tile, tile.keys.end - 1, 1);
        ends_invalid = !last.leads_to_row(last.fetch_entry(problem, 0));
      }
    }
    __syncwarp();
    for (unsigned lanes = __ballot_sync(kAllLanes, ends_invalid); lanes != 0; lanes &= lanes - 1) {
      ListedTile& tile = tiles_[(__ffs(static_cast<int>(lanes)) - 1) * kLoaderWarps + warp];
      const int end = end_of_present_keys(problem, gathers, tile);
      __syncwarp();
      if (lane_index() == 0) tile.keys.end = end;
    }
  }

  ListedTile tiles_[kCapacity];
  int done_;
  int left_;
};

}  // namespace foveal::cuda::sm90
