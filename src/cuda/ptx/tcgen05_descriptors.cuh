// The words that tell Blackwell's product what to multiply and where its operands lie.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace foveal::cuda::ptx {

enum class ProductForm {
  kPlain,   ///< M is 128, or 64 in half the lanes.
  kFolded,  ///< `.ws`: M is 32, 64 or 128, and the N columns are shared among 128 / M groups of lanes.
  kPair,    ///< M is 128 or 256, half in each block. 128 is folded as above.
};

/// Its sums are fp32.
struct TensorProduct {
  ProductForm form;
  DType type;
  int rows;
  int columns;
  Major b_major = Major::kK;

  FOVEAL_HD constexpr uint32_t descriptor() const {
    const uint32_t code = type == DType::kBFloat16 ? 1 : 0;  // The instruction tells fp16 from e4m3.
    return 1U << 4 | code << 7 | code << 10 | static_cast<uint32_t>(b_major) << 16 | columns >> 3 << 17 |
           rows >> 4 << 24;
  }
};

/// The span in which an operand's chunks are permuted.
enum class Swizzle : uint64_t { kNone = 0, k128Bytes = 2, k64Bytes = 4, k32Bytes = 6 };

/// For an operand whose swizzle repeats from a multiple of 1,024 bytes. Adding n moves it 16 n bytes on.
FOVEAL_HD constexpr uint64_t operand_descriptor(SharedAddress start, uint32_t leading_bytes,
                                                uint32_t stride_bytes, Swizzle swizzle) {
  return (start & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16 | uint64_t{stride_bytes >> 4} << 32 |
         uint64_t{1} << 46 | static_cast<uint64_t>(swizzle) << 61;
}

// What CUTLASS's encoders give.
static_assert(operand_descriptor(0, 0, 1024, Swizzle::k128Bytes) == 0x4000404000000000);
static_assert(TensorProduct{ProductForm::kPlain, DType::kBFloat16, 128, 256, Major::kMN}.descriptor() ==
              0x08410490);

}  // namespace foveal::cuda::ptx
