// The one planning algorithm, for a CPU thread and for a GPU block.
//
//   units, by request, KV head and row      0 1 2 3 4 5 6 7 8
//   dealt in pairs to three teams           [0 1 6] [2 3 7] [4 5 8]
//   laid end to end, and cut by cost        [0 1 6 2] [2 3 7] [7 4 5 8]
//   each list back in the order of dealing  [0 1 6 2] [2 3 7] [4 5 8 7]
//
// Dealing makes neighbouring tiles run at the same time, so they share keys in L2. A pair is a late and an
// early band of rows, so under a causal mask all pairs cost the same and the teams stay in step. Where the
// teams end up unequal, the cuts move, into a tile's keys if that pays.
#pragma once

#include "core/attention_problem.h"
#include "core/plan.h"
#include "core/plan_layout.h"

namespace foveal::core {

/// Where a team starts: `block` blocks into the unit at `position` of the line.
struct Cut {
  int position;
  int block;
};

struct PlannerScratch {
  int64_t* first_unit;     ///< Of each request.
  int64_t* first_partial;  ///< Of each request, in rows.
  int64_t* cost_before;    ///< Each position of the line.
  Cut* cuts;

  FOVEAL_HD PlannerScratch(const PlanLayout& layout, void* memory)
      : first_unit(static_cast<int64_t*>(memory)),
        first_partial(first_unit + layout.requests + 1),
        cost_before(first_partial + layout.requests + 1),
        cuts(reinterpret_cast<Cut*>(cost_before + layout.unit_capacity + 1)) {}

  static size_t bytes(const PlanLayout& layout) {
    static_assert(sizeof(Cut) == sizeof(int64_t));
    const int64_t words = int64_t{2} * layout.requests + layout.unit_capacity + layout.teams + 4;
    return round_up<size_t>(static_cast<size_t>(words) * sizeof(int64_t), 16);
  }
};

/// The last index in [0, count) at which `holds` is true; it is true at 0, and once false it stays so.
template <class Predicate>
FOVEAL_HD int last_where(int count, const Predicate& holds) {
  int low = 0;
  FOVEAL_ROLLED
  while (count - low > 1) {
    const int middle = low + (count - low) / 2;
    (holds(middle) ? low : count) = middle;
  }
  return low;
}

/// The pieces that a request's keys have before any balancing.
class FixedPieces {
 public:
  FOVEAL_HD FixedPieces(const AttentionProblem& problem, const SplitRule& rule, const Request& request)
      : keys_(problem.mask.window.keys_of(request)),
        rule_(rule),
        cuts_(rule.even_cuts(keys_, request.queries)) {
    if (rule.splitting == Splitting::kByCount) cuts_.count = clamp_to_int(blocks(), 1, rule.value);
  }

  FOVEAL_HD int blocks() const { return ceil_div(keys_.size(), rule_.key_block); }
  FOVEAL_HD int count() const { return cuts_.count; }
  FOVEAL_HD Range keys(int piece) const { return {start(piece), start(piece + 1)}; }

  /// Leaves the request in one item.
  FOVEAL_HD void join() { cuts_.count = 1; }

 private:
  FOVEAL_HD int start(int piece) const {
    if (piece == 0) return keys_.begin;
    if (piece == count()) return keys_.end;
    if (rule_.has_even_cuts()) return cuts_.piece(piece).begin;
    return keys_.begin + static_cast<int>(int64_t{blocks()} * piece / count()) * rule_.key_block;
  }

  Range keys_;
  SplitRule rule_;
  EvenCuts cuts_;
};

/// An executor offers `for_each`, `prefix_sums`, `maximum` and `claim`; each of the first three ends in a
/// barrier. `kByCost` promises the usual rule, which halves the code.
template <bool kByCost = false>
class Planner {
 public:
  FOVEAL_HD Planner(const AttentionProblem& problem, const PlanLayout& layout, PlanView plan, void* scratch)
      : problem_(problem), layout_(layout), tiling_(layout.tiling), plan_(plan), scratch_(layout, scratch) {}

  template <class Executor>
  FOVEAL_HD void run(const Executor& executor) {
    count_units(executor);
    executor.prefix_sums(units_, scratch_.cost_before, [&](int position) {
      return int64_t{blocks(unit_at(position).keys)} + tiling_.item_cost;
    });
    place_cuts(executor);
    executor.for_each(layout_.teams, [&](int team) { write_lists(team); });
    executor.for_each(units_ + layout_.teams, [&](int index) { write_items(index, executor); });
  }

 private:
  struct Unit {
    int request_index;
    Request request;
    int first_head;
    int first_row;
    int piece;
    int pieces;
    Range keys;
  };

