// From a row's softmax to its statistics, and to the factor for its weighted sums.
#pragma once

#include "core/plan.h"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/repair.cuh"
#include "cuda/tile/softmax.cuh"

namespace foveal::cuda::tile {

/// A row that sees keys and has no maximum has only scores that overflowed downwards: it gets a huge one.
/// `has_listed_keys` says whether a sparse tile has met a valid index, and under `Masking::kNone` it alone
/// decides.
template <core::Masking kMasking = core::Masking::kAll>
FOVEAL_DEVICE void note_overflow(const core::AttentionProblem& problem, const core::Tile& tile, int row,
                                 bool has_listed_keys, core::SoftmaxState& state) {
  if (state.max != -core::kInfinity) [[likely]]
    return;
  const core::Range keys = visible_keys<kMasking>(problem, tile, row);
  bool sees_keys = !problem.is_dense<kMasking>() ? has_listed_keys : !keys.empty();
  if (problem.mask.has_matrix<kMasking>()) {
    const core::QueryRow query = nearest_row(problem, tile, row);
    sees_keys = problem.mask.matrix_row<kMasking>(tile.request, query.query, query.head).keeps_any(keys);
  }
  if (sees_keys) state.max = -core::largest_of(DType::kFloat32);
}

/// Stores a row's statistics if `writes`: final ones, or its state among those from `partial_row` on. Returns
/// what its weighted sum is multiplied by.
FOVEAL_DEVICE float finish_row(const core::AttentionProblem& problem, const core::Partials& partials,
                               const core::Tile& tile, int partial_row, int row,
                               const core::SoftmaxState& state, bool writes) {
  const bool exists = row < tile.rows.end;
  if (partial_row != core::kWhole) {
    if (writes & exists) partials.states[partial_row + (row - tile.rows.begin)] = state;
    return exists ? 1 : 0;
  }
  // Without further branches, the chains of arithmetic overlap.
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
  const core::RowResult result =
      problem.ending(tile.request, tile.kv_head, query).finish(distrust_if_huge(state));
  if (writes & exists) problem.store_statistics(query, result);
  return exists ? result.factor : 0;
}

/// `finish_row` for the warp's 16 rows from `first_row` on. `state` is a `Softmax`'s. Of warps that
/// share rows, only the one with the first columns stores final statistics, as it may go on to repair them.
template <DType kWeights, core::Masking kMasking = core::Masking::kAll>
FOVEAL_DEVICE void finish_rows(const core::AttentionProblem& problem, const core::Partials& partials,
                               const core::Tile& tile, int first_row, core::SoftmaxState state, float scale,
                               bool has_listed_keys, float (&factors)[2], int first_column = 0) {
  const int half = lane_index() % 2;
  float correction = 1;
  if constexpr (kWeights != DType::kFloat8E4m3) correction = Softmax<kWeights>::peak_correction(state, scale);
  state.peak *= scale;
  note_overflow<kMasking>(problem, tile, first_row + row_of_lane(), has_listed_keys, state);
  const float own =
      correction * finish_row(problem, partials, tile, tile.partial_row, first_row + row_of_lane(), state,
                              (lane_index() % 4 < 2) & ((first_column == 0) | !tile.is_whole()));
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  factors[0] = half == 0 ? own : other;
  factors[1] = half == 0 ? other : own;
}

}  // namespace foveal::cuda::tile
