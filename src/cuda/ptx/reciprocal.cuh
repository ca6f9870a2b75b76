// The reciprocal as one instruction. CUDA's own divisions add several, for subnormal numbers.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Good to the last bit but one. Subnormal arguments and results count as zero.
FOVEAL_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace foveal::cuda::ptx
