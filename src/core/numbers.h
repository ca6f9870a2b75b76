// The small floating-point types, one element at a time. Kernels convert vectors, to the same values.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "foveal/types.h"

namespace foveal::core {

FOVEAL_HD constexpr int element_bytes(DType type) {
  switch (type) {
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

/// A binary format narrower than fp32 in both fields, on magnitudes alone.
template <int kExponentBits, int kMantissaBits>
struct NarrowFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;
  /// Adding this to a subnormal leaves its code in the low bits of the sum, rounded.
  static constexpr uint32_t kSubnormalShifter = kRebias + (static_cast<uint32_t>(kDroppedBits + 1) << 23);

  FOVEAL_HD static float decode(uint32_t code) {
    if (code >> kMantissaBits != 0) return bit_cast<float>((code << kDroppedBits) + kRebias);
    return bit_cast<float>(kSubnormalShifter + code) - bit_cast<float>(kSubnormalShifter);
  }

  /// Rounds to nearest even, and stops at the code `largest`.
  FOVEAL_HD static uint32_t encode(float value, uint32_t largest) {
    const uint32_t bits = bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
    if (bits < kRebias + (1U << 23)) {
      const float shifted = bit_cast<float>(bits) + bit_cast<float>(kSubnormalShifter);
      return bit_cast<uint32_t>(shifted) - kSubnormalShifter;
    }
    const uint32_t half = (1U << (kDroppedBits - 1)) - 1 + ((bits >> kDroppedBits) & 1);
    return lesser((bits - kRebias + half) >> kDroppedBits, largest);
  }
};

FOVEAL_HD bool is_nan(float value) { return (bit_cast<uint32_t>(value) & 0x7FFFFFFFU) > 0x7F800000U; }
FOVEAL_HD uint32_t sign_bit(float value) { return bit_cast<uint32_t>(value) >> 31; }
FOVEAL_HD float not_a_number() { return bit_cast<float>(0x7FC00000U); }

FOVEAL_HD float from_bf16(uint16_t code) { return bit_cast<float>(uint32_t{code} << 16); }

FOVEAL_HD uint16_t to_bf16(float value) {
  if (is_nan(value)) return 0x7FC0;
  const auto bits = bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

FOVEAL_HD float from_fp16(uint16_t code) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
#else
  const uint32_t magnitude = code & 0x7FFFU;
  if (magnitude > 0x7C00) return not_a_number();
  const float value = magnitude == 0x7C00 ? kInfinity : NarrowFloat<5, 10>::decode(magnitude);
  return code >> 15 != 0 ? -value : value;
#endif
}

FOVEAL_HD uint16_t to_fp16(float value) {
  if (is_nan(value)) return 0x7E00;
  return static_cast<uint16_t>(sign_bit(value) << 15 | NarrowFloat<5, 10>::encode(value, 0x7C00));
}

FOVEAL_HD constexpr float largest_of(DType type) {
  return type == DType::kFloat16 ? 65504 : type == DType::kBFloat16 ? 0x1.FEp127F : 0x1.FFFFFEp127F;
}

/// For results and dequantised elements on their way to `type`, which rounding may have taken past its end:
/// fp16's 65,504 is stored as 65,536. Infinities and NaN stay as they are.
FOVEAL_HD float saturated(float value, DType type) {
  return fabsf(value) < kInfinity ? copysignf(fminf(fabsf(value), largest_of(type)), value) : value;
}

FOVEAL_HD float from_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  if (magnitude == 0x7F) return not_a_number();
  const float value = NarrowFloat<4, 3>::decode(magnitude);
  return code >> 7 != 0 ? -value : value;
}

/// Saturates at 448.
FOVEAL_HD uint8_t to_e4m3(float value) {
  if (is_nan(value)) return 0x7F;
  return static_cast<uint8_t>(sign_bit(value) << 7 | NarrowFloat<4, 3>::encode(value, 0x7E));
}

FOVEAL_HD float from_e2m1(uint8_t code) {
  const float value = NarrowFloat<2, 1>::decode(code & 7U);
  return (code & 8U) != 0 ? -value : value;
}

/// Saturates at 6. The type has no NaN.
FOVEAL_HD uint8_t to_e2m1(float value) {
  return static_cast<uint8_t>(sign_bit(value) << 3 | NarrowFloat<2, 1>::encode(value, 7));
}

/// 2 ** (code - 127); 255 is NaN.
FOVEAL_HD float from_e8m0(uint8_t code) {
  return bit_cast<float>(uint32_t{code} << 23 | (code == 0 || code == 255 ? 0x00400000U : 0));
}

/// Element `index` of an array of a floating-point `type`, at any alignment.
FOVEAL_HD float load_element(const uint8_t* array, int64_t index, DType type) {
  switch (type) {
    case DType::kBFloat16:
      return from_bf16(load_unaligned<uint16_t>(array + 2 * index));
    case DType::kFloat16:
      return from_fp16(load_unaligned<uint16_t>(array + 2 * index));
    case DType::kFloat8E4m3:
      return from_e4m3(array[index]);
    default:
      return load_unaligned<float>(array + 4 * index);
  }
}

FOVEAL_HD void store_element(uint8_t* array, int64_t index, DType type, float value) {
  if (type == DType::kFloat32) {
    memcpy(array + 4 * index, &value, 4);
  } else if (type == DType::kFloat8E4m3) {
    array[index] = to_e4m3(value);
  } else {
    const uint16_t code = type == DType::kBFloat16 ? to_bf16(value) : to_fp16(value);
    memcpy(array + 2 * index, &code, 2);
  }
}

}  // namespace foveal::core
