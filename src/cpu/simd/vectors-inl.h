// Vectors of floats, and their conversions from and to the small types. Part of routines.cc.

// Arrays of vectors stay in registers only if the loops over them are unrolled early.
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::Rebind<uint32_t, Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using Codes = hn::Repartition<uint16_t, Floats>;
using Vector = hn::Vec<Floats>;

constexpr int kLanes = static_cast<int>(hn::MaxLanes(Floats()));
constexpr int kVectorBytes = kLanes * sizeof(float);
static_assert(4 <= kLanes && kLanes <= kMaxLanes);

constexpr bool kHas32Registers = kLanes == 16 || HWY_ARCH_ARM_A64;
/// Highway's emulation of fp16 loses infinities and doesn't round to nearest.
constexpr bool kConvertsFp16 = kLanes > 4 || HWY_ARCH_ARM_A64;

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* address) { return hn::LoadU(Floats(), address); }
HWY_INLINE void store(Vector vector, float* address) { hn::StoreU(vector, Floats(), address); }

/// Through bytes, which may lie at any address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const uint8_t* address) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint8_t, Tag>(), address));
}

template <class Tag>
HWY_INLINE void store_bytes(hn::Vec<Tag> vector, Tag /*tag*/, uint8_t* address) {
  const hn::Repartition<uint8_t, Tag> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, address);
}

HWY_INLINE Vector from_fp16(hn::Vec<Halves> codes) {
  if constexpr (kConvertsFp16) {
    return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), codes));
  }
  uint16_t halves[kLanes];
  float values[kLanes];
  hn::StoreU(codes, Halves(), halves);
  for (int i = 0; i < kLanes; ++i) values[i] = core::from_fp16(halves[i]);
  return load(values);
}

HWY_INLINE hn::Vec<Halves> to_fp16(Vector vector) {
  if constexpr (kConvertsFp16) {
    return hn::BitCast(Halves(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), vector));
  }
  float values[kLanes];
  uint16_t halves[kLanes];
  store(vector, values);
  for (int i = 0; i < kLanes; ++i) halves[i] = core::to_fp16(values[i]);
  return hn::LoadU(Halves(), halves);
}

/// The vector that starts at element `index` of `row`.
template <DType kType>
HWY_INLINE Vector load_as(const uint8_t* row, int64_t index) {
  const uint8_t* const address = row + index * core::element_bytes(kType);
  if constexpr (kType == DType::kBFloat16) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), load_bytes(Halves(), address))));
  } else if constexpr (kType == DType::kFloat16) {
    return from_fp16(load_bytes(Halves(), address));
  } else {
    return load_bytes(Floats(), address);
  }
}

/// To nearest even, for all but NaN.
template <DType kType>
HWY_INLINE Vector round_number_to(Vector vector) {
  if constexpr (kType == DType::kBFloat16) {
    const auto bits = hn::BitCast(Words(), vector);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto raised = hn::Add(bits, hn::Add(odd, hn::Set(Words(), 0x7FFF)));
    return hn::BitCast(Floats(), hn::And(raised, hn::Set(Words(), 0xFFFF0000U)));
  } else if constexpr (kType == DType::kFloat16) {
    return from_fp16(to_fp16(vector));
  } else {
    return vector;
  }
}

template <DType kType>
HWY_INLINE Vector round_to(Vector vector) {
  const Vector rounded = round_number_to<kType>(vector);
  if constexpr (kType != DType::kBFloat16) return rounded;
  return hn::IfThenElse(hn::Eq(vector, vector), rounded, splat(core::not_a_number()));
}

/// `vector * factor`, which stops at the end of the type if half of it is within `half_reach`. The whole may
/// be beyond fp32.
template <DType kType>
HWY_INLINE Vector saturated_product(Vector vector, float factor, float half_reach) {
  const Vector largest = splat(core::largest_of(kType));
  const Vector product = hn::Mul(vector, splat(factor));
  const auto stops = hn::Le(hn::Abs(hn::Mul(vector, splat(factor / 2))), splat(half_reach));
  return hn::IfThenElse(stops, hn::Clamp(product, hn::Neg(largest), largest), product);
}

template <DType kType>
HWY_INLINE void store_as(Vector vector, uint8_t* row, int64_t index) {
  uint8_t* const address = row + index * core::element_bytes(kType);
  if constexpr (kType == DType::kBFloat16) {
    // Signed, so that the saturating demotion changes nothing.
    const hn::Rebind<int16_t, Floats> shorts;
    const auto bits = hn::BitCast(hn::Rebind<int32_t, Floats>(), round_to<kType>(vector));
    store_bytes(hn::DemoteTo(shorts, hn::ShiftRight<16>(bits)), shorts, address);
  } else if constexpr (kType == DType::kFloat16) {
    store_bytes(to_fp16(vector), Halves(), address);
  } else {
    store_bytes(vector, Floats(), address);
  }
}

using Quad = hn::FixedTag<float, 4>;

template <class Tag>
HWY_INLINE hn::Vec<Quad> sum_of_quads(Tag /*tag*/, hn::Vec<Tag> vector) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return vector;
  } else {
    const hn::Half<Tag> half;
    return sum_of_quads(half, hn::Add(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)));
  }
}

/// Lane i is the sum of the lanes of `four[i]`.
HWY_INLINE hn::Vec<Quad> sum_each(const Vector* four) {
  const Floats tag;
  const Vector even =
      hn::Add(hn::InterleaveLower(tag, four[0], four[2]), hn::InterleaveUpper(tag, four[0], four[2]));
  const Vector odd =
      hn::Add(hn::InterleaveLower(tag, four[1], four[3]), hn::InterleaveUpper(tag, four[1], four[3]));
  return sum_of_quads(tag, hn::Add(hn::InterleaveLower(tag, even, odd), hn::InterleaveUpper(tag, even, odd)));
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
