// The units of a plan.
#pragma once

#include "core/portable.h"

namespace foveal::core {

/// In place of a partial row: the result is final.
inline constexpr int kWhole = -1;

/// One tile of query rows against one range of keys.
struct alignas(16) WorkItem {
  int request;
  int16_t kv_head;
  bool is_first_piece;
  bool is_last_piece;
  Range rows;
  Range keys;
  int partial_row;  ///< Where row `rows.begin` leaves its partial result, or `kWhole`.
  int unused = 0;   ///< Padding would be copied a byte at a time.
};

/// A tile that was split. Row i of piece s is partial row `partial_row + s * rows.size() + i`.
struct alignas(16) MergeItem {
  int request;
  int kv_head;
  Range rows;
  int pieces;
  int partial_row;
  int64_t unused = 0;
};

/// Of a tile that is cut by cost. If it spans n teams it takes n slots, and the next one starts at least
/// 2 * (n - 1) slots later.
FOVEAL_HD int first_partial_row(int teams, int first_team, int member, int tile_rows) {
  return 2 * (member * teams + first_team) * tile_rows;
}

}  // namespace foveal::core
