// The warp-wide matrix product that every card from Ampere on has.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Adds a 16 x 16 matrix times a 16 x 8 one to `sums[0]` to `sums[3]`, laid out as tile/fragment.cuh says.
/// `left` holds the 8 x 8 quarters column by column; the right operand comes as its upper and lower half.
template <DType kType>
FOVEAL_DEVICE void mma(float* sums, const uint32_t (&left)[4], uint32_t right_upper, uint32_t right_lower) {
#define FOVEAL_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_upper), "r"(right_lower))
  if constexpr (kType == DType::kBFloat16) {
    FOVEAL_MMA("bf16");
  } else {
    FOVEAL_MMA("f16");
  }
#undef FOVEAL_MMA
}

}  // namespace foveal::cuda::ptx
