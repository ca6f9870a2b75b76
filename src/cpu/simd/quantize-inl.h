// Rows to quantised bytes: core/quantize.h, a vector at a time. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

using Ints = hn::Rebind<int32_t, Floats>;

/// `core::NarrowFloat::encode` of the magnitudes, with the sign above it. NaN gives `nan_code`.
template <int kExponentBits, int kMantissaBits>
HWY_INLINE void store_codes(Vector values, int largest_code, int nan_code, uint8_t* codes) {
  using Narrow = core::NarrowFloat<kExponentBits, kMantissaBits>;
  const auto all = [](auto number) HWY_ATTR { return hn::Set(Ints(), static_cast<int32_t>(number)); };
  const auto bits = hn::BitCast(Ints(), hn::Abs(values));
  const auto shifter = all(Narrow::kSubnormalShifter);
  const auto subnormal =
      hn::Sub(hn::BitCast(Ints(), hn::Add(hn::Abs(values), hn::BitCast(Floats(), shifter))), shifter);
  const auto odd = hn::And(hn::ShiftRight<Narrow::kDroppedBits>(bits), all(1));
  const auto raised =
      hn::Add(hn::Add(bits, odd), all((1U << (Narrow::kDroppedBits - 1)) - 1 - Narrow::kRebias));
  const auto normal = hn::Min(hn::ShiftRight<Narrow::kDroppedBits>(raised), all(largest_code));
  const auto magnitude = hn::IfThenElse(hn::Lt(bits, all(Narrow::kRebias + (1U << 23))), subnormal, normal);
  const auto sign =
      hn::And(hn::ShiftRight<31>(hn::BitCast(Ints(), values)), all(1 << (kExponentBits + kMantissaBits)));
  const auto code = hn::IfThenElse(hn::Gt(bits, all(0x7F800000)), all(nan_code), hn::Or(magnitude, sign));
  const hn::Rebind<uint8_t, Floats> bytes;
  hn::StoreU(hn::DemoteTo(bytes, code), bytes, codes);
}

inline void store_e4m3_row(const float* values, float scale, int count, uint8_t* row) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store_codes<4, 3>(hn::Div(load(values + i), splat(scale)), 0x7E, 0x7F, row + i);
  for (; i < count; ++i) row[i] = core::to_e4m3(values[i] / scale);
}

/// Every layout's groups are whole vectors.
inline void store_packed_row(const float* values, const core::KvCache& cache, core::Place place, int head) {
  const core::PackedLayout layout = core::packed_layout(cache.format);
  uint8_t* const row = cache.row(place, head);
  uint8_t nibbles[core::packed_layout(KvFormat::kV41Fp4).codes];
  for (int group = 0, begin = 0; begin < layout.codes; ++group, begin += layout.group) {
    Vector largest = splat(0);
    for (int i = begin; i < begin + layout.group; i += kLanes) {
      const Vector magnitudes = hn::Abs(load(values + i));
      largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(magnitudes, splat(core::kInfinity)), magnitudes));
    }
    const core::GroupScale scale =
        core::choose_scale(layout.scale_type, hn::GetLane(hn::MaxOfLanes(Floats(), largest)));
    core::store_scale(layout, cache.scales(place, head), group, scale);
    if (layout.code_bits == 8) {
      store_e4m3_row(values + begin, scale.value, layout.group, row + begin);
      continue;
    }
    for (int i = begin; i < begin + layout.group; i += kLanes) {
      store_codes<2, 1>(hn::Div(load(values + i), splat(scale.value)), 7, 0, nibbles + i);
    }
  }
  if (layout.code_bits == 4) {
    for (size_t i = 0; i < sizeof(nibbles); i += 2)
      row[i / 2] = static_cast<uint8_t>(nibbles[i] | nibbles[i + 1] << 4);
  }
  store_row_as<DType::kBFloat16>(values + layout.codes, 1, layout.width - layout.codes, 0,
                                 row + layout.tail_offset());
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
