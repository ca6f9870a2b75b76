#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

template <DType kType>
void mma(float* sums, const uint32_t (&left)[4], uint32_t right_upper, uint32_t right_lower) {
  model::mma(kType, sums, left, right_upper, right_lower);
}

}  // namespace foveal::cuda::ptx
