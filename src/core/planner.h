// The one planning algorithm, for a CPU thread and for a GPU block.
//
//   units, by request, KV head and row      0 1 2 3 4 5 6 7 8
//   dealt in pairs to three teams           [0 1 6] [2 3 7] [4 5 8]
//   laid end to end, and cut by cost        [0 1 6 2] [2 3 7] [7 4 5 8]
//   each list back in the order of dealing  [0 1 6 2] [2 3 7] [4 5 8 7]
//
// `dealing.h` says who is dealt what. Where the teams end up unequal, a `LineCutter` moves the cuts.
//
// On a GPU each instruction runs once and is fetched cold, so the time is that of the code's length.
#pragma once

#include "core/dealing.h"
#include "core/fixed_pieces.h"
#include "core/line_cutter.h"

#ifdef __CUDACC__
#define FOVEAL_RARE_HD __host__ __device__ __noinline__ inline
#else
#define FOVEAL_RARE_HD inline
#endif

namespace foveal::core {

/// In two stores. A GPU would write a struct field by field, and each field costs as much as a half.
template <class Record>
FOVEAL_HD void store_whole(Record* target, const Record& record) {
  struct alignas(16) [[gnu::may_alias]] Halves {
    uint32_t words[sizeof(Record) / sizeof(uint32_t)];
  };
  *reinterpret_cast<Halves*>(target) = bit_cast<Halves>(record);
}

/// A copy of its own keeps the usual planner's way short.
FOVEAL_RARE_HD Request any_request(const AttentionProblem& problem, int index) {
  return problem.request(index);
}

/// Writes one kernel's part of a plan: that of the requests with `taken_rows` rows a KV head.
///
/// An executor offers `for_each` and `sum_before`, which end in a barrier, and the atomic `add` and `raise`.
/// Several may plan side by side, each in its own scratch. Then each writes the members that
/// `for_each_member` gives it, and of those the units' first pieces that are its `share_of`. Whoever has the
/// last share writes all else. `kMayRank` may be false if no tiling has `ranked_keys`.
template <bool kUsual, class Executor, bool kMayRank = true>
class PartPlanner {
 public:
  FOVEAL_HD PartPlanner(const AttentionProblem& problem, const PlannerTask& task, int part, Range taken_rows,
                        const PlannerScratch<kUsual>& scratch)
      : problem_(problem),
        task_(task),
        part_(task.parts[part]),
        tiling_(part_.tiling),
        index_(part),
        taken_rows_(taken_rows),
        scratch_(scratch) {}

  FOVEAL_HD void run() {
    count_units();
    if (units_ == 0) {
      return Executor::for_each(part_.teams, [&](int team) {
        Executor::for_each_member(part_.members(),
                                  [&](int member) { store_whole(list_of(team, member), {}); });
      });
    }
    is_worth_ranking() ? deal_by_rank() : deal_in_pairs();
    Executor::sum_before(scratch_.cost_before, units_);
    LineCutter<kUsual, Executor>(part_, scratch_, units_, scratch_.tally->longest[index_]).run();
    // Whole warps write the lists, beside those that write the items.
    const Range own = Executor::share_of(units_);
    const int teams = own.end == units_ ? part_.teams : 0;
    const int items = own.size() + teams;
    const int first_list = (items + 31) & ~31;
    Executor::for_each(first_list + teams, [&](int index) {
      if (index < items) write_items(own.begin + index);
      if (index >= first_list) write_lists(index - first_list);
    });
  }

  FOVEAL_HD static Request request_at(const AttentionProblem& problem, const PlannerScratch<kUsual>& scratch,
                                      int index) {
    if constexpr (!kUsual) return any_request(problem, index);
    const RequestMark lengths = scratch.lengths[index];
    return {.queries = lengths.queries, .keys = lengths.keys, .q_offset = lengths.q_offset};
  }

 private:
  using Count = typename PlannerScratch<kUsual>::Count;

  FOVEAL_HD Request request_at(int index) const { return request_at(problem_, scratch_, index); }
  FOVEAL_HD int rows_of(const Request& request) const { return request.queries * problem_.group.value(); }
  FOVEAL_HD bool may_rank() const { return kMayRank && tiling_.ranked_keys > 0; }
  FOVEAL_HD bool has_fixed_pieces() const { return !kUsual && part_.has_fixed_pieces(); }

