// From a plan, however stale, to the tiles that a worker computes.
//
//   the worker's items, but for requests that have changed  \  runs  ->  legs, each a tile
//   its share of those requests, as whole items             /
//
// A run is one leg, unless its sum would be too long, or its request has pieces that no other worker takes.
// Then the worker folds each leg's result into those before it, just as the merge would.
#pragma once

#include "core/plan.h"

namespace foveal::core {

/// An item, checked against today's lengths; it has no rows if it no longer holds. A tile's
/// outer pieces stretch to what it sees now, so new key lengths cost only balance.
template <Masking kMasking = Masking::kAll, bool kIsPlain = false, Masking kOfRequest = kMasking>
FOVEAL_HD void resolve(const AttentionProblem& problem, const PlanView& plan, const WorkItem& item,
                       Tile& run) {
  run.request =
      kIsPlain ? problem.batch.plain_request(item.request) : problem.request<kOfRequest>(item.request);
  run.kv_head = item.kv_head;
  run.partial_row = run.result_row = item.partial_row;
  run.leg = {};
  forget_stores();
  run.rows = plan.fits(problem, item.request, run.request) ? item.rows : Range{};
  forget_stores();
  const Range planned{item.is_first_piece ? 0 : item.keys.begin,
                      item.is_last_piece ? kMaxInt : item.keys.end};
  run.keys = problem.mask.keys_of_any<kMasking>(run.request, problem.queries_of(run.rows)).intersect(planned);
}

/// A quick test that spares most runs the work below.
FOVEAL_HD bool may_have_legs(const SplitRule& rule, const Tile& run) {
  return run.keys.size() > rule.longest_sum || (run.is_whole() && run.request.keys > rule.longest_uncut);
}

FOVEAL_HD EvenCuts legs_of(const AttentionProblem& problem, const SplitRule& rule, const Tile& run) {
  const Request& request = run.request;
  if (run.is_whole()) {
    const EvenCuts pieces = rule.even_cuts(problem.mask.window.keys_of(request), request.queries);
    if (pieces.count > 1 && pieces.size <= rule.longest_sum) return pieces;
  }
  return EvenCuts::covering(run.keys, run.keys.begin, rule.longest_sum);
}

/// Turns a copy of a run into one of its legs. `turn` counts the legs that have used `owner`'s slots.
FOVEAL_HD void narrow_to_leg(Tile& run, const EvenCuts& legs, int index, const Partials& partials, int owner,
                             unsigned turn) {
  if (legs.count == 1) return;
  run.keys = run.keys.intersect(legs.piece(index));
  run.leg = {index > 0, index + 1 < legs.count, static_cast<uint8_t>(turn % Partials::kLegSlots)};
  run.partial_row = partials.slot(owner, run.leg.turn);
}

/// A worker's share of the requests for which the plan doesn't hold. Each request is looked at by its own
/// group of workers, which then take its tiles in turn.
class UnplannedItems {
 public:
  UnplannedItems() = default;
  FOVEAL_HD UnplannedItems(const PlanView& plan, int worker, bool may_be_any)
      : request_(may_be_any ? first_request(plan, worker) : plan.requests) {}

  /// Of those that the worker looks at, as do all of its cluster. The others follow at each `step`.
  FOVEAL_HD static int first_request(const PlanView& plan, int worker) {
    return plan.request_divisor.remainder(worker >> plan.cluster_shift);
  }
  FOVEAL_HD static int step(const PlanView& plan) { return plan.workers >> plan.cluster_shift; }

  /// A quick test, which `lanes` threads can share.
  FOVEAL_HD static bool suspects_any(const AttentionProblem& problem, const PlanView& plan, int worker,
                                     int lane = 0, int lanes = 1) {
    bool suspects = !plan.is_written();
    if (plan.marks == nullptr) return suspects;
    if (problem.batch_invariant) return true;
    FOVEAL_ROLLED
    for (int index = first_request(plan, worker) + lane * step(plan); index < plan.requests;
         index += lanes * step(plan)) {
      suspects |= plan.marks[index].queries != problem.batch.request(index).queries;
    }
    return suspects;
  }

  FOVEAL_HD bool empty(const PlanView& plan) const { return request_ >= plan.requests; }

  /// `run` gets no rows if this step finds none.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD void next(const AttentionProblem& problem, const PlanView& plan, int worker, Tile& run) {
    run.request = problem.request(request_);
    forget_stores();
    const bool is_stale = !plan.is_written() || !plan.fits(problem, request_, run.request);
    int rows = run.request.queries * problem.group.value();
    if (!is_stale || !plan.unplanned_rows.contains(rows)) rows = 0;
    const int cluster = worker >> plan.cluster_shift;
    const int members = plan.request_divisor.quotient(step(plan) - 1 - first_request(plan, worker)) + 1;
    const int tile = plan.request_divisor.quotient(cluster) + members * taken_++;
    const int64_t first_row =
        int64_t{worker + ((tile / problem.kv_heads - cluster) << plan.cluster_shift)} * plan.tile_rows;
    run.kv_head = tile % problem.kv_heads;
    run.rows = {clamp_to_int(first_row, 0, rows), clamp_to_int(first_row + plan.tile_rows, 0, rows)};
    run.keys = problem.mask.keys_of_any<kMasking>(run.request, problem.queries_of(run.rows));
    run.partial_row = run.result_row = kWhole;
    run.leg = {};
    if (!run.rows.empty()) return;
    request_ += step(plan);
    taken_ = 0;
  }

 private:
  int request_;
  int taken_ = 0;  ///< Of that request's tiles.
};

/// A worker's runs: those of its list, then the unplanned ones.
struct RunQueue {
  Range items;
  UnplannedItems unplanned;

  FOVEAL_HD bool empty(const PlanView& plan) const { return items.empty() && unplanned.empty(plan); }

  /// It may have no rows.
  FOVEAL_HD Tile next(const AttentionProblem& problem, const PlanView& plan, int worker) {
    Tile run;
    if (items.empty()) {
      unplanned.next(problem, plan, worker, run);
    } else {
      resolve(problem, plan, plan.item(worker, items.begin++), run);
    }
    return run;
  }
};

}  // namespace foveal::core
