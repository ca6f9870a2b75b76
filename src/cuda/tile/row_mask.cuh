// Hides keys from the two rows that a lane holds part of.
#pragma once

#include "core/plan.h"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

/// A bit for each of this lane's first 32 columns, set if the column is below `limit`.
FOVEAL_DEVICE uint32_t columns_below(int limit) {
  const int reach = core::greater(limit, fragment_column(0)) - fragment_column(0);
  return __funnelshift_lc(~0U, 0, 2 * (reach >> 3) + core::lesser(reach & 7, 2));
}

FOVEAL_DEVICE uint32_t columns_in(core::Range range) {
  return columns_below(range.end) & ~columns_below(range.begin);
}

/// Gives -inf to the scores of one half's row whose bit in `seen` is clear.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, uint32_t seen) {
  static_assert(kCount <= 64);
#pragma unroll
  for (int column = 0; column < kCount / 2; ++column) {
    if ((seen & 1U << column) == 0) scores[4 * (column / 2) + 2 * half + column % 2] = -core::kInfinity;
  }
}

/// The same for the keys outside `visible`. Column 0 is key `first_key`.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, int first_key, core::Range visible) {
  mask_row(scores, half, columns_in({visible.begin - first_key, visible.end - first_key}));
}

/// The keys of `tile` that its `row` sees.
FOVEAL_DEVICE core::Range visible_keys(const core::AttentionProblem& problem, const core::Tile& tile,
                                       int row) {
  return problem.mask.keys_of(tile.request, problem.group.quotient(row)).intersect(tile.keys);
}

}  // namespace foveal::cuda::tile