  FOVEAL_HD int rows_of(const Request& request) const { return request.queries * problem_.group.value(); }
  FOVEAL_HD int band_rows() const { return tiling_.tile_rows * layout_.row_lanes; }
  FOVEAL_HD int blocks(Range keys) const { return ceil_div(keys.size(), tiling_.key_block); }
  FOVEAL_HD Range keys_seen(const Request& request, Range rows) const {
    return problem_.mask.keys_of_any(request, problem_.queries_of(rows));
  }

  FOVEAL_HD SplitRule rule() const { return kByCost ? SplitRule{} : layout_.rule; }
  FOVEAL_HD bool cuts_by_cost() const { return rule().splitting == Splitting::kByCost; }
  FOVEAL_HD bool has_fixed_pieces() const { return !cuts_by_cost() && layout_.merge_capacity > 0; }
  FOVEAL_HD int64_t bands_of(const Request& request) const {
    return int64_t{ceil_div(rows_of(request), band_rows())} * (problem_.kv_heads / layout_.head_lanes);
  }

  /// A team's share of the whole cost, if invariant requests may stay in one item for the sake of speed.
  template <class Executor>
  FOVEAL_HD float share_for_folding(const Executor& executor) const {
    if (rule().splitting != Splitting::kByLength || tiling_.fold_slack_percent == 0) return 0;
    executor.prefix_sums(layout_.requests, scratch_.first_unit, [&](int index) {
      const Request request = problem_.request(index);
      return bands_of(request) * (FixedPieces(problem_, rule(), request).blocks() + tiling_.item_cost);
    });
    return static_cast<float>(scratch_.first_unit[layout_.requests]) / static_cast<float>(layout_.teams);
  }

  /// Whether items of this length would fill a share with little to spare.
  FOVEAL_HD bool is_better_folded(const FixedPieces& pieces, float share) const {
    const auto cost = static_cast<float>(pieces.blocks() + tiling_.item_cost);
    return share > 0 &&
           ceilf(share / cost) * cost * 100 <= share * static_cast<float>(100 + tiling_.fold_slack_percent);
  }

  template <class Executor>
  FOVEAL_HD void reserve_fixed_pieces(const Executor& executor) const {
    const float share = share_for_folding(executor);
    executor.prefix_sums(layout_.requests, scratch_.first_partial, [&](int index) {
      const Request request = problem_.request(index);
      const FixedPieces pieces(problem_, rule(), request);
      const bool is_shared =
          1 < pieces.count() && pieces.count() <= kMaxSplits && !is_better_folded(pieces, share);
      return is_shared ? int64_t{pieces.count()} * request.queries * problem_.heads : 0;
    });
  }

  /// As they become items.
  FOVEAL_HD FixedPieces pieces_of(int index, const Request& request) const {
    FixedPieces pieces(problem_, rule(), request);
    const int64_t* const rows = scratch_.first_partial + index;
    if (!has_fixed_pieces() || rows[0] == rows[1] || rows[1] > layout_.partial_capacity) pieces.join();
    return pieces;
  }

  template <class Executor>
  FOVEAL_HD void count_units(const Executor& executor) {
    if (has_fixed_pieces()) reserve_fixed_pieces(executor);
    executor.prefix_sums(layout_.requests, scratch_.first_unit, [&](int index) {
      const Request request = problem_.request(index);
      if (plan_.marks != nullptr) plan_.marks[index] = RequestMark::of(problem_, request);
      return bands_of(request) * pieces_of(index, request).count();
    });
    // Only offsets that decrease can exceed the capacity.
    units_ = clamp_to_int(scratch_.first_unit[layout_.requests], 0, layout_.unit_capacity);
  }

  /// Where the units dealt to `team` start in the line.
  FOVEAL_HD int dealt_start(int team) const {
    return team * (units_ / layout_.teams) + lesser(team, units_ % layout_.teams);
  }

  FOVEAL_HD int dealt_team(int position) const {
    const int fewest = units_ / layout_.teams;
    const int longer = units_ % layout_.teams;
    return position < longer * (fewest + 1) ? position / (fewest + 1) : (position - longer) / fewest;
  }

  /// Full rounds go back and forth, which evens out costs that rise or fall with the request.
  FOVEAL_HD int dealt_unit(int position) const {
    const int teams = layout_.teams;
    const int team = dealt_team(position);
    const int turn = position - dealt_start(team);
    const int first = turn / 2 * 2 * teams;
    const int pairs = clamp_to_int(units_ - first - teams, 0, teams);
    const int seat = pairs == teams && turn / 2 % 2 == 1 ? teams - 1 - team : team;
    return first + seat + lesser(seat, pairs) + turn % 2;
  }