  FOVEAL_HD int units_in_band() const { return part_.by_head_members.quotient(problem_.kv_heads); }

  /// For all KV heads; 0 if another kernel takes it.
  FOVEAL_HD Count bands_of(const Request& request) const {
    const int rows = taken_rows_.contains(rows_of(request)) ? rows_of(request) : 0;
    return Count{ceil_quotient(part_.by_band, rows)} * units_in_band();
  }

  template <class Value>
  FOVEAL_HD void sum_over_requests(Count* sums, const Value& value) const {
    Executor::for_each(task_.requests, [&](int index) { sums[index] = value(index, request_at(index)); });
    Executor::sum_before(sums, task_.requests);
  }

  /// A team's share of the whole cost, if invariant requests may stay in one item for the sake of speed.
  FOVEAL_HD float share_for_folding() const {
    if (part_.rule.splitting != Splitting::kByLength || tiling_.fold_slack_percent == 0) return 0;
    sum_over_requests(scratch_.first_unit, [&](int /*index*/, const Request& request) {
      return bands_of(request) * (FixedPieces(problem_, part_.rule, request).blocks() + tiling_.item_cost);
    });
    return static_cast<float>(scratch_.first_unit[task_.requests]) / static_cast<float>(part_.teams);
  }

  /// Whether items of this length would fill a share with little to spare.
  FOVEAL_HD bool is_better_folded(const FixedPieces& pieces, float share) const {
    const auto cost = static_cast<float>(pieces.blocks() + tiling_.item_cost);
    return share > 0 &&
           ceilf(share / cost) * cost * 100 <= share * static_cast<float>(100 + tiling_.fold_slack_percent);
  }

  FOVEAL_HD void reserve_fixed_pieces() const {
    const float share = share_for_folding();
    sum_over_requests(scratch_.first_partial, [&](int /*index*/, const Request& request) {
      const FixedPieces pieces(problem_, part_.rule, request);
      const bool is_shared = taken_rows_.contains(rows_of(request)) && 1 < pieces.count() &&
                             pieces.count() <= kMaxSplits && !is_better_folded(pieces, share);
      return is_shared ? Count{pieces.count()} * request.queries * problem_.heads : 0;
    });
  }

  /// As they become items.
  FOVEAL_HD FixedPieces pieces_of(int index, const Request& request) const {
    FixedPieces pieces(problem_, part_.rule, request);
    const Count* const rows = scratch_.first_partial + index;
    if (rows[0] == rows[1] || rows[1] > part_.partial_capacity) pieces.join();
    return pieces;
  }

  FOVEAL_HD int count_pieces(int index, const Request& request) const {
    return has_fixed_pieces() ? pieces_of(index, request).count() : 1;
  }

  /// The middle query stands for all.
  FOVEAL_HD void count_shared_keys(const Request& request) const {
    const int middle = request.queries >> 1;
    Executor::add(
        scratch_.tally->shared_keys[index_],
        lesser(problem_.mask.window.between(request, middle, middle).size(), task_.most_counted_keys));
  }

  FOVEAL_HD void count_units() {
    if (has_fixed_pieces()) reserve_fixed_pieces();
    sum_over_requests(scratch_.first_unit, [&](int index, const Request& request) {
      const Count bands = bands_of(request);
      if (may_rank() && bands > units_in_band()) count_shared_keys(request);
      return bands * count_pieces(index, request);
    });
    // Only offsets that decrease can exceed the capacity.
    units_ = static_cast<int>(lesser<Count>(scratch_.first_unit[task_.requests], part_.unit_capacity));
  }

  /// Late bands are the longer ones under a causal mask. They go first if no team gets a pair.
  FOVEAL_HD int nth_band(int n, int bands) const {
    if (units_ <= part_.teams) return bands - 1 - n;
    return (n & 1) == 0 ? bands - 1 - (n >> 1) : n >> 1;
  }

  FOVEAL_HD Range queries_of_band(const Request& request, int first_row) const {
    return problem_.queries_of(
        {first_row, first_row + lesser(part_.by_band.value(), rows_of(request) - first_row)});
  }

