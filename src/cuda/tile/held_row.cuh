// A quantised row on its way into a swizzled matrix, in the registers of four neighbouring lanes. Unlike
// `RowLoader`, it can be read from memory while the matrix is still in use.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/tile/encoding.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::tile {

/// Stands in for a row that isn't there, so that no load needs a test.
static __device__ const uint4
    kZeroRow[core::packed_layout(KvFormat::kV32Fp8).token_bytes() / sizeof(uint4)] = {};

/// A lane holds 16 columns of each panel.
template <DType kType, int kWidth, Encoding kEncoding>
class HeldRow {
 public:
  static constexpr int kLanesPerRow = 4;

  HeldRow() = default;

  /// A null source gives a row of zeros. `scales` is read only by formats that keep them apart from the row.
  FOVEAL_DEVICE HeldRow(const uint8_t* source, const uint8_t* scales) {
    constexpr int kCodeBytes = kLayout.code_bytes();
    constexpr int kTailOffset = kLayout.tail_offset();
    const uint8_t* const row = source != nullptr ? source : reinterpret_cast<const uint8_t*>(kZeroRow);
    const bool are_apart = kLayout.scales_follow_page && source != nullptr;
    const uint8_t* const own_scales = are_apart ? scales : row + kCodeBytes;
    if constexpr (kLayout.scale_bytes > 0) ptx::load_global(scales_, own_scales);
#pragma unroll
    for (int panel = 0; panel < kCodePanels; ++panel)
      ptx::load_global(codes_[panel], row + lane() * sizeof(Codes) + panel * kLanesPerRow * sizeof(Codes));
    if constexpr (kLayout.codes < kWidth) ptx::load_global(tail_, row + kTailOffset + lane() * sizeof(tail_));
  }

  /// As row `first_row + row`, of which the first is a multiple of 8.
  template <int kRows>
  FOVEAL_DEVICE void store(SharedTile<kType, kRows, kWidth> matrix, int first_row, int row) const {
#pragma unroll
    for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 elements = panel < kCodePanels ? scale(panel).times(codes(panel, half)) : tail(half);
        ptx::store_shared(matrix.from_row(first_row).from_panel(panel).chunk(row, 2 * lane() + half),
                          elements);
      }
      __syncwarp();  // Keeps ptxas from converting so far ahead that it spills.
    }
  }

 private:
  static constexpr core::PackedLayout kLayout = kLayoutOf<kEncoding, kWidth>;
  static constexpr int kLaneColumns = kPanelColumns / kLanesPerRow;
  static constexpr int kCodePanels = kLayout.codes / kPanelColumns;
  using Codes = uint32_t[kLaneColumns * kLayout.code_bits / 32];

  static FOVEAL_DEVICE int lane() { return lane_index() % kLanesPerRow; }

  FOVEAL_DEVICE uint2 codes(int panel, int half) const {
    if constexpr (kLayout.code_bits == 8) {
      return {codes_[panel][2 * half], codes_[panel][2 * half + 1]};
    } else {
      return e2m1_to_e4m3(codes_[panel][half]);
    }
  }

  FOVEAL_DEVICE ChunkScale<kType, kEncoding> scale(int panel) const {
    if constexpr (kLayout.scale_bytes == 0) {
      return {};
    } else {
      constexpr int kBytesEach = kLayout.scale_type == core::ScaleType::kFloat32 ? 4 : 1;
      const int byte = panel * kPanelColumns / kLayout.group * kBytesEach;
      const int own = lane() * kLaneColumns / kLayout.group;
      return {scales_[byte / 4], byte % 4 + own};
    }
  }

  FOVEAL_DEVICE uint4 tail(int half) const {
    const uint4 chunk{tail_[4 * half], tail_[4 * half + 1], tail_[4 * half + 2], tail_[4 * half + 3]};
    return kType == DType::kFloat16 ? bf16_to_fp16(chunk) : chunk;
  }

  Codes codes_[kCodePanels];
  uint32_t scales_[core::greater(kLayout.scale_bytes / 4, 1)];
  uint32_t tail_[kLaneColumns / 2];
};

}  // namespace foveal::cuda::tile