  /// Late bands are the longer ones under a causal mask. They go first if no team gets a pair.
  FOVEAL_HD int nth_band(int n, int bands) const {
    if (units_ <= layout_.teams) return bands - 1 - n;
    return n % 2 == 0 ? bands - 1 - n / 2 : n / 2;
  }

  FOVEAL_HD Unit unit_at(int position) const {
    const int number = dealt_unit(position);
    Unit unit;
    unit.request_index =
        last_where(layout_.requests, [&](int i) { return scratch_.first_unit[i] <= number; });
    unit.request = problem_.request(unit.request_index);
    const FixedPieces pieces = pieces_of(unit.request_index, unit.request);
    const int rows = rows_of(unit.request);
    const int bands = ceil_div(rows, band_rows());
    const int within = number - static_cast<int>(scratch_.first_unit[unit.request_index]);
    unit.first_row = nth_band(within % bands, bands) * band_rows();
    unit.pieces = pieces.count();
    unit.piece = within / bands % unit.pieces;
    unit.first_head = within / bands / unit.pieces * layout_.head_lanes;
    const Range band{unit.first_row, unit.first_row + lesser(band_rows(), rows - unit.first_row)};
    // Clamped, not intersected: the pieces must still adjoin when the outer two stretch to new lengths.
    const Range piece = pieces.keys(unit.piece);
    const Range seen = keys_seen(unit.request, band);
    unit.keys = {clamp_to_int(piece.begin, seen.begin, seen.end),
                 clamp_to_int(piece.end, seen.begin, seen.end)};
    return unit;
  }

  FOVEAL_HD int64_t cost_at(Cut cut) const { return scratch_.cost_before[cut.position] + cut.block; }
  FOVEAL_HD int64_t load(Cut begin, Cut end) const {
    return cost_at(end) - cost_at(begin) + (end.block > 0 ? tiling_.item_cost : 0);
  }

  /// The cut after `team` of `active` equal shares.
  FOVEAL_HD Cut cut_by_cost(int team, int active) const {
    if (team >= active) return {units_, 0};
    const int64_t total = scratch_.cost_before[units_];
    const int64_t target = total * team;  // Like the costs below, times `active`.
    const int position =
        last_where(units_, [&](int i) { return scratch_.cost_before[i] * active <= target; });
    const int64_t cost = scratch_.cost_before[position + 1] - scratch_.cost_before[position];
    const int unit_blocks = static_cast<int>(cost) - tiling_.item_cost;
    const float fraction = static_cast<float>(target - scratch_.cost_before[position] * active) /
                           static_cast<float>(cost * active);
    const auto block = static_cast<int>(rintf(fraction * static_cast<float>(unit_blocks)));
    const int sliver = clamp_to_int(total / active / 16, 0, tiling_.split_cost / 2);
    if (cuts_by_cost() && sliver < block && block < unit_blocks - sliver) {
      return {position, block};
    }
    return {fraction < 0.5F ? position : position + 1, 0};
  }

  /// How many teams are worth starting.
  FOVEAL_HD int active_teams() const {
    const int64_t all_blocks = scratch_.cost_before[units_] - int64_t{units_} * tiling_.item_cost;
    const int64_t share = greater<int64_t>(ceil_div<int64_t>(all_blocks, layout_.teams), tiling_.least_piece);
    return clamp_to_int(greater<int64_t>(ceil_div(all_blocks, share), units_), 0, layout_.teams);
  }

  template <class Executor>
  FOVEAL_HD void place_cuts(const Executor& executor) const {
    Cut* const cuts = scratch_.cuts;
    const int teams = layout_.teams;
    if (layout_.schedule != Schedule::kGrid) {
      const int active = active_teams();
      executor.for_each(teams + 1, [&](int team) { cuts[team] = cut_by_cost(team, active); });
      int64_t longest_cut =
          executor.maximum(teams, [&](int team) { return load(cuts[team], cuts[team + 1]); });
      if (cuts_by_cost()) {
        longest_cut += tiling_.split_cost + longest_cut * tiling_.slack_percent / 100;
      }
      const int64_t longest_dealt = executor.maximum(teams, [&](int team) {
        return load({dealt_start(team), 0}, {dealt_start(team + 1), 0});
      });
      if (longest_cut < longest_dealt) return;
    }
    executor.for_each(teams + 1, [&](int team) { cuts[team] = {dealt_start(team), 0}; });
  }

