// A block's values, transposed: an e4m3 product needs its keys side by side.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/tile/e4m3_operands.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm90::dense_fp8 {

/// Each of the values' `kColumns` columns has a run of `kKeys` bytes. Where two runs fit in a line, the later
/// half of the columns stands beside the earlier.
template <int kColumns, int kKeys>
class alignas(1024) ValueColumns {
 public:
  static constexpr int kWarps = 8;

  /// A warp moves 16 keys of one panel. The tensor cores see them after a fence.
  FOVEAL_DEVICE void fill(tile::Swizzled<kKeys> rows, unsigned thread) const {
    const int warp = static_cast<int>(thread / kWarpSize % kWarps);
    const int lane = static_cast<int>(thread % kWarpSize);
    const int panel = warp / kKeyChunks;
    const SharedAddress source =
        rows.from_panel(panel).chunk(16 * (warp % kKeyChunks) + lane % 16, lane / 16);
    // Eight even columns would share their banks in pairs, so half of each store's columns are odd.
    const uint32_t first = lane < kWarpSize / 2 ? tile::kEvenColumn : tile::kOddColumn;
    const SharedAddress target =
        lines().chunk(lane / 16 * 16 + lane % 8 * 2 + (lane / 4 + lane / 8) % 2, warp);
    uint32_t loaded[kLines / 32][4];
#pragma unroll
    for (int step = 0; step < kLines / 32; ++step)
      ptx::load_matrices<true>(loaded[step], source ^ step * tile::kStepBytes);
#pragma unroll
    for (int step = 0; step < kLines / 32; ++step) {
      uint32_t columns[4];
      tile::sort_e4m3_columns(columns, loaded[step], first);
      ptx::store_matrices(target + 32 * step * tile::kLineBytes, columns);
    }
  }

  /// The right operand for the columns from `first_column` on and the `step`th 32 keys.
  FOVEAL_DEVICE uint64_t operand(int first_column, int step) const {
    return lines().columns().at(first_column % kLines * tile::kLineBytes + first_column / kLines * kKeys +
                                step * tile::kStepBytes);
  }

 private:
  static constexpr int kLines = kColumns * kKeys / tile::kLineBytes;
  static constexpr int kKeyChunks = kKeys / tile::kChunkBytes;
  static_assert(kKeyChunks * core::ceil_div(kColumns, tile::kLineBytes) == kWarps && kLines % 32 == 0);

  FOVEAL_DEVICE tile::Swizzled<kLines> lines() const { return {shared_address(bytes_)}; }

  uint8_t bytes_[kColumns * kKeys];
};

}  // namespace foveal::cuda::sm90::dense_fp8