  FOVEAL_HD Range keys_of_band(const Request& request, int first_row) const {
    const Range queries = queries_of_band(request, first_row);
    return problem_.mask.window.between(request, queries.begin, queries.end - 1);
  }

  /// Only costs and cuts follow from this, so it reads the key ranges of a band's first and last query alone.
  FOVEAL_HD Range likely_keys(const Request& request, int first_row, Range keys) const {
    if (!problem_.mask.narrows_window()) return keys;
    const Range queries = queries_of_band(request, first_row);
    const Range first = problem_.mask.keys_of(request, queries.begin);
    const Range last = problem_.mask.keys_of(request, queries.end - 1);
    if (first.empty() || last.empty()) return keys.intersect(first.empty() ? last : first);
    return {lesser(first.begin, last.begin), greater(first.end, last.end)};
  }

  FOVEAL_HD int request_of(int number) const {
    return last_where(task_.requests, [&](int i) { return scratch_.first_unit[i] <= number; });
  }

  /// Of the request `index`, whose units count from 0.
  FOVEAL_HD Unit unit_of(int index, unsigned within) const {
    const Request request = request_at(index);
    const int rows = rows_of(request);
    const int bands = part_.by_band.quotient(rows - 1) + 1;
    const auto head_and_piece = static_cast<int>(within / static_cast<unsigned>(bands));
    const int first_row =
        nth_band(static_cast<int>(within) - head_and_piece * bands, bands) * part_.by_band.value();
    Range keys = keys_of_band(request, first_row);
    if (!kUsual && !has_fixed_pieces()) keys = likely_keys(request, first_row, keys);
    int head = head_and_piece;
    int piece = 0;
    if (has_fixed_pieces()) {
      const FixedPieces pieces = pieces_of(index, request);
      head = head_and_piece / pieces.count();
      piece = head_and_piece % pieces.count();
      // Clamped, not intersected: the pieces must still adjoin when the outer two stretch to new lengths.
      const Range own = pieces.keys(piece);
      keys = {clamp_to_int(own.begin, keys.begin, keys.end), clamp_to_int(own.end, keys.begin, keys.end)};
    }
    return {
        keys, index, first_row, static_cast<int16_t>(head * part_.head_members), static_cast<int16_t>(piece),
        0};
  }

  FOVEAL_HD int blocks_of(const Unit& unit) const { return ceil_quotient(part_.by_block, unit.keys.size()); }

  FOVEAL_HD void deal(Unit unit, Seat seat) const {
    const int position = part_.deal_start(units_, seat.team) + seat.turn;
    unit.deal_end = part_.deal_start(units_, seat.team + 1);
    scratch_.units[position] = unit;
    scratch_.cost_before[position] = Count{blocks_of(unit)} + tiling_.item_cost;
  }

  FOVEAL_HD void deal_in_pairs() const {
    Executor::for_each(units_, [&](int number) {
      const int index = request_of(number);
      deal(unit_of(index, static_cast<unsigned>(number - scratch_.first_unit[index])),
           seat_in_pairs(part_, units_, number));
    });
  }

  FOVEAL_HD bool is_worth_ranking() const {
    if (!may_rank() || units_ <= part_.teams || has_fixed_pieces()) return false;
    const int shared_keys = scratch_.tally->shared_keys[index_];
    const int rounds = shared_keys > 0 ? kMostRankedRounds : kMostRankedRoundsOfSingleBands;
    return shared_keys < tiling_.ranked_keys && units_ <= int64_t{part_.teams} * rounds &&
           units_ <= kMostRankedBands * units_in_band();
  }

  /// A band costs the same for each head, so only the first head's are compared.
  FOVEAL_HD void deal_by_rank() const {
    const auto heads = static_cast<unsigned>(units_in_band());
    const auto bands = static_cast<int>((static_cast<unsigned>(units_) + heads - 1) / heads);
    Count* const sizes = scratch_.cost_before;
    Executor::for_each(bands, [&](int band) {
      const int number = band * static_cast<int>(heads);
      const int index = request_of(number);
      const Unit unit = unit_of(index, static_cast<unsigned>(number - scratch_.first_unit[index]) / heads);
      scratch_.bands[band] = unit;
      sizes[band] = lesser(blocks_of(unit), kMaxInt / kMostRankedBands) * kMostRankedBands - band;
    });
    order_by_size<Executor>(sizes, bands, scratch_.longest_bands);
    Executor::for_each(units_, [&](int rank) {
      Unit unit = scratch_.bands[scratch_.longest_bands[static_cast<unsigned>(rank) / heads]];
      unit.first_head = static_cast<int16_t>(static_cast<unsigned>(rank) % heads * part_.head_members);
      deal(unit, seat_by_rank(part_, units_, rank));
    });
  }

