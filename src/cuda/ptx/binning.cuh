// Sorting numbers into equal bins, in two instructions and without error.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// The floor of `kBins * (value * scale + offset)`, kept within 0 to `kBins`; NaN gives 0. `kBins` and
/// `scale` are powers of two. Rounding down never passes a bin's edge, and a subnormal's bits are an integer.
template <int kBins>
FOVEAL_DEVICE uint32_t bin_of(float value, float scale, float offset) {
  float share;
  asm("fma.rm.sat.f32 %0, %1, %2, %3;" : "=f"(share) : "f"(value), "f"(scale), "f"(offset));
  return __float_as_uint(__fmul_rd(share, __uint_as_float(kBins)));
}

}  // namespace foveal::cuda::ptx
