// A plan as kernels read it: each worker's list of items, and the tiles whose pieces need merging.
#pragma once

#include "core/attention_problem.h"
#include "core/portable.h"
#include "core/softmax.h"

namespace foveal::core {

/// One tile of query rows against one range of keys.
struct alignas(16) WorkItem {
  static constexpr int kWhole = -1;

  int request;
  int16_t kv_head;
  bool is_first_piece;
  bool is_last_piece;
  Range rows;
  Range keys;
  int64_t partial_row;  ///< Where row `rows.begin` leaves its partial result, or `kWhole`.
};

/// A tile that was split. Row i of piece s is partial row `partial_row + s * rows.size() + i`.
struct alignas(16) MergeItem {
  int request;
  int kv_head;
  Range rows;
  int pieces;
  int64_t partial_row;
};

struct alignas(16) WorkList {
  Range items;
  int64_t load;  ///< In the planner's unit: blocks of keys.
};

/// Results of split tiles before they are merged, in the call's workspace.
struct Partials {
  SoftmaxState* states = nullptr;
  float* values = nullptr;  ///< The weighted sums, against each state's `max` and not yet divided.
  int stride = 0;           ///< `value_dim`, rounded up to a multiple of 4.

  FOVEAL_HD float* row(int64_t partial_row) const { return values + partial_row * stride; }
};

struct PlanView {
  WorkList* lists = nullptr;
  WorkItem* items = nullptr;
  MergeItem* merges = nullptr;
  int* merge_count = nullptr;
  int workers = 0;
  int item_capacity = 0;
  int merge_capacity = 0;  ///< 0 if no tile can be split.
  int tile_rows = 0;
};

/// An item, checked against today's lengths. Its rows and its keys may be empty.
struct Tile {
  Request request;
  int kv_head;
  Range rows;
  Range keys;  ///< No key outside may reach a result, nor its page-table entry be followed.
  int64_t partial_row;

  FOVEAL_HD bool is_whole() const { return partial_row == WorkItem::kWhole; }
};

/// A tile's outer pieces stretch to what it sees now, so key lengths that changed after planning cost only
/// balance.
FOVEAL_HD Tile resolve(const AttentionProblem& problem, const WorkItem& item) {
  Tile tile{problem.request(item.request), item.kv_head, {}, {}, item.partial_row};
  tile.rows = item.rows.intersect({0, tile.request.queries * problem.group.value()});
  if (tile.rows.empty()) return tile;
  const Range planned{item.is_first_piece ? 0 : item.keys.begin,
                      item.is_last_piece ? kMaxInt : item.keys.end};
  tile.keys = problem.visibility.keys_of_any(tile.request, problem.queries_of(tile.rows)).intersect(planned);
  return tile;
}

}  // namespace foveal::core
