// Rows from anywhere into a swizzled matrix, by one warp's `cp.async`.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm90::dense {

/// Up to 32 rows from `first_row` on. Lane i has the source of the i-th, or null. Zeros stand for such a row,
/// and for what lies past a row's first `bytes`.
template <int kMostPanels, int kRows>
FOVEAL_DEVICE void copy_32_rows(tile::Swizzled<kRows> matrix, int first_row, const uint8_t* source, int bytes,
                                int panels = kMostPanels) {
  constexpr int kRowsAtOnce = kWarpSize / tile::kLineChunks;
  const int rows = kRows % kWarpSize == 0 ? kWarpSize : core::lesser(kWarpSize, kRows - first_row);
  const int chunk = lane_index() % tile::kLineChunks;
#pragma unroll 2
  for (int pass = 0; pass < rows; pass += kRowsAtOnce) {
    const int row = pass + lane_index() / tile::kLineChunks;
    const uint8_t* const start = from_lane(source, row);
    const SharedAddress target = matrix.chunk(first_row + row, chunk);
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      const int byte = panel * tile::kLineBytes + chunk * tile::kChunkBytes;
      if (panel < panels)
        ptx::copy_async(target + panel * matrix.kPanelBytes, start + byte, start != nullptr && byte < bytes);
    }
  }
}

/// One arrival for the warp, once all its copies have landed.
FOVEAL_DEVICE void arrive_after_copies(tile::Barrier& barrier) {
  ptx::mbarrier_expect_copies(barrier.address());
  barrier.arrive_as_warp();
}

}  // namespace foveal::cuda::sm90::dense