  /// A team's item for line position p has index p + team, which leaves room for each cut's second half.
  FOVEAL_HD Range items_of(int team) const {
    const Cut end = scratch_.cuts[team + 1];
    return {scratch_.cuts[team].position + team, end.position + team + (end.block > 0 ? 1 : 0)};
  }

  /// Where the item of `index` goes. A list that starts late in one team's deal puts that part last.
  FOVEAL_HD int place_in_list(int index, int team) const {
    const Range items = items_of(team);
    const int start = scratch_.cuts[team].position;
    const int late = start == 0 ? 0 : dealt_start(dealt_team(start - 1) + 1) - start;
    if (late >= items.size()) return index;
    return index - late + (index - items.begin < late ? items.size() : 0);
  }

  FOVEAL_HD void write_lists(int team) const {
    if (team == 0) *plan_.header = {plan_.stamp, 0, tiling_.tile_rows};
    const Range items = items_of(team);
    for (int lane = 0; lane < layout_.lanes(); ++lane) {
      const int base = lane * layout_.items_per_lane();
      plan_.lists[team * layout_.lanes() + lane] = {{base + items.begin, base + items.end},
                                                    load(scratch_.cuts[team], scratch_.cuts[team + 1])};
    }
  }

  /// Narrows `unit` to the piece of it that `team` holds. Returns the team that holds its first piece.
  FOVEAL_HD int apply_cuts(Unit& unit, int position, int team) const {
    const Cut* const cuts = scratch_.cuts;
    const bool cut_before = cuts[team].position == position && cuts[team].block > 0;
    const bool cut_after = cuts[team + 1].position == position;
    if (!cut_before && !cut_after) return team;
    const int first = last_where(layout_.teams, [&](int i) {
      return cuts[i].position < position || (cuts[i].position == position && cuts[i].block == 0);
    });
    const int last = last_where(layout_.teams, [&](int i) { return cuts[i].position <= position; });
    unit.piece = team - first;
    unit.pieces = last - first + 1;
    if (cut_after) unit.keys.end = unit.keys.begin + cuts[team + 1].block * tiling_.key_block;
    if (cut_before) unit.keys.begin += cuts[team].block * tiling_.key_block;
    return first;
  }

  FOVEAL_HD int first_partial_row(const Unit& unit, const WorkItem& item, int first_team, int lane) const {
    if (cuts_by_cost()) return core::first_partial_row(layout_.teams, first_team, lane, tiling_.tile_rows);
    const int64_t rows_before = int64_t{item.kv_head} * rows_of(unit.request) + item.rows.begin;
    return static_cast<int>(scratch_.first_partial[unit.request_index] + rows_before * unit.pieces);
  }

  template <class Executor>
  FOVEAL_HD void write_items(int index, const Executor& executor) const {
    const int team = last_where(layout_.teams, [&](int i) { return scratch_.cuts[i].position + i <= index; });
    if (!items_of(team).contains(index)) return;
    Unit unit = unit_at(index - team);
    const int first_team = apply_cuts(unit, index - team, team);
    const int place = place_in_list(index, team);
    for (int lane = 0; lane < layout_.lanes(); ++lane) {
      WorkItem item;
      item.request = unit.request_index;
      item.kv_head = static_cast<int16_t>(unit.first_head + lane / layout_.row_lanes);
      item.is_first_piece = unit.piece == 0;
      item.is_last_piece = unit.piece == unit.pieces - 1;
      item.rows.begin = unit.first_row + lane % layout_.row_lanes * tiling_.tile_rows;
      item.rows.end = item.rows.begin + lesser(tiling_.tile_rows, rows_of(unit.request) - item.rows.begin);
      item.keys = unit.keys;
      item.partial_row = kWhole;
      if (unit.pieces > 1)
        reserve_partials(unit, first_partial_row(unit, item, first_team, lane), item, executor);
      plan_.items[lane * layout_.items_per_lane() + place] = item;
    }
  }

  template <class Executor>
  FOVEAL_HD void reserve_partials(const Unit& unit, int first_row, WorkItem& item,
                                  const Executor& executor) const {
    item.partial_row = first_row + unit.piece * item.rows.size();
    if (!item.is_first_piece) return;
    const int merge = executor.claim(&plan_.header->merge_count);
    if (merge < plan_.merge_capacity) {
      plan_.merges[merge] = {item.request, item.kv_head, item.rows, unit.pieces, first_row};
    }
  }

  const AttentionProblem& problem_;
  const PlanLayout& layout_;
  const Tiling& tiling_;
  PlanView plan_;
  PlannerScratch scratch_;
  int units_ = 0;
};

}  // namespace foveal::core
