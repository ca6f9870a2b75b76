#pragma once

#include <cmath>

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Exact if `kBins * offset` is whole.
template <int kBins>
uint32_t bin_of(float value, float scale, float offset) {
  const double bin = std::floor(double{value} * scale * kBins) + double{offset} * kBins;
  return bin > 0 ? static_cast<uint32_t>(std::fmin(bin, kBins)) : 0;
}

}  // namespace foveal::cuda::ptx
