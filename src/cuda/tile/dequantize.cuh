// Eight codes times their scale, rounded once to a 16-bit type: the values of `core::packed_element`.
#pragma once

#include "core/kv_format.h"
#include "cuda/ptx/convert.cuh"

namespace foveal::cuda::tile {

/// Eight e2m1 codes as e4m3 codes of the same values.
FOVEAL_DEVICE uint2 e2m1_to_e4m3(uint32_t nibbles) {
  const auto widen = [](uint32_t four) {
    const uint32_t magnitudes = ptx::permute_bytes(0x3C383000, 0x4C484440, four & 0x7777);
    // A selector's sign bit turns 0x80 into 0xFF.
    const uint32_t signs = ptx::permute_bytes(0x80808080, 0x80808080, four) << 1;
    return magnitudes | (signs & 0x80808080);
  };
  return {widen(nibbles), widen(nibbles >> 16)};
}

template <DType kType, int kPair>
FOVEAL_DEVICE uint32_t dequantize_pair(uint32_t codes, float scale) {
  const float2 values = ptx::unpack<DType::kFloat16>(ptx::e4m3_to_fp16<kPair>(codes));
  return ptx::pack_finite<kType>(values.x * scale, values.y * scale);  // No code is infinite.
}

template <DType kType>
FOVEAL_DEVICE uint4 dequantize(uint2 codes, float scale) {
  return {dequantize_pair<kType, 0>(codes.x, scale), dequantize_pair<kType, 1>(codes.x, scale),
          dequantize_pair<kType, 0>(codes.y, scale), dequantize_pair<kType, 1>(codes.y, scale)};
}

/// Codes without a scale, exactly.
template <DType kType>
FOVEAL_DEVICE uint4 widen_e4m3(uint2 codes) {
  if constexpr (kType == DType::kFloat16) {
    return {ptx::e4m3_to_fp16<0>(codes.x), ptx::e4m3_to_fp16<1>(codes.x), ptx::e4m3_to_fp16<0>(codes.y),
            ptx::e4m3_to_fp16<1>(codes.y)};
  } else {
    return dequantize<kType>(codes, 1);
  }
}

FOVEAL_DEVICE uint4 bf16_to_fp16(uint4 chunk) {
  const auto convert = [](uint32_t pair) {
    const float2 values = ptx::unpack<DType::kBFloat16>(pair);
    return ptx::pack<DType::kFloat16>(core::saturated(values.x, DType::kFloat16),
                                      core::saturated(values.y, DType::kFloat16));
  };
  return {convert(chunk.x), convert(chunk.y), convert(chunk.z), convert(chunk.w)};
}

}  // namespace foveal::cuda::tile
