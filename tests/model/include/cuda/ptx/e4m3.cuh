#pragma once

#include "core/numbers.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

[[gnu::noinline, gnu::const]] inline uint32_t pack_e4m3(float first, float second, float third,
                                                        float fourth) {
  using core::to_e4m3;
  return to_e4m3(first) | to_e4m3(second) << 8 | to_e4m3(third) << 16 | uint32_t{to_e4m3(fourth)} << 24;
}

}  // namespace foveal::cuda::ptx
