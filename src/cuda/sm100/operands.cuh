// The products that the Blackwell kernels issue, and how their operands lie in shared memory.
#pragma once

#include "cuda/ptx/tcgen05.cuh"

namespace foveal::cuda::sm100 {

inline constexpr int kFirstArchitecture = 100;
inline constexpr int kLastArchitecture = 109;
/// The most dynamic shared memory that a block can have.
inline constexpr int kSharedLimit = 227 * 1024;
inline constexpr int kLanes = 128;

/// 64 rows in each of `kBlocks` blocks. Lanes 0 to 63 get the first half of the columns, and lanes 64 to 127
/// the second.
template <DType kType, int kBlocks, int kColumns, ptx::Major kMajor = ptx::Major::kK>
inline constexpr ptx::TensorProduct kFoldedProduct{
    kBlocks == 2 ? ptx::ProductForm::kPair : ptx::ProductForm::kFolded, kType, 64 * kBlocks, kColumns,
    kMajor};

/// The indexer's: a key in each lane, and a head in each column.
inline constexpr ptx::TensorProduct kIndexProduct{ptx::ProductForm::kPlain, DType::kFloat8E4m3, kLanes, 64};

/// Rows of `kLineBytes`, 128 or 64, whose 16-byte chunks are permuted as TMA's swizzle of that span does.
template <int kLineBytes>
struct Panel {
  static_assert(kLineBytes == 128 || kLineBytes == 64);
  static constexpr auto kSwizzle = kLineBytes == 128 ? ptx::Swizzle::k128Bytes : ptx::Swizzle::k64Bytes;

  SharedAddress base;  ///< A multiple of 1,024.

  FOVEAL_HD SharedAddress line(int row) const { return base + row * kLineBytes; }
  FOVEAL_HD SharedAddress chunk(int row, int chunk) const {
    return line(row) + (chunk ^ (row * kLineBytes >> 7 & (kLineBytes / 16 - 1))) * 16;
  }

  /// As a K-major operand: the product runs along the lines, 32 bytes a step.
  FOVEAL_HD uint64_t along_lines(int step) const {
    return ptx::operand_descriptor(base, 16, 8 * kLineBytes, kSwizzle) + 2 * step;
  }

  /// As an MN-major operand: it runs down the rows, 16 a step, and goes on in a panel `gap` bytes later.
  FOVEAL_HD uint64_t down_rows(int step, int gap) const {
    return ptx::operand_descriptor(base, gap, 8 * kLineBytes, kSwizzle) + kLineBytes * step;
  }
};

/// The first of the 32 lanes that this warp may load and store.
FOVEAL_DEVICE ptx::TensorAddress own_lanes() { return warp_index() % 4 * kWarpSize << 16; }

}  // namespace foveal::cuda::sm100
