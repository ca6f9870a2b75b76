// Single elements of an aligned array of fp32 or a 16-bit type. Loading and converting are apart, so that
// several loads can be in flight.
#pragma once

#include "cuda/ptx/convert.cuh"

namespace foveal::cuda::tile {

FOVEAL_DEVICE uint32_t load_bits(const uint8_t* array, unsigned index, DType type) {
  return type == DType::kFloat32 ? reinterpret_cast<const uint32_t*>(array)[index]
                                 : reinterpret_cast<const uint16_t*>(array)[index];
}

FOVEAL_DEVICE float float_of_bits(uint32_t bits, DType type) {
  if (type == DType::kFloat32) return __uint_as_float(bits);
  return type == DType::kBFloat16 ? ptx::unpack<DType::kBFloat16>(bits).x
                                  : ptx::unpack<DType::kFloat16>(bits).x;
}

}  // namespace foveal::cuda::tile
