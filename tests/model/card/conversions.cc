#include "card/conversions.h"

#include "core/numbers.h"

namespace foveal::model {
namespace {

/// The only NaN that the card's conversions give.
constexpr uint32_t kNan = 0x7FFF;

template <uint16_t (*kConvert)(float)>
uint32_t pack(float first, float second) {
  const auto convert = [](float value) { return core::is_nan(value) ? kNan : kConvert(value); };
  return convert(first) | convert(second) << 16;
}

}  // namespace

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<uint8_t>(bytes >> 8 * (selector & 7));
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFFU : byte) << 8 * i;
  }
  return result;
}

uint32_t pack_bf16(float first, float second) { return pack<core::to_bf16>(first, second); }
uint32_t pack_fp16(float first, float second) { return pack<core::to_fp16>(first, second); }

float2 unpack_fp16(uint32_t pair) { return {core::from_fp16(pair), core::from_fp16(pair >> 16)}; }

uint32_t e4m3_to_fp16(uint16_t codes) {
  return pack_fp16(core::from_e4m3(codes), core::from_e4m3(codes >> 8));
}

}  // namespace foveal::model
