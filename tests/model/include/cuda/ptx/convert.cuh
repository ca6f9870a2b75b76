#pragma once

#include <algorithm>

#include "card/conversions.h"
#include "core/numbers.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

using model::permute_bytes;

template <DType kType>
uint32_t pack(float first, float second) {
  return kType == DType::kBFloat16 ? model::pack_bf16(first, second) : model::pack_fp16(first, second);
}

template <DType kType>
uint32_t pack_finite(float first, float second) {
  const auto clamped = [](float value) {
    return std::clamp(value, -core::largest_of(kType), core::largest_of(kType));
  };
  return pack<kType>(clamped(first), clamped(second));
}

template <DType kType>
float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16)
    return {__uint_as_float(pair << 16), __uint_as_float(pair >> 16 << 16)};
  return model::unpack_fp16(pair);
}

/// fp32 holds the product exactly. Only a sum that it cannot hold is rounded twice.
template <DType kType>
uint32_t multiply_add(uint32_t first, uint32_t second, uint32_t addend) {
  const float2 a = unpack<kType>(first);
  const float2 b = unpack<kType>(second);
  const float2 c = unpack<kType>(addend);
  return pack<kType>(std::fma(a.x, b.x, c.x), std::fma(a.y, b.y, c.y));
}

template <int kPair>
uint32_t e4m3_to_fp16(uint32_t codes) {
  return model::e4m3_to_fp16(static_cast<uint16_t>(codes >> 16 * kPair));
}

inline float relu(float value) { return value <= 0 ? 0 : value; }

}  // namespace foveal::cuda::ptx
