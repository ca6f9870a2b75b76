// Which thread holds which element of a matrix product's sums. wgmma and mma.sync agree on it.
//
// A warp holds 16 rows. Sum i of a lane is in row lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 *
// (lane % 4)
// + i % 2. So a lane holds parts of two rows, its upper (0) and lower (1) one, and a quad of lanes holds them
// whole.
#pragma once

#include "cuda/ptx/convert.cuh"

namespace foveal::cuda::tile {

inline constexpr int kWarpRows = 16;

__host__ __device__ constexpr int half_of(int sum) { return sum / 2 % 2; }

/// Within the warp's 16 rows.
FOVEAL_DEVICE int fragment_row(int half) { return lane_index() / 4 + 8 * half; }
FOVEAL_DEVICE int fragment_column(int sum) { return 8 * (sum / 4) + 2 * (lane_index() % 4) + sum % 2; }

/// For work that is done once a row: a quad's even lanes take its upper row, and the odd ones its lower.
FOVEAL_DEVICE int row_of_lane() { return fragment_row(lane_index() % 2); }
FOVEAL_DEVICE int lane_of_row(int row) { return row % 8 * 4 + row / 8; }

FOVEAL_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

/// Columns 16 `step` to 16 `step` + 15 in a 16-bit type: the left operand of the next product, or
/// `store_matrices`'s.
template <DType kType, int kCount>
FOVEAL_DEVICE void pack_fragment(uint32_t (&fragment)[4], const float (&sums)[kCount], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragment[i] = ptx::pack<kType>(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
}

template <int kCount>
FOVEAL_DEVICE void fill(float (&sums)[kCount], float value) {
#pragma unroll
  for (float& sum : sums) sum = value;
}

}  // namespace foveal::cuda::tile
