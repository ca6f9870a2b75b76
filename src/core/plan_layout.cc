#include "core/plan_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <string>

#include "core/planner.h"
#include "foveal/error.h"

namespace foveal::core {
namespace {

constexpr int kMaxRowLanes = 6;

/// For the pieces of even cuts and their items. The requests that find no room are folded by one worker each.
constexpr int64_t kPieceBudgetBytes = int64_t{320} << 20;
/// For the legs' slots of a grid, whose workers don't all run at once.
constexpr int64_t kSlotBudgetBytes = int64_t{96} << 20;

/// Counts of tiles, as far as the shapes tell.
struct TileCounts {
  int64_t total;        ///< An upper bound, over all requests and KV heads.
  int64_t per_request;  ///< A divisor of every request's count for one KV head.
};

TileCounts count_tiles(const AttentionProblem& problem, int64_t tile_rows) {
  const Batch& batch = problem.batch;
  const int64_t group = problem.group.value();
  if (!batch.has_uneven_queries()) {
    const int64_t each = ceil_div(batch.queries * group, tile_rows);
    return {each * batch.requests * problem.kv_heads, std::max<int64_t>(each, 1)};
  }
  const bool whole_tiles = group % tile_rows == 0;
  const int64_t partly_filled = whole_tiles ? 0 : std::min(batch.requests_with_padding(), batch.tokens);
  return {(batch.tokens * group / tile_rows + partly_filled) * problem.kv_heads,
          whole_tiles ? group / tile_rows : 1};
}

int largest_divisor(int64_t number, int limit) {
  while (limit > 1 && number % limit != 0) --limit;
  return std::max(limit, 1);
}

/// Whether the shapes alone show that no cut gains what a merge costs. The call then launches no merge.
bool is_balanced_whole(const AttentionProblem& problem, const Tiling& tiling, int64_t tiles, int blocks) {
  if (blocks <= std::max(tiling.least_piece, tiling.split_cost)) return true;
  if (!problem.is_sparse || problem.token_counts != nullptr) return false;
  if (tiles >= int64_t{100} * tiling.workers) return true;
  if (problem.lists.lengths.present() || problem.extra_lists.lengths.present()) return false;
  const int64_t idle_in_last_round = round_up<int64_t>(tiles, tiling.workers) - tiles;
  return idle_in_last_round * (blocks + tiling.item_cost) <= int64_t{tiling.split_cost} * tiling.workers;
}

SplitRule choose_rule(const AttentionProblem& problem, const PlanOptions& options, int64_t tiles,
                      const PlanLayout& layout) {
  const Tiling& tiling = layout.tiling;
  const auto rule = [&](Splitting splitting, int64_t value) {
    return SplitRule{splitting, static_cast<int>(value), tiling.key_block, tiling.longest_sum};
  };
  const bool is_invariant = problem.batch_invariant;
  if (options.splits > 0) {
    return rule(is_invariant && options.splits > 1 ? Splitting::kByEqualCount : Splitting::kByCount,
                options.splits);
  }
  if (options.split_size > 0) {
    return rule(Splitting::kBySize,
                std::min(options.split_size, is_invariant ? tiling.longest_sum : kMaxInt));
  }
  if (is_invariant) return rule(Splitting::kByLength, std::min(tiling.invariant_piece, tiling.longest_sum));

  const int blocks = ceil_div(problem.batch.max_keys, tiling.key_block);
  if (layout.schedule == Schedule::kGrid) {
    const int64_t wanted = std::min<int64_t>(tiling.workers / std::max<int64_t>(tiles, 1), kMaxSplits);
    return rule(Splitting::kByCount,
                std::max<int64_t>(1, std::min<int64_t>(wanted, blocks / tiling.least_piece)));
  }
  return is_balanced_whole(problem, tiling, tiles, blocks) ? rule(Splitting::kByCount, 1)
                                                           : rule(Splitting::kByCost, 0);
}

/// The most fixed pieces that a request can have.
int most_pieces(const Batch& batch, const SplitRule& rule) {
  const int keys = batch.max_keys;
  const int forced = ceil_div(keys, rule.longest_sum / rule.key_block * rule.key_block);
  switch (rule.splitting) {
    case Splitting::kByCost:
      return 1;
    case Splitting::kByCount:
      return std::min(rule.value, ceil_div(keys, rule.key_block));
    case Splitting::kByEqualCount:
      return std::max(std::min(rule.value, ceil_div(keys, rule.key_block)), forced);
    case Splitting::kBySize:
      return ceil_div(keys, rule.value);
    case Splitting::kByLength:
      if (!batch.has_uneven_queries() && batch.queries > kMaxInvariantQueries) return 1;
      // A window's ends need not lie at cuts.
      return std::min(ceil_div(keys, rule.value), std::max(kMaxInvariantPieces, 2 * forced) + 1);
  }
  return 1;
}

int64_t partial_row_bytes(const PlanLayout& layout) {
  return static_cast<int64_t>(sizeof(SoftmaxState) +
                              sizeof(float) * static_cast<size_t>(layout.partial_stride));
}

int64_t leg_rows(const PlanLayout& layout) {
  const int owners = layout.tiling.threads > 0 ? layout.tiling.threads : layout.workers();
  return int64_t{owners} * Partials::kLegSlots * layout.slot_rows;
}

int checked_count(int64_t count) {
  if (count > kMaxInt / 2) {
    throw ValueError("q: the call needs " + std::to_string(count) +
                     " work items; expected fewer than 2^30 (use fewer tokens or splits)");
  }
  return static_cast<int>(count);
}

/// The keys that every tile sees, to within a block. None if tensors decide that, or if tiles differ more.
std::optional<Range> common_keys(const AttentionProblem& problem, int key_block) {
  const Batch& batch = problem.batch;
  for (const IndexArray* array :
       {&batch.cu_seqlens_q, &batch.cu_seqlens_k, &batch.seqlens_k, &batch.q_offsets, &batch.seqlens_q,
        &problem.mask.key_ranges, &problem.lists.lengths, &problem.extra_lists.lengths}) {
    if (array->present()) return {};
  }
  if (problem.token_counts != nullptr) return {};
  const Request request = problem.request(0);
  const Range of_any = problem.mask.window.keys_of(request);
  const Range of_all = problem.mask.window.between(request, request.queries - 1, 0);
  if (of_any.size() - of_all.size() > key_block) return {};
  return of_any;
}

/// Deals without a planner, if the shapes say all that one would find out.
void deal_evenly(const AttentionProblem& problem, int units, PlanLayout& layout) {
  const Tiling& tiling = layout.tiling;
  const std::optional<Range> keys = common_keys(problem, tiling.key_block);
  if (!keys || 2 * int64_t{keys->end + int64_t{tiling.key_block}} * layout.teams > kMaxInt) return;
  const int blocks = std::max(ceil_div(keys->size(), tiling.key_block), 1);
  EvenShares& even = layout.even;
  even = {.kv_heads = problem.kv_heads,
          .rows = problem.batch.queries * problem.group.value(),
          .first_key = keys->begin,
          .rounds = units / layout.teams,
          .line_units = units % layout.teams,
          .unit_blocks = blocks,
          .share = blocks};

  const int64_t rounds_cost = int64_t{even.rounds} * (blocks + tiling.item_cost);
  int64_t least_cost = rounds_cost + blocks + tiling.item_cost;
  const auto consider = [&](int share, int unit_blocks, int items) {
    const int64_t load = rounds_cost + share + int64_t{items} * tiling.item_cost;
    const int64_t cost = load + tiling.split_cost + load * tiling.slack_percent / 100;
    if (cost >= least_cost) return;
    least_cost = cost;
    even.share = share;
    even.unit_blocks = unit_blocks;
  };
  if (even.line_units > 0 && layout.rule.splitting == Splitting::kByCost) {
    const int piece = std::max(ceil_div(blocks, layout.teams / even.line_units), tiling.least_piece);
    consider(piece, round_up(blocks, piece), 1);
    consider(std::max(ceil_div(even.line_units * blocks, layout.teams), tiling.least_piece), blocks, 2);
  }
  const bool splits = even.share < even.unit_blocks;
  layout.merge_capacity = splits ? even.line_units * layout.lanes() : 0;
  if (!splits) layout.partial_capacity = 0;
}

EvenDeal deal_of(const PlanLayout& layout) {
  const EvenShares& even = layout.even;
  return {.lanes = Divisor(layout.lanes()),
          .row_lanes = Divisor(layout.row_lanes),
          .kv_heads = Divisor(even.kv_heads),
          .request_tiles = Divisor(ceil_div(even.rows, layout.tiling.tile_rows) * even.kv_heads),
          .unit_blocks = Divisor(even.unit_blocks),
          .share = Divisor(even.share),
          .teams = layout.teams,
          .rounds = even.rounds,
          .line_blocks = even.line_units * even.unit_blocks,
          .rows = even.rows,
          .tile_rows = layout.tiling.tile_rows,
          .first_key = even.first_key,
          .key_block = layout.tiling.key_block};
}

/// The planner's executor on one thread.
struct SerialExecutor {
  template <class Step>
  void for_each(int count, const Step& step) const {
    for (int i = 0; i < count; ++i) step(i);
  }

