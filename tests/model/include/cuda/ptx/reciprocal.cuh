// The model's twin of src/cuda/ptx/reciprocal.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

inline float reciprocal(float value) { return 1 / value; }

}  // namespace foveal::cuda::ptx
