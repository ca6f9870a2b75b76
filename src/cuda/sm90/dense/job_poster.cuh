// The warp that turns a block's list into jobs for the others.
#pragma once

#include "cuda/sm90/dense/pipeline.cuh"
#include "cuda/tile/soft_cap.cuh"

namespace foveal::cuda::sm90::dense {

template <Shape kShape>
class JobPoster {
 public:
  FOVEAL_DEVICE JobPoster(const Arguments& arguments, Shared<kShape>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  /// By the whole warp, like the next two. The barriers need not exist yet.
  FOVEAL_DEVICE void open_list() const {
    shared_.tiles.open_list(arguments_.plan);
    if (lane_index() == 0) position() = {};
  }

  /// It takes only what an engine's step has, so that its code is short.
  FOVEAL_DEVICE void post_usual_jobs() const {
    if (problem_.batch.is_plain && !problem_.mask.narrows_window()) post_listed_jobs<true>();
  }

  FOVEAL_DEVICE void post_other_jobs() const {
    __syncwarp();
    if (!__any_sync(kAllLanes, shared_.tiles.items().empty())) post_listed_jobs<false>();
    shared_.tiles.check_plan(problem_, arguments_.plan);
    if (lane_index() != 0) return;
    while (!shared_.tiles.empty(arguments_.plan) &&
           shared_.tiles.next(problem_, arguments_.plan, arguments_.partials, free_job().tile))
      post<false>(free_job());
    free_job().blocks = 0;
    shared_.job_barriers.ready[position()].arrive();
  }

 private:
  FOVEAL_DEVICE auto& position() const { return shared_.next_job; }  // In a register it would spill.

  FOVEAL_DEVICE Job& free_job() const {
    shared_.job_barriers.free.wait_for_last_lap(position(), "job free");
    return shared_.jobs[position().stage()];
  }

  template <bool kIsUsual>
  FOVEAL_DEVICE void post(Job& job) const {
    core::forget_stores();
    job.readable = problem_.mask.window.keys_of(job.tile.request);
    problem_.mask.find_part<kIsUsual ? core::Masking::kWindow : core::Masking::kAll>(job.tile.request,
                                                                                     job.mask);
    if (!kIsUsual && problem_.mask.has_bounds()) {
      job.readable = job.readable.intersect(
          problem_.mask.bounds.between(job.mask.bounds, 0, job.tile.request.queries - 1));
    }
    describe(job, kIsUsual ? job.tile.request.index : problem_.table_row(job.tile.request));
    shared_.job_barriers.ready[position()].arrive();
    position().advance();
  }

  /// For as long as runs have one leg.
  template <bool kIsUsual>
  FOVEAL_DEVICE void post_listed_jobs() const {
    for (;;) {
      __syncwarp();
      Job& job = free_job();
      if (lane_index() == 0) take_item<kIsUsual>(job.tile);
      __syncwarp();
      // A vote, since the first lane goes on to write this tile again.
      if (__any_sync(kAllLanes, job.tile.rows.empty())) return;
      if (!kIsUsual && problem_.mask.narrows_window()) narrow_to_ranges(job.tile);
      if (__any_sync(kAllLanes, core::may_have_legs(arguments_.plan.rule, job.tile))) {
        if (lane_index() == 0) shared_.tiles.items().put_back();
        return;
      }
      if (lane_index() == 0) post<kIsUsual>(job);
    }
  }

  /// The list's next item that has rows, as if the mask were only its window. At the list's end it has none.
  template <bool kIsUsual>
  FOVEAL_DEVICE void take_item(core::Tile& tile) const {
    ItemOrder& items = shared_.tiles.items();
    tile.rows = {};
    while (tile.rows.empty() && !items.empty())
      core::resolve<core::Masking::kWindow, kIsUsual, core::Masking::kAll>(problem_, arguments_.plan,
                                                                           items.next(arguments_.plan), tile);
  }

  /// By the whole warp: one thread would take longer over the ranges than the consumers over a short tile.
  FOVEAL_DEVICE void narrow_to_ranges(core::Tile& tile) const {
    // The queue's own bounds may be wider. An invariant row's legs must not depend on who finds them.
    if (problem_.batch_invariant && core::may_have_legs(arguments_.plan.rule, tile)) return;
    const core::Range queries = problem_.queries_of(tile.rows);
    core::Mask::RequestPart part{};
    problem_.mask.find_part(tile.request, part);
    core::Range hull{tile.keys.end, 0};
#pragma unroll 1
    for (int query = queries.begin + lane_index(); query < queries.end; query += kWarpSize) {
      const core::Range own = problem_.mask.keys_by(part, tile.request, query);
      if (!own.empty()) hull = {core::lesser(hull.begin, own.begin), core::greater(hull.end, own.end)};
    }
    hull = {__reduce_min_sync(kAllLanes, hull.begin), __reduce_max_sync(kAllLanes, hull.end)};
    if (lane_index() == 0) tile.keys = tile.keys.intersect(hull);
    __syncwarp();
  }

  FOVEAL_DEVICE void describe(Job& job, int table_row) const {
    const core::Tile& tile = job.tile;
    const core::SlidingWindow& window = problem_.mask.window;
    job.staged = {};
    if (arguments_.staged != nullptr && !tile.keys.empty())
      job.staged = arguments_.staged[tile.request.index];
    job.pages = problem_.batch.page_table.address(table_row);
    job.first_key = tile.keys.begin - arguments_.key_alignment.remainder(tile.keys.begin);
    job.blocks = core::greater(core::ceil_div(tile.keys.end - job.first_key, kShape.block), 1);
    job.short_consumers = 0;
    // The short step's code starts cold, which only several jobs make up for.
    constexpr int kLeastJobs = 4;
    const bool may_end_short =
        kShape.has_short_step() && job.blocks > 1 && shared_.tiles.items().count() >= kLeastJobs;
#pragma unroll 1
    for (int consumer = 1; consumer <= kShape.consumers && may_end_short; ++consumer) {
      const int last_row = tile.rows.begin + core::lesser(tile.rows.size(), consumer * kConsumerRows) - 1;
      const int last_query = problem_.group.quotient(last_row);
      const int end = core::lesser(window.between(tile.request, 0, last_query).end, tile.keys.end);
      if (end - job.first_key <= (job.blocks - 1) * kShape.block + kShape.short_block())
        job.short_consumers = consumer;
    }
    describe_scores(job);
  }

  FOVEAL_DEVICE void describe_scores(Job& job) const {
    const core::ScoreModifier& scores = problem_.scores;
    if constexpr (kShape.scores == Scores::kCapped) {
      const core::RowScores own = scores.of_kv_head(job.tile.request.index, job.tile.kv_head);
      job.scale = tile::SoftCap::scale(own);
      job.cap_factor = tile::SoftCap::factor(own);
    } else if constexpr (kShape.scores != Scores::kGeneral) {
      job.scale = scores.plain_scale(job.tile.request.index, job.tile.kv_head);
    }
  }

  const Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kShape>& shared_;
};

}  // namespace foveal::cuda::sm90::dense
