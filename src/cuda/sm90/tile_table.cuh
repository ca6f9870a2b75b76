// A worker's next tiles, resolved all at once into shared memory. Each takes several dependent loads, which
// would otherwise stall the pipeline at every tile.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda::sm90 {

/// The kernels that gather their keys have one warpgroup that scores them and two that load them.
inline constexpr int kBlockThreads = 3 * kWarpgroupSize;
inline constexpr int kLoaderThreads = 2 * kWarpgroupSize;
inline constexpr int kLoaderWarps = kLoaderThreads / kWarpSize;

enum BarrierName : int { kWholeBlock, kScorers, kLoaders };

/// Where the keys that have a place end. By a whole warp.
FOVEAL_DEVICE int end_of_present_keys(const core::AttentionProblem& problem, const core::Tile& tile) {
  constexpr int kDepth = 8;
  const core::Request request = tile.request;
  const int begin = tile.keys.begin;
  for (int end = tile.keys.end; end > begin; end -= kDepth * kWarpSize) {
    const auto key = [&](int i) { return max(end - 1 - i * kWarpSize - lane_index(), begin); };
    core::IndexEntry entries[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) entries[i] = problem.fetch_entry(request, key(i));
    int last = -1;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (problem.place(request, key(i), entries[i]).exists()) last = max(last, key(i));
    }
    last = __reduce_max_sync(kAllLanes, last);
    if (last >= 0) return last + 1;
  }
  return begin;
}

template <int kCapacity>
class TileTable {
 public:
  FOVEAL_DEVICE const core::Tile& operator[](int index) const { return tiles_[index]; }

  FOVEAL_DEVICE int size() const { return min(left_, kCapacity); }

  /// Calls `run()` for each tableful of the block's list. All threads call it; the loaders fill the table.
  template <bool kIsLoader, class Run>
  FOVEAL_DEVICE void for_each_round(const core::AttentionProblem& problem, const core::PlanView& plan,
                                    const Run& run) {
    for (int done = 0;; done += kCapacity) {
      if (done > 0) ptx::sync_threads(kWholeBlock, kBlockThreads);
      if constexpr (kIsLoader) fill(problem, plan, done);
      ptx::sync_threads(kWholeBlock, kBlockThreads);
      if (warp_uniform(left_) > 0) run();
      if (warp_uniform(left_) <= kCapacity) return;
      done = warp_uniform(done_);  // Frees a register during the run.
    }
  }

 private:
  /// Shorter lists are not worth searching for a tail of invalid indices.
  static constexpr int kLeastTrimmedKeys = 129;

  FOVEAL_DEVICE void fill(const core::AttentionProblem& problem, const core::PlanView& plan, int done) {
    const core::Range items = plan.lists[blockIdx.x].items;
    const int warp = warp_index() % kLoaderWarps;
    const int index = lane_index() * kLoaderWarps + warp;
    if (index == 0) {
      done_ = done;
      left_ = items.size() - done;
    }
    bool ends_invalid = false;
    if (index < min(items.size() - done, kCapacity)) {
      const core::Tile tile = core::resolve(problem, plan.items[items.begin + done + index]);
      tiles_[index] = tile;
      ends_invalid = problem.is_sparse && tile.keys.size() >= kLeastTrimmedKeys &&
                     !problem.place(tile.request, tile.keys.end - 1).exists();
    }
    __syncwarp();
    for (unsigned lanes = __ballot_sync(kAllLanes, ends_invalid); lanes != 0; lanes &= lanes - 1) {
      core::Tile& tile = tiles_[(__ffs(static_cast<int>(lanes)) - 1) * kLoaderWarps + warp];
      const int end = end_of_present_keys(problem, tile);
      if (lane_index() == 0) tile.keys.end = end;
    }
  }

  core::Tile tiles_[kCapacity];
  int done_;
  int left_;
};

}  // namespace foveal::cuda::sm90
