// Folds a leg that a warp has just stored into the legs before it. It works in memory, so that it takes few
// registers and little code.
#pragma once

#include "cuda/tile/four_columns.cuh"
#include "cuda/tile/row_ending.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::tile {

/// For the warp's 16 rows from `first_row` on, and `kColumns` of their columns. The leg's states must be
/// there. Returns whether this lane has stored a result that needs repair.
template <DType kType, int kColumns>
FOVEAL_RARE_DEVICE bool fold_leg(const core::AttentionProblem& problem, const core::Partials& partials,
                                 const core::Tile& tile, int first_row, int first_column) {
  const int skipped = first_row - tile.rows.begin;
  const int rows = core::lesser(tile.rows.end - first_row, kWarpRows);
  const int own_rows = tile.partial_row + skipped;
  const int earlier_rows = own_rows + (tile.leg.turn_before() - tile.leg.turn) * partials.slot_rows;
  __syncwarp();

  // Lane i works out row i's factors.
  core::Shares shares{};
  float factor = 1;
  uint8_t* target = nullptr;
  if (lane_index() < rows) {
    core::SoftmaxState state;
    if (tile.leg.follows) state = partials.folded_state(earlier_rows + lane_index());
    shares = state.merge(partials.states[own_rows + lane_index()]);
    if (tile.leg.is_followed) {
      partials.folded_state(own_rows + lane_index()) = state;
    } else {
      factor = finish_row(problem, partials, tile, tile.result_row, first_row + lane_index(), state,
                          first_column == 0);
      target = output_row(problem, tile, first_row + lane_index());
    }
  }

  const bool is_final = !tile.leg.is_followed & (tile.result_row == core::kWhole);
  const int result_rows = tile.leg.is_followed ? own_rows : tile.result_row + skipped;
  bool needs_repair = false;
  constexpr int kRowLanes = kWarpSize / 2;
  constexpr int kSteps = kColumns / (4 * kRowLanes);
  const int column = first_column + lane_index() % kRowLanes * 4;
#pragma unroll 1
  for (int first = 0; first < kWarpRows; first += kWarpSize / kRowLanes) {
    const int row = first + lane_index() / kRowLanes;
    const core::Shares row_shares{__shfl_sync(kAllLanes, shares.own, row),
                                  __shfl_sync(kAllLanes, shares.other, row)};
    const float row_factor = __shfl_sync(kAllLanes, factor, row);
    uint8_t* const row_target = from_lane(target, row);
    const auto vectors = [&](int rows_from) {
      return reinterpret_cast<float4*>(partials.row(rows_from + row) + column);
    };
    const int columns = row < rows ? problem.value_dim - column : 0;
    float4 sums[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool exists = 4 * kRowLanes * step < columns;
      sums[step] =
          join(row_shares, exists & tile.leg.follows ? vectors(earlier_rows)[kRowLanes * step] : float4{},
               exists ? vectors(own_rows)[kRowLanes * step] : float4{});
    }
#pragma unroll 1
    for (int step = 0; step < kSteps && 4 * kRowLanes * step < columns; ++step) {
      if (is_final) {
        needs_repair |= store_columns<kType>(row_target + 2 * (column + 4 * kRowLanes * step), sums[0],
                                             row_factor, columns - 4 * kRowLanes * step);
      } else {
        vectors(result_rows)[kRowLanes * step] = sums[0];
      }
#pragma unroll
      for (int i = 1; i < kSteps; ++i) sums[i - 1] = sums[i];
    }
  }
  return needs_repair;
}

/// What may be left to do after `store_rows`, with the same rows and columns and with its verdict.
template <DType kType, int kColumns>
FOVEAL_DEVICE void fold_and_repair(const core::AttentionProblem& problem, const core::Partials& partials,
                                   const core::Tile& tile, int first_row, int first_column,
                                   bool needs_repair) {
  if (__any_sync(kAllLanes, tile.leg.is_folded())) [[unlikely]] {
    needs_repair = fold_leg<kType, kColumns>(problem, partials, tile, first_row, first_column);
  }
  repair_if(needs_repair, problem, tile, {first_row, first_row + kWarpRows},
            {first_column, first_column + kColumns});
}

}  // namespace foveal::cuda::tile
