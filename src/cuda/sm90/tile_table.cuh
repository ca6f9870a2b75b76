// A worker's next tiles, resolved all at once into shared memory. Each takes several dependent loads, which
// would otherwise stall the pipeline at every tile.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm90/key_blocks.cuh"

namespace foveal::cuda::sm90 {

/// The kernels that gather their keys have one warpgroup that scores them and two that load them.
inline constexpr int kBlockThreads = 3 * kWarpgroupSize;
inline constexpr int kLoaderThreads = 2 * kWarpgroupSize;
inline constexpr int kLoaderWarps = kLoaderThreads / kWarpSize;

enum BarrierName : int { kWholeBlock, kScorers, kLoaders, kFirstFreeBarrier };

/// Where a sparse tile ends without the invalid tail of its last list. By a whole warp.
FOVEAL_DEVICE int end_of_present_keys(const core::AttentionProblem& problem, const core::Tile& tile) {
  constexpr int kDepth = 12;
  const bool is_extra = problem.is_extra(tile.request, tile.keys.end - 1);
  const core::IndexArray indices = (is_extra ? problem.extra_lists : problem.lists).indices;
  const core::KvCache& cache = is_extra ? problem.extra : problem.k;
  const int outer = problem.q.batch_tokens.quotient(tile.request.index);
  const int inner = problem.q.batch_tokens.remainder(tile.request.index);
  const int list_begin = is_extra ? tile.request.extra_begin : 0;
  const int begin = max(tile.keys.begin - list_begin, 0);
  int end = is_extra ? tile.keys.end - list_begin : min(tile.keys.end, tile.request.main_keys);
  for (; end > begin; end -= kDepth * kWarpSize) {
    int last = -1;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int entry = max(end - 1 - i * kWarpSize - lane_index(), begin);
      last = max(last, cache.place_of_slot(indices(outer, inner, entry)).exists() ? entry : -1);
    }
    last = __reduce_max_sync(kAllLanes, last);
    if (last >= 0) return list_begin + last + 1;
  }
  return list_begin + begin;
}

template <int kCapacity>
class TileTable {
 public:
  FOVEAL_DEVICE const ListedTile& operator[](int index) const { return tiles_[index]; }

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
      tiles_[index] = {problem, tile};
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

  ListedTile tiles_[kCapacity];
  int done_;
  int left_;
};

}  // namespace foveal::cuda::sm90