  /// A team's item for line position p has index p + team, which leaves room for each cut's second half.
  FOVEAL_HD static Range items_between(int team, Cut begin, Cut end) {
    return {begin.position + team, end.position + team + (end.block > 0 ? 1 : 0)};
  }

  FOVEAL_HD WorkList* list_of(int team, int member) const {
    return part_.lists + team * part_.members() + member;
  }

  FOVEAL_HD void write_lists(int team) const {
    const Cut begin = scratch_.cuts[team];
    const Cut end = scratch_.cuts[team + 1];
    const Range items = items_between(team, begin, end);
    Executor::for_each_member(part_.members(), [&](int member) {
      const int base = member * part_.items_per_member();
      list_of(team, member)->items = {base + items.begin, base + items.end};
    });
  }

  /// Where the item of `position` goes. A list that starts late in one team's deal puts that part last.
  FOVEAL_HD int place_in_list(int position, int team, Cut begin, Cut end) const {
    const int size = items_between(team, begin, end).size();
    const int late = begin.position == 0 ? 0 : scratch_.units[begin.position - 1].deal_end - begin.position;
    if (late >= size) return position + team;
    return position + team - late + (position - begin.position < late ? size : 0);
  }

  /// Each unit has a first piece. After those come the teams, each of which may begin with a later one.
  FOVEAL_HD void write_items(int index) const {
    const Cut* const cuts = scratch_.cuts;
    const bool is_later = index >= units_;
    const Cut start = is_later ? cuts[index - units_] : Cut{index, 0};
    if (is_later && start.block == 0) return;
    const int first_team = last_where(
        part_.teams, [&](int i) { return cuts[i].position + (cuts[i].block > 0 ? 1 : 0) <= start.position; });
    const int team = is_later ? index - units_ : first_team;
    const Cut end = cuts[team + 1];
    const Unit unit = scratch_.units[start.position];
    const Request request = request_at(unit.request);
    const bool is_cut_after = end.position == start.position;
    const int piece = has_fixed_pieces() ? unit.piece : team - first_team;
    const bool is_last =
        has_fixed_pieces() ? piece + 1 == count_pieces(unit.request, request) : !is_cut_after;
    const Range outer = kUsual || has_fixed_pieces() ? unit.keys : keys_of_band(request, unit.first_row);
    const WorkItem item{.request = unit.request,
                        .kv_head = unit.first_head,
                        .is_first_piece = piece == 0,
                        .is_last_piece = is_last,
                        .rows = {unit.first_row, rows_of(request)},
                        .keys = {is_later ? unit.keys.begin + start.block * tiling_.key_block : outer.begin,
                                 is_cut_after ? unit.keys.begin + end.block * tiling_.key_block : outer.end},
                        .partial_row = kWhole};
    write_members(item, piece, first_team, request,
                  part_.items + place_in_list(start.position, team, cuts[team], end));
  }

  FOVEAL_HD int partial_row_of(const WorkItem& item, const Request& request, int first_team,
                               int member) const {
    if (!has_fixed_pieces()) return first_partial_row(part_.teams, first_team, member, tiling_.tile_rows);
    const Count rows_before = Count{item.kv_head} * rows_of(request) + item.rows.begin;
    return static_cast<int>(scratch_.first_partial[item.request] +
                            rows_before * count_pieces(item.request, request));
  }

