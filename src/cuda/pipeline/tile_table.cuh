// A worker's next tiles, resolved all at once into shared memory. Each takes several dependent loads, which
// would otherwise stall the pipeline at every tile.
#pragma once

#include "core/runs.h"
#include "cuda/pipeline/key_walk.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda::pipeline {

enum BarrierName : int { kWholeBlock, kLoaders, kFirstKernelBarrier };

/// Where a sparse tile ends without the invalid tail of its last list. By a whole warp.
FOVEAL_DEVICE int end_of_present_keys(const Gathers& gathers, const ListedTile& tile) {
  constexpr int kDepth = 4;
  const int list_begin = tile.keys.end > tile.request.extra_begin ? tile.request.extra_begin : 0;
  const KeySpan list(gathers, tile, max(tile.keys.begin, list_begin), core::kMaxInt);
  int last = -1;
#pragma unroll 1
  for (int end = warp_uniform(list.keys().size()); (end > 0) & (last < 0); end -= kDepth * kWarpSize) {
    const auto own_key = [&](int i) { return max(end - 1 - i * kWarpSize - lane_index(), 0); };
    int entries[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) entries[i] = list.fetch_index(own_key(i));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) last = max(last, list.may_lead_to_row(entries[i]) ? own_key(i) : -1);
    last = __reduce_max_sync(kAllLanes, last);
  }
  return list.keys().begin + last + 1;
}

/// With `kLegEndsRound`, a kernel can fold each leg between two rounds, when its registers are free.
/// Without `kTakesLists` no call is sparse. The loaders are neighbouring warps.
template <int kCapacity, int kBlockThreads, int kLoaderThreads, core::Masking kMasking, bool kTakesLists,
          bool kLegEndsRound>
class TileTable {
 public:
  FOVEAL_DEVICE const ListedTile& operator[](int index) const { return tiles_[index]; }

  FOVEAL_DEVICE int size() const { return size_; }

  /// Calls `run()` for each tableful of the block's tiles. All threads call it; the loaders fill the table.
  /// The first to finish lets the next kernel start.
  template <bool kIsLoader, class Run>
  FOVEAL_DEVICE void for_each_round(const core::AttentionProblem& problem, const Gathers& gathers,
                                    const core::PlanView& plan, const core::Partials& partials,
                                    const Run& run) {
    if constexpr (!kIsLoader) gathers.early_reads.prefetch();
    // Rounds are counted, since the compiler would compile a first one that it knew of apart.
    for (int round = 0;; round = warp_uniform(rounds_)) {
      if (round > 0) ptx::sync_threads(kWholeBlock, kBlockThreads);
      if constexpr (kIsLoader) fill(problem, gathers, plan, partials, round == 0);
      ptx::sync_threads(kWholeBlock, kBlockThreads);
      if (warp_uniform(size_) > 0) run();
      if (warp_uniform(rounds_) < 0) return ptx::allow_next_kernel();
    }
  }

 private:
  static constexpr int kLoaderWarps = kLoaderThreads / kWarpSize;
  static_assert(kCapacity < kLoaderThreads);

  /// Shorter lists are not worth searching for a tail of invalid indices.
  static constexpr int kLeastTrimmedKeys = 129;

  /// A loader resolves each item, which is all that it takes while every run is one leg. The other loaders
  /// look for requests that the plan doesn't fit.
  FOVEAL_DEVICE void fill(const core::AttentionProblem& problem, const Gathers& gathers,
                          const core::PlanView& plan, const core::Partials& partials, bool is_first) {
    const auto worker = block_index();
    const core::Range items = is_first ? plan.items_of(worker) : runs_.items;
    const int warp = warp_index() % kLoaderWarps;
    const int index = lane_index() * kLoaderWarps + warp;
    int size = min(items.size(), kCapacity);
    const bool looks = (index >= kCapacity) & is_first & (plan.marks != nullptr);
    core::WorkItem item{.request = core::UnplannedItems::first_request(plan, worker) +
                                   (index - kCapacity) * core::UnplannedItems::step(plan),
                        .rows = {0, 1}};
    if (index < size) item = plan.item(worker, items.begin + index);
    // The last loader suspects all the requests that are left.
    bool is_stale = (is_first & !plan.is_written()) |
                    (looks & (index == kLoaderThreads - 1) & (item.request < plan.requests));
    bool has_legs = !is_first & items.empty();
    bool is_void = false;
    if ((index < size) | (looks & (item.request < plan.requests))) {
      core::Tile run;
      __builtin_assume(kTakesLists || !problem.is_sparse);
      core::resolve<kMasking>(problem, plan, item, run);
      if (!looks) static_cast<core::Tile&>(tiles_[index]) = run;
      is_stale |= looks & run.rows.empty();
      is_void = !looks & run.rows.empty();
      has_legs |= !looks & core::may_have_legs(plan.rule, run);
    }
    const bool is_irregular = ptx::sync_threads_any(kLoaders, kLoaderThreads, is_stale | has_legs | is_void);
    if (index == 0) {
      runs_.items = {is_irregular ? items.begin : items.begin + size, items.end};
      size_ = size;
      if (is_first) {
        runs_.unplanned = {plan, worker, false};
        legs_done_ = turn_ = 0;
      }
    }
    if (is_irregular) [[unlikely]] {
      list_legs(problem, plan, partials, is_stale, has_legs);
      size = size_;
    }

    if (index == 0) rounds_ = runs_.empty(plan) ? -1 : 1;
    bool ends_invalid = false;
    if (index < size) {
      __builtin_assume(kTakesLists || !problem.is_sparse);
      const auto tile = ListedTile::of<kMasking>(problem, tiles_[index]);
      tiles_[index] = tile;
      if (kTakesLists && problem.is_sparse & (tile.keys.size() >= kLeastTrimmedKeys)) {
        const KeySpan last(gathers, tile, tile.keys.end - 1, 1);
        ends_invalid = !last.may_lead_to_row(last.fetch_index(0));
      }
    }
    if (!kTakesLists) return;
    __syncwarp();
    for (unsigned lanes = __ballot_sync(kAllLanes, ends_invalid); lanes != 0; lanes &= lanes - 1) {
      ListedTile& tile = tiles_[(__ffs(static_cast<int>(lanes)) - 1) * kLoaderWarps + warp];
      const int end = end_of_present_keys(gathers, tile);
      __syncwarp();
      if (lane_index() == 0) tile.keys.end = end;
    }
  }

