// The routines behind rows.h. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

template <DType kType>
void load_row_of(const uint8_t* row, int count, float* values) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) store(load_as<kType>(row, i), values + i);
  for (; i < count; ++i) values[i] = core::load_element(row, i, kType);
}

/// Decoders give two vectors at a time to one of these.
struct Fp32Sink {
  float* values;

  HWY_INLINE void put(int64_t index, Vector first, Vector second) const {
    store(first, values + index);
    store(second, values + index + kLanes);
  }
  void put(int64_t index, float value) const { values[index] = value; }
};

/// For numbers that bf16 holds.
struct Bf16Sink {
  uint8_t* row;

  HWY_INLINE void put(int64_t index, Vector first, Vector second) const {
    store_bytes(hn::ConcatOdd(Codes(), hn::BitCast(Codes(), second), hn::BitCast(Codes(), first)), Codes(),
                row + 2 * index);
  }
  void put(int64_t index, float value) const { core::store_element(row, index, DType::kBFloat16, value); }
};

/// An e4m3 code, moved into the fields of fp16, is so many times too small.
constexpr float kE4m3OverFp16 = 256;

/// Of all but NaN.
HWY_INLINE hn::Vec<Codes> e4m3_fields(const uint8_t* codes) {
  const hn::Repartition<int16_t, Floats> shorts;
  const auto extended = hn::PromoteTo(shorts, load_bytes(hn::Rebind<int8_t, decltype(shorts)>(), codes));
  return hn::And(hn::ShiftLeft<7>(hn::BitCast(Codes(), extended)), hn::Set(Codes(), 0xBF80));
}

template <class Sink>
void load_e4m3_row(const uint8_t* row, int count, Sink sink) {
  int i = 0;
#pragma GCC unroll 2
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const auto fields = e4m3_fields(row + i);
    const auto nan_bit = hn::And(hn::Add(fields, hn::Set(Codes(), 0x0080)), hn::Set(Codes(), 0x4000));
    const auto codes = hn::Or(fields, nan_bit);
    sink.put(i, hn::Mul(from_fp16(hn::LowerHalf(Halves(), codes)), splat(kE4m3OverFp16)),
             hn::Mul(from_fp16(hn::UpperHalf(Halves(), codes)), splat(kE4m3OverFp16)));
  }
  for (; i < count; ++i) sink.put(i, core::from_e4m3(row[i]));
}

inline void load_e4m3_as_bf16(const uint8_t* codes, int count, uint8_t* row) {
  load_e4m3_row(codes, count, Bf16Sink{row});
}

inline void load_row(const uint8_t* row, DType type, int count, float* values) {
  switch (type) {
    case DType::kBFloat16:
      return load_row_of<DType::kBFloat16>(row, count, values);
    case DType::kFloat16:
      return load_row_of<DType::kFloat16>(row, count, values);
    case DType::kFloat8E4m3:
      return load_e4m3_row(row, count, Fp32Sink{values});
    default:
      return load_row_of<DType::kFloat32>(row, count, values);
  }
}

template <DType kType>
void store_row_as(const float* values, float factor, int count, float half_reach, uint8_t* row) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_as<kType>(saturated_product<kType>(load(values + i), factor, half_reach), row, i);
  }
  if (i == count) return;
  float rest[kLanes] = {};
  std::copy(values + i, values + count, rest);
  store(saturated_product<kType>(load(rest), factor, half_reach), rest);
  for (const float* value = rest; i < count; ++i) core::store_element(row, i, kType, *value++);
}

inline void store_row(const float* values, float factor, int count, DType type, float half_reach,
                      uint8_t* row) {
  switch (type) {
    case DType::kBFloat16:
      return store_row_as<DType::kBFloat16>(values, factor, count, half_reach, row);
    case DType::kFloat16:
      return store_row_as<DType::kFloat16>(values, factor, count, half_reach, row);
    default:
      return store_row_as<DType::kFloat32>(values, factor, count, half_reach, row);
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