  template <class Value>
  void prefix_sums(int count, int64_t* sums, const Value& value) const {
    sums[0] = 0;
    for (int i = 0; i < count; ++i) sums[i + 1] = sums[i] + value(i);
  }

  template <class Value>
  int64_t maximum(int count, const Value& value) const {
    int64_t largest = 0;
    for (int i = 0; i < count; ++i) largest = std::max(largest, value(i));
    return largest;
  }

  static int claim(int* counter) { return (*counter)++; }
};

size_t list_bytes(const PlanLayout& layout) {
  return sizeof(WorkList) * static_cast<size_t>(layout.workers());
}

size_t item_bytes(const PlanLayout& layout) {
  return sizeof(WorkItem) * static_cast<size_t>(layout.items_per_lane()) *
         static_cast<size_t>(layout.lanes());
}

size_t mark_bytes(const PlanLayout& layout) {
  return layout.has_marks ? sizeof(RequestMark) * static_cast<size_t>(layout.requests) : 0;
}

size_t view_bytes(const PlanLayout& layout) {
  return sizeof(PlanHeader) + mark_bytes(layout) + list_bytes(layout) + item_bytes(layout) +
         sizeof(MergeItem) * static_cast<size_t>(layout.merge_capacity);
}

}  // namespace

PlanLayout lay_out_plan(const AttentionProblem& problem, const Tiling& tiling, const PlanOptions& options) {
  const TileCounts tiles = count_tiles(problem, tiling.tile_rows);
  PlanLayout layout;
  layout.tiling = tiling;
  layout.schedule = options.schedule == Schedule::kAuto ? tiling.schedule : options.schedule;
  layout.requests = problem.batch.requests_with_padding();
  layout.partial_stride = round_up(problem.value_dim, Partials::kLineColumns);
  layout.rule = choose_rule(problem, options, tiles.total, layout);
  layout.has_marks = problem.batch.has_uneven_queries() || problem.batch_invariant;

  const int pieces = std::clamp(most_pieces(problem.batch, layout.rule), 1, kMaxSplits);
  if (layout.rule.has_even_cuts() && pieces > 1) {
    layout.rule.longest_uncut =
        layout.rule.splitting == Splitting::kByEqualCount ? tiling.key_block : layout.rule.value;
  }
  if (problem.batch.max_keys > std::min(tiling.longest_sum, layout.rule.longest_uncut)) {
    const int64_t most_queries = problem.batch.most_queries();
    layout.slot_rows = std::max(
        clamp_to_int(most_queries * problem.group.value(), 1, tiling.tile_rows),
        ceil_div(tiling.least_slot_floats, Partials::kLegSlots * std::max(layout.partial_stride, 1)));
  }

  if (tiling.cluster_tiles > 1) {
    layout.row_lanes = tiling.cluster_tiles;
  } else if (layout.schedule != Schedule::kGrid && tiles.per_request <= 2 * int64_t{kMaxRowLanes}) {
    layout.row_lanes = largest_divisor(std::gcd(tiles.per_request, tiling.workers), kMaxRowLanes);
  }
  if (layout.schedule == Schedule::kPerHead) {
    layout.head_lanes = largest_divisor(problem.kv_heads, tiling.workers / layout.row_lanes);
  }

  int64_t split_rows = int64_t{problem.batch.tokens} * problem.heads;
  int64_t split_tiles = tiles.total;
  if (layout.rule.splitting == Splitting::kByLength) {
    const int64_t rows_each = int64_t{kMaxInvariantQueries} * problem.group.value();
    const int64_t request_heads = int64_t{problem.batch.requests} * problem.kv_heads;
    split_rows = std::min(split_rows, request_heads * rows_each);
    split_tiles = std::min(split_tiles, request_heads * ceil_div<int64_t>(rows_each, tiling.tile_rows));
  }
  int64_t partial_rows = pieces > 1 ? split_rows * pieces : 0;
  if (layout.rule.has_even_cuts()) {
    constexpr int64_t kItemBytes =
        sizeof(WorkItem) + sizeof(MergeItem) + sizeof(WorkList) + 2 * sizeof(int64_t);
    partial_rows = std::min(partial_rows, kPieceBudgetBytes / (partial_row_bytes(layout) + kItemBytes));
  }
  const int items =
      checked_count(checked_count(tiles.total) + std::min(split_tiles * (pieces - 1), partial_rows));
  layout.unit_capacity = ceil_div(items, layout.lanes());
  layout.teams = std::max(
      1, layout.schedule == Schedule::kGrid ? layout.unit_capacity : tiling.workers / layout.lanes());
  if (layout.schedule == Schedule::kGrid && layout.slot_rows > 0 && tiling.threads == 0) {
    const int64_t bytes_each = Partials::kLegSlots * layout.slot_rows * partial_row_bytes(layout);
    layout.teams = clamp_to_int(
        std::max<int64_t>(kSlotBudgetBytes / bytes_each, tiling.workers) / layout.lanes(), 1, layout.teams);
  }

  if (layout.rule.splitting == Splitting::kByCost && layout.teams > 1) {
    layout.merge_capacity = layout.workers();
    partial_rows = int64_t{2} * layout.workers() * tiling.tile_rows;
  } else {
    layout.merge_capacity = static_cast<int>(std::min(split_tiles, partial_rows));
  }
  layout.partial_capacity = checked_count(partial_rows);
  const bool has_fixed_pieces = layout.rule.splitting != Splitting::kByCost && pieces > 1;
  if (tiling.takes_even_deals && !has_fixed_pieces && !problem.batch_invariant)
    deal_evenly(problem, layout.unit_capacity, layout);
  return layout;
}

size_t PlanLayout::planner_scratch_bytes() const { return PlannerScratch::bytes(*this); }

size_t PlanLayout::plan_bytes() const { return is_even() ? 0 : view_bytes(*this) + planner_scratch_bytes(); }

void* PlanLayout::planner_scratch(const PlanView& plan) const {
  return reinterpret_cast<uint8_t*>(plan.header) + view_bytes(*this);
}

PlanView PlanLayout::view(void* plan_memory, uint64_t stamp) const {
  PlanView view;
  view.requests = requests;
  view.request_divisor = Divisor(requests);
  view.workers = workers();
  view.merge_capacity = merge_capacity;
  view.tile_rows = tiling.tile_rows;
  view.cluster_shift = std::countr_zero(static_cast<unsigned>(tiling.cluster_tiles));
  view.rule = rule;
  if (is_even()) {
    view.deal = deal_of(*this);
    return view;
  }
  uint8_t* const marks = static_cast<uint8_t*>(plan_memory) + sizeof(PlanHeader);
  uint8_t* const lists = marks + mark_bytes(*this);
  uint8_t* const items = lists + list_bytes(*this);
  view.header = static_cast<PlanHeader*>(plan_memory);
  view.marks = has_marks && stamp != 0 ? reinterpret_cast<RequestMark*>(marks) : nullptr;
  view.lists = reinterpret_cast<WorkList*>(lists);
  view.items = reinterpret_cast<WorkItem*>(items);
  view.merges = reinterpret_cast<MergeItem*>(items + item_bytes(*this));
  view.stamp = stamp;
  view.item_capacity = items_per_lane() * lanes();
  return view;
}

size_t PlanLayout::partial_bytes() const {
  return static_cast<size_t>((partial_capacity + leg_rows(*this)) * partial_row_bytes(*this)) +
         static_cast<size_t>(leg_rows(*this)) * sizeof(SoftmaxState);
}

Partials PlanLayout::partials(void* workspace) const {
  auto* const states = static_cast<SoftmaxState*>(workspace);
  return {.states = states,
          .values = reinterpret_cast<float*>(states + partial_capacity + 2 * leg_rows(*this)),
          .stride = partial_stride,
          .first_slot_row = partial_capacity,
          .slot_rows = slot_rows,
          .to_folded_states = static_cast<int>(leg_rows(*this))};
}

void plan_on_host(const AttentionProblem& problem, const PlanLayout& layout, const PlanView& plan) {
  Planner<>(problem, layout, plan, layout.planner_scratch(plan)).run(SerialExecutor{});
}

}  // namespace foveal::core
