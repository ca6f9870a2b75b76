// Rounding to e4m3. Needs Ada or a later card.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Rounded to nearest even and clamped to 448. The first is in the low byte.
FOVEAL_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return codes;
}

}  // namespace foveal::cuda::ptx
