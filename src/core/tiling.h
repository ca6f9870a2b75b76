#pragma once

#include "core/portable.h"
#include "foveal/types.h"

namespace foveal::core {

/// So many pieces take no longer to merge than two.
inline constexpr int kFewPieces = 8;

/// What a kernel tells the planner. Costs are in the time of one block of keys.
struct Tiling {
  int tile_rows = 64;
  int key_block = 64;  ///< Pieces are whole blocks. For sparse calls, a multiple of `kListAlignment`.
  int workers = 1;     ///< How many run at once.
  int item_cost = 1;   ///< Of starting and finishing an item; at least 1.
  /// Of writing and merging partial results, if nothing else needs the merge.
  int split_cost = 2;
  int cut_cost = split_cost;  ///< The same if the merge is launched anyway, as it is after the planner.
  int longest_sliver = split_cost / 2;  ///< A cut so near to a tile's end moves there.
  int sliver_percent = 0;               ///< Or within so much of a worker's share, if that is more.
  int slack_percent = 0;  ///< Imbalance that costs nothing: others use an idle worker's memory bandwidth.
  /// A few tiles a worker are dealt by length if they share fewer keys than this, for one KV head.
  int ranked_keys = 0;
  /// Blocks below which a piece isn't worth it. The planner goes lower, as far as `kFewPieces` a tile.
  int least_piece = 1;
  int invariant_piece = 1024;  ///< Keys in a piece under `batch_invariant`; must not depend on the batch.
  /// The imbalance, in percent, that is cheaper than sharing out such pieces. At 0 they always are.
  int fold_slack_percent = 0;
  int longest_sum = kMaxInt;  ///< The most keys that the kernel can add up accurately in one go.
  int threads = 0;  ///< If not 0, so many take turns at the lists, and only they need slots for legs.
  Schedule schedule = Schedule::kPersistent;  ///< What "auto" means.
  /// Whether it reads its items by `PlanView::item`, so that some calls need no planner.
  bool takes_even_deals = false;
  /// So many neighbouring workers always get the same requests, keys and legs, for neighbouring tiles of
  /// rows. A power of two that divides `workers`, and every request's count of tiles for one KV head.
  int cluster_tiles = 1;

  friend bool operator==(const Tiling&, const Tiling&) = default;
};

}  // namespace foveal::core
