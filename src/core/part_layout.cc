#include "core/part_layout.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "foveal/error.h"

namespace foveal::core {
namespace {

constexpr int kMaxRowMembers = 6;

/// For the pieces of even cuts and their items. The requests that find no room are folded by one worker each.
constexpr int64_t kPieceBudgetBytes = int64_t{320} << 20;
/// For the legs' slots of a grid, whose workers don't all run at once.
constexpr int64_t kSlotBudgetBytes = int64_t{48} << 20;

constexpr size_t kPlannerBytesPerItem = 48;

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
bool is_balanced_whole(const AttentionProblem& problem, const Tiling& tiling, int64_t tiles) {
  const int blocks = ceil_div(problem.most_keys_seen_by(tiling.tile_rows), tiling.key_block);
  // Among many tiles, cuts gain only a part of one.
  const int cost = 2 * tiles <= tiling.workers ? tiling.cut_cost + 1 : kMaxInt;
  if (blocks <= std::max(tiling.least_piece, std::min(cost, tiling.split_cost))) return true;
  if (!problem.is_sparse || problem.token_counts != nullptr) return false;
  if (tiles >= int64_t{100} * tiling.workers) return true;
  if (problem.lists.lengths.present() || problem.extra_lists.lengths.present()) return false;
  const int64_t idle_in_last_round = round_up<int64_t>(tiles, tiling.workers) - tiles;
  return idle_in_last_round * (blocks + tiling.item_cost) <= int64_t{tiling.split_cost} * tiling.workers;
}

SplitRule choose_rule(const AttentionProblem& problem, const PlanOptions& options, int64_t tiles,
                      const PartLayout& layout) {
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

  if (layout.schedule == Schedule::kGrid) {
    const int blocks = ceil_div(problem.batch.max_keys, tiling.key_block);
    const int64_t wanted = std::min<int64_t>(tiling.workers / std::max<int64_t>(tiles, 1), kMaxSplits);
    return rule(Splitting::kByCount,
                std::max<int64_t>(1, std::min<int64_t>(wanted, blocks / tiling.least_piece)));
  }
  return is_balanced_whole(problem, tiling, tiles) ? rule(Splitting::kByCount, 1)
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
        &problem.lists.lengths, &problem.extra_lists.lengths}) {
    if (array->present()) return {};
  }
  if (problem.token_counts != nullptr || batch.has_cache_rows || problem.mask.narrows_window()) return {};
  const Request request = problem.request(0);
  const Range of_any = problem.mask.window.keys_of(request);
  const Range of_all = problem.mask.window.between(request, request.queries - 1, 0);
  if (of_any.size() - of_all.size() > key_block) return {};
  return of_any;
}

/// Deals without a planner, if the shapes say all that one would find out.
void deal_evenly(const AttentionProblem& problem, int units, PartLayout& layout) {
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
  layout.merge_capacity = splits ? even.line_units * layout.members() : 0;
  if (!splits) layout.partial_capacity = 0;
}

}  // namespace

int partial_stride(const AttentionProblem& problem) {
  return round_up(problem.value_dim, Partials::kLineColumns);
}

int64_t partial_row_bytes(int stride) {
  return int64_t{sizeof(SoftmaxState)} + int64_t{sizeof(float)} * stride;
}

PartLayout lay_out_part(const AttentionProblem& problem, const Tiling& tiling, const PlanOptions& options,
                        Requests requests) {
  const TileCounts tiles =
      requests == Requests::kThin
          ? TileCounts{int64_t{problem.batch.requests_with_padding()} * problem.kv_heads, 1}
          : count_tiles(problem, tiling.tile_rows);
  const int stride = partial_stride(problem);
  const int parts = requests == Requests::kAll ? 1 : 2;
  PartLayout layout;
  layout.tiling = tiling;
  layout.schedule = options.schedule == Schedule::kAuto ? tiling.schedule : options.schedule;
  layout.rule = choose_rule(problem, options, tiles.total, layout);

  const int pieces = std::clamp(most_pieces(problem.batch, layout.rule), 1, kMaxSplits);
  if (layout.rule.has_even_cuts() && pieces > 1) {
    layout.rule.longest_uncut =
        layout.rule.splitting == Splitting::kByEqualCount ? tiling.key_block : layout.rule.value;
  }
  if (problem.batch.max_keys > std::min(tiling.longest_sum, layout.rule.longest_uncut)) {
    const int64_t most_queries = problem.batch.most_queries();
    layout.slot_rows = clamp_to_int(most_queries * problem.group.value(), 1, tiling.tile_rows);
  }

  if (tiling.cluster_tiles > 1) {
    layout.row_members = tiling.cluster_tiles;
  } else if (layout.schedule != Schedule::kGrid && tiles.per_request <= 2 * int64_t{kMaxRowMembers}) {
    layout.row_members = largest_divisor(std::gcd(tiles.per_request, tiling.workers), kMaxRowMembers);
  }
  if (layout.schedule == Schedule::kPerHead) {
    layout.head_members = largest_divisor(problem.kv_heads, tiling.workers / layout.row_members);
  }

  int64_t split_rows =
      std::min(int64_t{problem.batch.tokens} * problem.heads, tiles.total * tiling.tile_rows);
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
        sizeof(WorkItem) + sizeof(MergeItem) + sizeof(WorkList) + kPlannerBytesPerItem;
    partial_rows =
        std::min(partial_rows, kPieceBudgetBytes / parts / (partial_row_bytes(stride) + kItemBytes));
  }
  const int items =
      checked_count(checked_count(tiles.total) + std::min(split_tiles * (pieces - 1), partial_rows));
  layout.unit_capacity = ceil_div(items, layout.members());
  layout.teams = std::max(
      1, layout.schedule == Schedule::kGrid ? layout.unit_capacity : tiling.workers / layout.members());
  if (layout.schedule == Schedule::kGrid && layout.slot_rows > 0 && tiling.threads == 0) {
    const int64_t bytes_each = Partials::kLegSlots * layout.slot_rows * partial_row_bytes(stride);
    layout.teams = clamp_to_int(
        std::max<int64_t>(kSlotBudgetBytes / bytes_each, tiling.workers) / layout.members(), 1, layout.teams);
  }

  if (layout.rule.splitting == Splitting::kByCost && layout.teams > 1) {
    layout.merge_capacity = layout.workers();
    partial_rows = int64_t{2} * layout.workers() * tiling.tile_rows;
  } else {
    layout.merge_capacity = static_cast<int>(std::min(split_tiles, partial_rows));
  }
  layout.partial_capacity = checked_count(partial_rows);
  if (tiling.takes_even_deals && !layout.has_fixed_pieces() && !problem.batch_invariant)
    deal_evenly(problem, layout.unit_capacity, layout);
  return layout;
}

int64_t PartLayout::leg_rows() const {
  return int64_t{tiling.threads > 0 ? tiling.threads : workers()} * Partials::kLegSlots * slot_rows;
}

EvenDeal PartLayout::even_deal() const {
  return {.members = Divisor(members()),
          .row_members = Divisor(row_members),
          .kv_heads = Divisor(even.kv_heads),
          .request_tiles = Divisor(ceil_div(even.rows, tiling.tile_rows) * even.kv_heads),
          .unit_blocks = Divisor(even.unit_blocks),
          .share = Divisor(even.share),
          .teams = teams,
          .rounds = even.rounds,
          .line_blocks = even.line_units * even.unit_blocks,
          .rows = even.rows,
          .tile_rows = tiling.tile_rows,
          .first_key = even.first_key,
          .key_block = tiling.key_block};
}

}  // namespace foveal::core
