// The routines behind rows.h. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

template <DType kType, DType kRounding = DType::kFloat32>
void load_row_of(const uint8_t* row, int count, float* values) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) store(round_to<kRounding>(load_as<kType>(row, i)), values + i);
  for (; i < count; ++i) values[i] = core::load_element(row, i, kType);
}

/// An e4m3 code, moved into the fields of fp16, is 256 times too small. Only NaN needs the exponent's top
/// bit.
inline void load_e4m3_row(const uint8_t* row, int count, float* values) {
  const hn::Repartition<int16_t, Floats> shorts;
  const hn::Repartition<uint16_t, Floats> halves;
  int i = 0;
#pragma GCC unroll 2
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const auto extended = hn::PromoteTo(shorts, load_bytes(hn::Rebind<int8_t, decltype(shorts)>(), row + i));
    const auto fields = hn::And(hn::ShiftLeft<7>(hn::BitCast(halves, extended)), hn::Set(halves, 0xBF80));
    const auto nan_bit = hn::And(hn::Add(fields, hn::Set(halves, 0x0080)), hn::Set(halves, 0x4000));
    const auto codes = hn::Or(fields, nan_bit);
    store(hn::Mul(from_fp16(hn::LowerHalf(Halves(), codes)), splat(256)), values + i);
    store(hn::Mul(from_fp16(hn::UpperHalf(Halves(), codes)), splat(256)), values + i + kLanes);
  }
  for (; i < count; ++i) values[i] = core::from_e4m3(row[i]);
}

inline void load_row(const uint8_t* row, DType type, int count, float* values) {
  switch (type) {
    case DType::kBFloat16:
      return load_row_of<DType::kBFloat16>(row, count, values);
    case DType::kFloat16:
      return load_row_of<DType::kFloat16>(row, count, values);
    case DType::kFloat8E4m3:
      return load_e4m3_row(row, count, values);
    default:
      return load_row_of<DType::kFloat32>(row, count, values);
  }
}

/// Rewrites e2m1 nibbles as the e4m3 codes of the same values.
HWY_INLINE void widen_e2m1(const uint8_t* nibbles, int count, uint8_t* codes) {
  static constexpr uint8_t kCodes[16] = {0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C,
                                         0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC};
  const hn::FixedTag<uint8_t, 16> bytes;
  const auto table = hn::LoadU(bytes, kCodes);
  for (int i = 0; i < count; i += 32) {
    const auto pairs = hn::LoadU(bytes, nibbles + i / 2);
    const auto even = hn::TableLookupBytes(table, hn::And(pairs, hn::Set(bytes, 15)));
    const auto odd = hn::TableLookupBytes(table, hn::ShiftRight<4>(pairs));
    hn::StoreU(hn::InterleaveLower(bytes, even, odd), bytes, codes + i);
    hn::StoreU(hn::InterleaveUpper(bytes, even, odd), bytes, codes + i + 16);
  }
}

/// Every layout's groups and tail are whole vectors.
template <DType kRounding>
void load_packed_row_as(const core::KvCache& cache, core::Place place, int head, float* values) {
  const core::PackedLayout layout = core::packed_layout(cache.format);
  const uint8_t* const row = cache.row(place, head);
  const uint8_t* const scales = cache.scales(place, head);
  uint8_t widened[core::packed_layout(KvFormat::kV41Fp4).codes];
  if (layout.code_bits == 4) widen_e2m1(row, layout.codes, widened);
  load_e4m3_row(layout.code_bits == 4 ? widened : row, layout.codes, values);

  for (int group = 0, begin = 0; begin < layout.codes; ++group, begin += layout.group) {
    const Vector scale = splat(core::load_scale(scales, group, layout.scale_type));
    for (int i = begin; i < begin + layout.group; i += kLanes) {
      store(round_to<kRounding>(hn::Mul(load(values + i), scale)), values + i);
    }
  }
  load_row_of<DType::kBFloat16, kRounding>(row + layout.tail_offset(), layout.width - layout.codes,
                                           values + layout.codes);
}

inline void load_packed_row(const core::KvCache& cache, core::Place place, int head, DType rounding,
                            float* values) {
  // A code times a narrow scale has at most six significant bits.
  const bool fits_bf16 = core::packed_layout(cache.format).scale_type != core::ScaleType::kFloat32;
  switch (rounding == DType::kBFloat16 && fits_bf16 ? DType::kFloat32 : rounding) {
    case DType::kBFloat16:
      return load_packed_row_as<DType::kBFloat16>(cache, place, head, values);
    case DType::kFloat16:
      return load_packed_row_as<DType::kFloat16>(cache, place, head, values);
    default:
      return load_packed_row_as<DType::kFloat32>(cache, place, head, values);
  }
}

template <DType kType>
void store_row_as(const float* values, float factor, int count, uint8_t* row) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store_as<kType>(hn::Mul(load(values + i), splat(factor)), row, i);
  for (; i < count; ++i) core::store_element(row, i, kType, values[i] * factor);
}

inline void store_row(const float* values, float factor, int count, DType type, uint8_t* row) {
  switch (type) {
    case DType::kBFloat16:
      return store_row_as<DType::kBFloat16>(values, factor, count, row);
    case DType::kFloat16:
      return store_row_as<DType::kFloat16>(values, factor, count, row);
    default:
      return store_row_as<DType::kFloat32>(values, factor, count, row);
  }
}

inline bool is_finite(const float* values, int count) {
  auto finite = hn::FirstN(Floats(), kLanes);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) finite = hn::And(finite, hn::IsFinite(load(values + i)));
  return hn::AllTrue(Floats(), finite) &&
         std::all_of(values + i, values + count, [](float value) { return std::isfinite(value); });
}

inline void add_scaled_row(const float* values, float factor, int count, float* sums) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(hn::MulAdd(load(values + i), splat(factor), load(sums + i)), sums + i);
  }
  for (; i < count; ++i) sums[i] += values[i] * factor;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
