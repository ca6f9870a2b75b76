#include "core/plan_layout.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "core/planner.h"
#include "foveal/error.h"

namespace foveal::core {
namespace {

constexpr int kMaxRowLanes = 6;

/// Counts of tiles, as far as the shapes tell.
struct TileCounts {
  int64_t total;        ///< An upper bound, over all requests and KV heads.
  int64_t per_request;  ///< A divisor of every request's count for one KV head.
};

TileCounts count_tiles(const AttentionProblem& problem, int64_t tile_rows) {
  const Batch& batch = problem.batch;
  const int64_t group = problem.group.value();
  if (!batch.is_ragged()) {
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
  if (!problem.is_sparse) return false;
  if (tiles >= int64_t{100} * tiling.workers) return true;
  if (problem.lists.lengths.present() || problem.extra_lists.lengths.present()) return false;
  const int64_t idle_in_last_round = round_up<int64_t>(tiles, tiling.workers) - tiles;
  return idle_in_last_round * (blocks + tiling.item_cost) <= int64_t{tiling.split_cost} * tiling.workers;
}

void choose_splitting(const AttentionProblem& problem, const PlanOptions& options, int64_t tiles,
                      PlanLayout& layout) {
  const Tiling& tiling = layout.tiling;
  const auto fix = [&](Splitting splitting, int64_t value) {
    layout.splitting = splitting;
    layout.split_value = static_cast<int>(value);
  };
  const int blocks = ceil_div(problem.batch.max_keys, tiling.key_block);
  if (options.splits > 0) {
    fix(Splitting::kByCount, options.splits);
  } else if (options.split_size > 0) {
    fix(Splitting::kBySize, options.split_size);
  } else if (problem.batch_invariant) {
    fix(Splitting::kInvariant, tiling.invariant_piece);
  } else if (layout.schedule == Schedule::kGrid) {
    const int64_t wanted = std::min<int64_t>(tiling.workers / std::max<int64_t>(tiles, 1), kMaxSplits);
    fix(Splitting::kByCount, std::max<int64_t>(1, std::min<int64_t>(wanted, blocks / tiling.least_piece)));
  } else if (is_balanced_whole(problem, tiling, tiles, blocks)) {
    fix(Splitting::kByCount, 1);
  }
}

/// The most fixed pieces that a request can have.
int most_pieces(const AttentionProblem& problem, const PlanLayout& layout) {
  const Batch& batch = problem.batch;
  switch (layout.splitting) {
    case Splitting::kByCount:
      return std::min(layout.split_value, ceil_div(batch.max_keys, layout.tiling.key_block));
    case Splitting::kBySize:
      return ceil_div(batch.max_keys, layout.split_value);
    case Splitting::kInvariant:
      if (!batch.is_ragged() && batch.queries > kMaxInvariantQueries) return 1;
      return std::min(ceil_div(batch.max_keys, layout.split_value), kMaxInvariantPieces);
    default:
      return 1;
  }
}

int checked_count(int64_t count) {
  if (count > kMaxInt / 2) {
    throw ValueError("q: the call needs " + std::to_string(count) +
                     " work items; expected fewer than 2^30 (use fewer tokens or splits)");
  }
  return static_cast<int>(count);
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

constexpr size_t kCounterBytes = 16;

size_t view_bytes(const PlanLayout& layout) {
  return kCounterBytes + list_bytes(layout) + item_bytes(layout) +
         sizeof(MergeItem) * static_cast<size_t>(layout.merge_capacity);
}

}  // namespace

PlanLayout lay_out_plan(const AttentionProblem& problem, const Tiling& tiling, const PlanOptions& options) {
  const TileCounts tiles = count_tiles(problem, tiling.tile_rows);
  PlanLayout layout;
  layout.tiling = tiling;
  layout.schedule = options.schedule == Schedule::kAuto ? tiling.schedule : options.schedule;
  layout.requests = problem.batch.requests_with_padding();
  layout.partial_stride = round_up(problem.value_dim, 4);
  choose_splitting(problem, options, tiles.total, layout);

  const int pieces = std::max(most_pieces(problem, layout), 1);
  if (pieces > kMaxSplits) {
    throw ValueError("split_size: " + std::to_string(layout.split_value) + " cuts up to " +
                     std::to_string(problem.batch.max_keys) + " keys into " + std::to_string(pieces) +
                     " pieces; expected at most " + std::to_string(kMaxSplits));
  }

  if (layout.schedule != Schedule::kGrid && tiles.per_request <= 2 * int64_t{kMaxRowLanes}) {
    layout.row_lanes = largest_divisor(std::gcd(tiles.per_request, tiling.workers), kMaxRowLanes);
  }
  if (layout.schedule == Schedule::kPerHead) {
    layout.head_lanes = largest_divisor(problem.kv_heads, tiling.workers / layout.row_lanes);
  }

  int64_t split_rows = int64_t{problem.batch.tokens} * problem.heads;
  int64_t split_tiles = tiles.total;
  if (layout.splitting == Splitting::kInvariant) {
    const int64_t rows_each = int64_t{kMaxInvariantQueries} * problem.group.value();
    const int64_t request_heads = int64_t{problem.batch.requests} * problem.kv_heads;
    split_rows = std::min(split_rows, request_heads * rows_each);
    split_tiles = std::min(split_tiles, request_heads * ceil_div<int64_t>(rows_each, tiling.tile_rows));
  }
  const int items = checked_count(checked_count(tiles.total) + split_tiles * (pieces - 1));
  layout.unit_capacity = ceil_div(items, layout.lanes());
  layout.teams = std::max(1, layout.schedule == Schedule::kGrid ? items : tiling.workers / layout.lanes());

  if (layout.splitting == Splitting::kByCost && layout.teams > 1) {
    layout.merge_capacity = layout.workers();
    layout.partial_capacity = int64_t{2} * layout.workers() * tiling.tile_rows;
  } else if (pieces > 1) {
    layout.merge_capacity = static_cast<int>(split_tiles);
    layout.partial_capacity = split_rows * pieces;
  }
  return layout;
}

size_t PlanLayout::planner_scratch_bytes() const { return PlannerScratch::bytes(*this); }

size_t PlanLayout::plan_bytes() const { return view_bytes(*this) + planner_scratch_bytes(); }

void* PlanLayout::planner_scratch(void* plan_memory) const {
  return static_cast<uint8_t*>(plan_memory) + view_bytes(*this);
}

PlanView PlanLayout::view(void* plan_memory) const {
  uint8_t* const lists = static_cast<uint8_t*>(plan_memory) + kCounterBytes;
  uint8_t* const items = lists + list_bytes(*this);
  return {.lists = reinterpret_cast<WorkList*>(lists),
          .items = reinterpret_cast<WorkItem*>(items),
          .merges = reinterpret_cast<MergeItem*>(items + item_bytes(*this)),
          .merge_count = static_cast<int*>(plan_memory),
          .workers = workers(),
          .item_capacity = items_per_lane() * lanes(),
          .merge_capacity = merge_capacity,
          .tile_rows = tiling.tile_rows};
}

size_t PlanLayout::partial_bytes() const {
  return static_cast<size_t>(partial_capacity) *
         (sizeof(SoftmaxState) + sizeof(float) * static_cast<size_t>(partial_stride));
}

Partials PlanLayout::partials(void* workspace) const {
  auto* const states = static_cast<SoftmaxState*>(workspace);
  return {states, reinterpret_cast<float*>(states + partial_capacity), partial_stride};
}

void plan_on_host(const AttentionProblem& problem, const PlanLayout& layout, void* plan_memory) {
  Planner(problem, layout, layout.view(plan_memory), layout.planner_scratch(plan_memory))
      .run(SerialExecutor{});
}

}  // namespace foveal::core
