// The 64 bits that tell wgmma where an operand lies.
#pragma once

#include "card/shared_memory.h"

namespace foveal::model {

class Descriptor {
 public:
  explicit Descriptor(uint64_t bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        span_(bits >> 62 == 0 ? kChunkBytes : 256 >> (bits >> 62)) {}

  /// The base offset, and the bits that mean nothing.
  static constexpr uint64_t kUnmodelledBits = 0x3FFF'C000'C000'C000;

  /// The address of one `half` of the 32 bytes along K, in a row of M or N.
  uint32_t k_major(uint32_t row, uint32_t half) const {
    return swizzle(
        start_ + row / 8 * stride_ + row % 8 * span_ + half * (is_swizzled() ? kChunkBytes : leading_),
        span_);
  }

  /// The address of elements 8 `chunk` to 8 `chunk` + 7 along M or N, at one `k`.
  uint32_t mn_major(uint32_t chunk, uint32_t k) const {
    if (!is_swizzled()) return start_ + chunk * stride_ + k / 8 * leading_ + k % 8 * kChunkBytes;
    const uint32_t byte = chunk * kChunkBytes;
    return swizzle(start_ + (byte >> __builtin_ctz(span_)) * leading_ + (byte & (span_ - 1)) +
                       k / 8 * stride_ + k % 8 * span_,
                   span_);
  }

 private:
  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3FFF) * kChunkBytes; }
  bool is_swizzled() const { return span_ > kChunkBytes; }

  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
  uint32_t span_;
};

}  // namespace foveal::model
