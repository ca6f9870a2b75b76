// How matrices lie in shared memory, and how wgmma is told so.
//
// A matrix is cut into panels 128 bytes wide. In a panel, a row is one line of eight 16-byte chunks, and
// chunk c of row r stands at c ^ (r % 8): eight rows' chunks then fill all banks. TMA's 128-byte swizzle is
// the same.
#pragma once

#include "core/numbers.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::tile {

inline constexpr int kChunkBytes = 16;
inline constexpr int kLineBytes = 128;
inline constexpr int kLineChunks = kLineBytes / kChunkBytes;
inline constexpr int kPanelColumns = kLineBytes / 2;  ///< Of a 16-bit type.
inline constexpr int kStepBytes = 32;                 ///< Of the K axis, in one matrix instruction.

/// Tells wgmma where an operand lies. Only the low word changes from step to step.
class Descriptor {
 public:
  FOVEAL_DEVICE Descriptor(SharedAddress start, int leading_bytes, int stride_bytes, bool swizzled)
      : low_((start & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16),
        high_(stride_bytes >> 4 | (swizzled ? 1 << 30 : 0)) {}

  FOVEAL_DEVICE uint64_t at(int byte_offset) const {
    return uint64_t{high_} << 32 | (low_ + (byte_offset >> 4));
  }

 private:
  uint32_t low_;
  uint32_t high_;
};

/// The addresses of a matrix of `kRows` rows, at an address aligned to 1,024 bytes.
template <int kRows>
struct Swizzled {
  static_assert(kRows % 8 == 0);
  static constexpr int kPanelBytes = kRows * kLineBytes;

  SharedAddress base;

  FOVEAL_DEVICE SharedAddress line(int row, int panel) const {
    return base + panel * kPanelBytes + row * kLineBytes;
  }

  /// `chunk` counts along the whole row.
  FOVEAL_DEVICE SharedAddress chunk(int row, int chunk) const {
    return line(row, chunk >> 3) + ((chunk ^ row) & 7) * kChunkBytes;
  }

  FOVEAL_DEVICE Swizzled from_panel(int panel) const { return {line(0, panel)}; }
  /// For `row` a multiple of 8.
  FOVEAL_DEVICE Swizzled from_row(int row) const { return {line(row, 0)}; }

  /// What this lane gives `load_matrices` or `store_matrices` for the 16 x 16 fragment at (`first_row`, 16
  /// `step`).
  FOVEAL_DEVICE SharedAddress fragment(int first_row, int step) const {
    return (chunk(first_row + lane_index() % 16, lane_index() / 16) ^ step % 4 * kStepBytes) +
           step / 4 * kPanelBytes;
  }

  /// As a K-major operand (queries, keys): the product runs along the columns.
  FOVEAL_DEVICE Descriptor columns() const { return {base, kChunkBytes, 8 * kLineBytes, true}; }
  FOVEAL_DEVICE uint64_t column_step(int step) const { return column_step(columns(), step); }
  static FOVEAL_DEVICE uint64_t column_step(Descriptor columns, int step) {
    return columns.at(step / 4 * kPanelBytes + step % 4 * kStepBytes);
  }

  /// As an MN-major operand (values): the product runs along the rows, 16 a step.
  FOVEAL_DEVICE uint64_t row_step(int step, int first_panel = 0) const {
    return Descriptor(base, kPanelBytes, 8 * kLineBytes, true)
        .at(first_panel * kPanelBytes + step * 16 * kLineBytes);
  }
};

/// Such a matrix, whose type gives its element and its shape.
template <DType kElement, int kRowCount, int kColumnCount>
struct SharedTile : Swizzled<kRowCount> {
  static constexpr DType kType = kElement;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRowBytes = kColumns * core::element_bytes(kType);
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kPanels = kRowBytes / kLineBytes;
  /// Of a product along the columns.
  static constexpr int kColumnSteps = kRowBytes / kStepBytes;
  static_assert(core::element_bytes(kType) <= 2, "tensor cores take 8 or 16 bits");
  static_assert(kRowBytes % kLineBytes == 0, "a row is whole panels");

  struct alignas(1024) Memory {
    uint8_t bytes[kBytes];

    FOVEAL_DEVICE SharedTile tile() const { return {{shared_address(bytes)}}; }
  };

  /// So many of its columns, from a panel on.
  template <int kSome>
  FOVEAL_DEVICE SharedTile<kType, kRows, kSome> part(int first_panel = 0) const {
    static_assert(kSome <= kColumns);
    return {this->from_panel(first_panel)};
  }
};

/// A K-major operand of 64 rows whose width need not fill a panel: chunk by chunk, each with all its rows.
struct Chunked {
  static constexpr int kChunkStride = 64 * kChunkBytes;

  SharedAddress base;

  FOVEAL_DEVICE SharedAddress fragment(int first_row, int step) const {
    return base + (2 * step + lane_index() / 16) * kChunkStride +
           (first_row + lane_index() % 16) * kChunkBytes;
  }

  FOVEAL_DEVICE uint64_t column_step(int step) const {
    return Descriptor(base, kChunkStride, 8 * kChunkBytes, false).at(2 * step * kChunkStride);
  }
};

}  // namespace foveal::cuda::tile