  /// `band` is the first member's item, with all the rows that are left. A tile's last piece writes its
  /// merge; the merges are in no fixed order.
  FOVEAL_HD void write_members(const WorkItem& band, int piece, int first_team, const Request& request,
                               WorkItem* target) const {
    const bool is_split = piece > 0 || !band.is_last_piece;
    int first_merge = task_.merge_capacity;
    if (piece > 0 && band.is_last_piece) {
      first_merge = Executor::add(scratch_.tally->merge_count, part_.members());
      Executor::raise(scratch_.tally->merge_rows, lesser(band.rows.size(), tiling_.tile_rows));
      const int rows = lesser(band.rows.size(), part_.by_band.value()) * part_.head_members;
      Executor::add(scratch_.tally->long_rows, piece < kFewPieces ? 0 : rows);
    }
    Executor::for_each_member(part_.members(), [&](int member) {
      WorkItem item = band;
      item.kv_head = static_cast<int16_t>(band.kv_head + part_.by_row_members.quotient(member));
      item.rows.begin += part_.by_row_members.remainder(member) * tiling_.tile_rows;
      const int rows = lesser(tiling_.tile_rows, band.rows.end - item.rows.begin);
      item.rows.end = item.rows.begin + rows;
      const int first_row =
          is_split ? part_.first_partial_row + partial_row_of(item, request, first_team, member) : 0;
      item.partial_row = is_split ? first_row + piece * rows : kWhole;
      store_whole(target + member * part_.items_per_member(), item);
      if (first_merge + member < task_.merge_capacity)
        store_whole(task_.merges + first_merge + member,
                    {item.request, item.kv_head, item.rows, piece + 1, first_row});
    });
  }

  const AttentionProblem& problem_;
  const PlannerTask& task_;
  const PartTask& part_;
  const Tiling& tiling_;
  int index_;
  Range taken_rows_;
  const PlannerScratch<kUsual>& scratch_;
  int units_ = 0;
};

/// The fewest rows of a request that the first kernel takes. Among enough wide tiles it takes the thin ones
/// too, since those wait for memory while the others compute. That puts the wide tiles out of step, so it
/// pays only where many of them read each key.
template <bool kUsual, class Executor>
FOVEAL_HD int least_wide_rows(const AttentionProblem& problem, const PlannerTask& task,
                              const PlannerScratch<kUsual>& scratch) {
  if (task.part_count == 1) return 0;
  Tally& tally = *scratch.tally;
  Executor::for_each(task.requests, [&](int index) {
    const Request request = PartPlanner<kUsual, Executor>::request_at(problem, scratch, index);
    const int rows = request.queries * problem.group.value();
    constexpr int kFewBands = 16;
    const int64_t bands = rows > 0 ? greater(task.parts[0].by_band.quotient(rows) - kFewBands, 1) : 0;
    const auto keys = static_cast<int>(lesser<int64_t>(bands * request.keys, task.most_counted_keys));
    Executor::add(tally.thin_keys, rows <= task.thin.most_rows ? keys : 0);
    Executor::add(tally.wide_keys, rows <= task.thin.most_rows ? 0 : keys);
  });
  return tally.thin_keys >= int64_t{task.thin.least_key_ratio} * tally.wide_keys ? task.thin.most_rows + 1
                                                                                 : 0;
}

template <bool kUsual, class Executor, bool kMayRank = true>
FOVEAL_HD void write_plan(const AttentionProblem& problem, const PlannerTask& task, void* memory) {
  const PlannerScratch<kUsual> scratch(task, memory);
  Executor::for_each(task.requests, [&](int index) {
    if (index == 0) *scratch.tally = {};
    const Request request =
        kUsual && problem.batch.is_plain ? problem.batch.plain_request(index) : any_request(problem, index);
    if (kUsual) scratch.lengths[index] = {request.queries, request.keys, request.q_offset};
    if (task.marks != nullptr) store_whole(task.marks + index, RequestMark::of(problem, request));
  });
  const int wide_rows = least_wide_rows<kUsual, Executor>(problem, task, scratch);
  FOVEAL_ROLLED
  for (int part = 0; part < task.part_count; ++part) {
    const Range rows = part == 0 ? Range{wide_rows, kMaxInt} : Range{0, wide_rows};
    PartPlanner<kUsual, Executor, kMayRank>(problem, task, part, rows, scratch).run();
  }
  Executor::for_each(Executor::share_of(1).size(), [&](int /*index*/) {
    const Tally& tally = *scratch.tally;
    store_whole(task.header, {task.stamp, tally.merge_count, static_cast<int16_t>(tally.merge_rows),
                              static_cast<int16_t>(lesser(tally.long_rows, INT16_MAX))});
  });
}

}  // namespace foveal::core
