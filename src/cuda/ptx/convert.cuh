// Conversions of two elements at a time. The first element is in the low bits.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Byte i of the result is byte (selector >> 4 i) & 7 of {high, low}, or its sign if bit 3 of that nibble is
/// set.
FOVEAL_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// To bf16 or fp16, rounded to nearest even.
template <DType kType>
FOVEAL_DEVICE uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

/// The same, but all beyond the type's range, infinities too, becomes its largest number.
template <DType kType>
FOVEAL_DEVICE uint32_t pack_finite(float first, float second) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <DType kType>
FOVEAL_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  } else {
    float2 values;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

/// Of pairs, rounded to nearest even.
template <DType kType>
FOVEAL_DEVICE uint32_t multiply_add(uint32_t first, uint32_t second, uint32_t addend) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(first), "r"(second), "r"(addend));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(first), "r"(second), "r"(addend));
  }
  return pair;
}

/// Pair `kPair` of four e4m3 codes, each widened to 16 bits with its sign.
template <int kPair>
FOVEAL_DEVICE uint32_t widen_codes(uint32_t codes) {
  return permute_bytes(codes, 0, kPair == 0 ? 0x9180 : 0xB3A2);
}

/// Pair `kPair` of four e4m3 codes as fp16, exactly.
template <int kPair>
FOVEAL_DEVICE uint32_t e4m3_to_fp16(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  if constexpr (kPair == 0) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, a; }" : "=r"(pair) : "r"(codes));
  } else {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, b; }" : "=r"(pair) : "r"(codes));
  }
  return pair;
#else
  constexpr uint32_t kBiasGap = 0x5C005C00;  // 2 ** 8
  uint32_t pair = widen_codes<kPair>(codes) << 7 & 0xBF80BF80U;
  pair |= (pair + 0x00800080U) & 0x40004000U;  // Only the NaN code carries into the exponent's top bit.
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kBiasGap));
  return pair;
#endif
}

/// Unlike `fmaxf`, it keeps NaN.
FOVEAL_DEVICE float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace foveal::cuda::ptx
