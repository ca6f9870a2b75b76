#pragma once

#include "card/conversions.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

using model::multiply_bf16;
using model::pack_saturated_fp16;
using model::permute_bytes;

template <DType kType>
uint32_t pack(float first, float second) {
  return kType == DType::kBFloat16 ? model::pack_bf16(first, second) : model::pack_fp16(first, second);
}

template <DType kType>
float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16)
    return {__uint_as_float(pair << 16), __uint_as_float(pair >> 16 << 16)};
  return model::unpack_fp16(pair);
}

template <int kPair>
uint32_t e4m3_to_fp16(uint32_t codes) {
  return model::e4m3_to_fp16(static_cast<uint16_t>(codes >> 16 * kPair));
}

inline float relu(float value) { return value <= 0 ? 0 : value; }

}  // namespace foveal::cuda::ptx
