// The number formats against their definitions, over every code and every rounding boundary.
#include "core/numbers.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>

namespace foveal::core {
namespace {

struct Format {
  std::string name;
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest_finite;
  uint32_t overflow;  ///< The code of a magnitude beyond the largest: infinity, or the largest itself.
  std::function<float(uint32_t)> decode;
  std::function<uint32_t(float)> encode;

  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }

  double magnitude(uint32_t code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }
};

class NumberFormat : public testing::TestWithParam<Format> {};

TEST_P(NumberFormat, EveryFiniteCodeHasItsValueAndComesBack) {
  const Format& format = GetParam();
  for (uint32_t code = 0; code <= format.largest_finite; ++code) {
    ASSERT_EQ(format.decode(code), format.magnitude(code)) << code;
    ASSERT_EQ(format.decode(code | format.sign()), -format.magnitude(code)) << code;
    ASSERT_EQ(format.encode(format.decode(code)), code);
    ASSERT_EQ(format.encode(-format.decode(code)), code | format.sign());
  }
}

TEST_P(NumberFormat, RoundsToNearestAndTiesToEven) {
  const Format& format = GetParam();
  for (uint32_t code = 0; code <= format.largest_finite; ++code) {
    const auto middle = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
    const uint32_t above = code < format.largest_finite ? code + 1 : format.overflow;
    ASSERT_EQ(format.encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(format.encode(middle), code % 2 == 0 ? code : above);
    ASSERT_EQ(format.encode(std::nextafter(middle, kInfinity)), above);
  }
  EXPECT_EQ(format.encode(kInfinity), format.overflow);
  EXPECT_EQ(format.encode(-kInfinity), format.overflow | format.sign());
}

INSTANTIATE_TEST_SUITE_P(All, NumberFormat,
                         testing::Values(Format{"bf16", 8, 7, 0x7F7F, 0x7F80, from_bf16, to_bf16},
                                         Format{"fp16", 5, 10, 0x7BFF, 0x7C00, from_fp16, to_fp16},
                                         Format{"e4m3", 4, 3, 0x7E, 0x7E, from_e4m3, to_e4m3},
                                         Format{"e2m1", 2, 1, 7, 7, from_e2m1, to_e2m1}),
                         [](const auto& test) { return test.param.name; });

TEST(Numbers, NanStaysNan) {
  // The second would round to infinity if only its high bits were kept.
  for (const float nan : {not_a_number(), bit_cast<float>(0x7F800001U), bit_cast<float>(0xFFFFFFFFU)}) {
    EXPECT_TRUE(std::isnan(from_bf16(to_bf16(nan))));
    EXPECT_TRUE(std::isnan(from_fp16(to_fp16(nan))));
    EXPECT_TRUE(std::isnan(from_e4m3(to_e4m3(nan))));
  }
  EXPECT_TRUE(std::isnan(from_e4m3(0xFF)));
  EXPECT_EQ(from_fp16(0xFC00), -kInfinity);
}

TEST(Numbers, E8m0IsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) {
    ASSERT_EQ(from_e8m0(static_cast<uint8_t>(code)), std::ldexp(1.0F, code - 127));
  }
}

}  // namespace
}  // namespace foveal::core