  /// All loaders call it, and one warp takes a run at a time.
  FOVEAL_RARE_DEVICE void list_legs(const core::AttentionProblem& problem, const core::PlanView& plan,
                                    const core::Partials& partials, bool is_stale, bool has_legs) {
    has_legs = ptx::sync_threads_any(kLoaders, kLoaderThreads, is_stale | has_legs);
    is_stale = ptx::sync_threads_any(kLoaders, kLoaderThreads, is_stale);
    if (warp_index() % kLoaderWarps == 0)
      has_legs ? list_legs_as_warp(problem, plan, partials, is_stale) : drop_void_tiles();
    ptx::sync_threads(kLoaders, kLoaderThreads);
  }

  /// Where most tokens share their lists, nearly all items are void.
  FOVEAL_DEVICE void drop_void_tiles() {
    const int resolved = size_;
    int size = 0;
#pragma unroll 1
    for (int index = lane_index(); index - lane_index() < resolved; index += kWarpSize) {
      const core::Tile tile = tiles_[min(index, resolved - 1)];
      const bool is_kept = (index < resolved) & !tile.rows.empty();
      const unsigned kept = __ballot_sync(kAllLanes, is_kept);
      if (is_kept) static_cast<core::Tile&>(tiles_[size + __popc(kept & ((1U << lane_index()) - 1))]) = tile;
      size += __popc(kept);
    }
    __syncwarp();
    if (lane_index() != 0) return;
    runs_.items.begin += resolved;
    size_ = size;
  }

  FOVEAL_DEVICE void list_legs_as_warp(const core::AttentionProblem& problem, const core::PlanView& plan,
                                       const core::Partials& partials, bool is_stale) {
    const auto worker = block_index();
    core::RunQueue runs = runs_;
    if (is_stale) runs.unplanned = {plan, worker, true};
    int size = 0;
    int legs_done = legs_done_;
#pragma unroll 1
    while (size < kCapacity && !runs.empty(plan)) {
      core::RunQueue later = runs;
      const core::Tile run = later.next(problem, plan, worker);
      const core::EvenCuts cuts = core::legs_of(problem, plan.rule, run);
      const int legs = run.rows.empty() ? 0 : cuts.count;
      const int taken = min(min(legs - legs_done, kCapacity - size), kLegEndsRound ? 1 : kWarpSize);
      if (lane_index() < taken) {
        core::Tile& tile = tiles_[size + lane_index()];
        tile = run;
        core::narrow_to_leg(tile, cuts, legs_done + lane_index(), partials, worker,
                            turn_ + size + lane_index());
      }
      size += taken;
      legs_done += taken;
      if (legs_done == legs) {
        legs_done = 0;
        runs = later;
      }
      if (kLegEndsRound && legs > 1) break;
    }
    __syncwarp();
    if (lane_index() != 0) return;
    runs_ = runs;
    legs_done_ = legs_done;
    turn_ += size;
    size_ = size;
  }

  ListedTile tiles_[kCapacity];
  core::RunQueue runs_;  ///< That later rounds take.
  int legs_done_;        ///< Of the next run.
  unsigned turn_;
  int size_;
  int rounds_;  ///< Negative in the last one, else positive.
};

}  // namespace foveal::cuda::pipeline
