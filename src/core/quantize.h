// From fp32 to the bytes of a quantised cache, the same on every back end. docs/cache-formats.md says why
// the scales are these.
#pragma once

#include <cmath>

#include "core/kv_format.h"
#include "core/numbers.h"

namespace foveal::core {

/// Elements are quantised so many at a time; every format's group is a multiple.
inline constexpr int kOctet = 8;

/// Infinities and NaN don't count, so they spoil no neighbour.
FOVEAL_HD float largest_magnitude(const float* octet) {
  float largest = 0;
  for (int i = 0; i < kOctet; ++i) {
    const float magnitude = fabsf(octet[i]);
    largest = greater(largest, magnitude < kInfinity ? magnitude : 0.0F);
  }
  return largest;
}

struct GroupScale {
  float value;
  uint32_t code;  ///< As it is stored.
};

FOVEAL_HD GroupScale choose_scale(ScaleType type, float largest) {
  if (type == ScaleType::kE4m3) {
    constexpr float kLargestE2m1 = 6;
    constexpr float kLeastE4m3 = 0x1p-9F;
    const uint8_t code = to_e4m3(greater(largest / kLargestE2m1, kLeastE4m3));
    return {from_e4m3(code), code};
  }
  constexpr float kLargestE4m3 = 448;
  // The floor keeps a group of zeros from dividing by zero, and the ceiling keeps code times scale finite.
  const float scale = lesser(greater(largest, 1e-4F) / kLargestE4m3, 0x1p119F);
  if (type == ScaleType::kFloat32) return {scale, bit_cast<uint32_t>(scale)};
  const auto exponent = static_cast<uint8_t>((bit_cast<uint32_t>(scale) + 0x7FFFFF) >> 23);
  return {from_e8m0(exponent), exponent};
}

/// The last group also clears the padding after it.
FOVEAL_HD void store_scale(const PackedLayout& layout, uint8_t* scales, int group, GroupScale scale) {
  if (layout.scale_type == ScaleType::kFloat32) {
    memcpy(scales + sizeof(float) * static_cast<size_t>(group), &scale.code, sizeof(float));
    return;
  }
  scales[group] = static_cast<uint8_t>(scale.code);
  if ((group + 1) * layout.group != layout.codes) return;
  for (int pad = group + 1; pad < layout.scale_bytes; ++pad) scales[pad] = 0;
}

/// Two of `to_e4m3`; one instruction where the GPU has it.
FOVEAL_HD uint16_t to_e4m3_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return static_cast<uint16_t>(to_e4m3(first) | to_e4m3(second) << 8);
#endif
}

/// Eight codes, the first in the low bits.
FOVEAL_HD uint64_t quantize_to_e4m3(const float* octet, float scale) {
  uint64_t codes = 0;
  for (int i = 0; i < kOctet; i += 2) {
    codes |= uint64_t{to_e4m3_pair(octet[i] / scale, octet[i + 1] / scale)} << 8 * i;
  }
  return codes;
}

/// The same in four bits each. NaN has no code, and becomes 0.
FOVEAL_HD uint32_t quantize_to_e2m1(const float* octet, float scale) {
  uint32_t codes = 0;
  for (int i = 0; i < kOctet; ++i) {
    if (!is_nan(octet[i])) codes |= uint32_t{to_e2m1(octet[i] / scale)} << 4 * i;
  }
  return codes;
}

}  // namespace foveal::core
