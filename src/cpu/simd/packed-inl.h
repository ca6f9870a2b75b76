// Reads the rows of packed caches. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

constexpr int kMaxCodes = 512;
constexpr int kMaxGroups = 32;

static_assert(std::all_of(core::kFormats.begin() + 1, core::kFormats.end(),
                          [](const core::FormatRow& format) {
                            const core::PackedLayout layout = format.layout;
                            return layout.codes <= kMaxCodes && layout.codes <= kMaxGroups * layout.group &&
                                   layout.codes % kVectorBytes == 0 && layout.group % kLanes == 0 &&
                                   std::has_single_bit<unsigned>(layout.group) &&
                                   layout.width % kMatrixDepth == 0;
                          }));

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

HWY_INLINE bool has_e4m3_nan(const uint8_t* codes, int count) {
  const hn::Repartition<uint8_t, Floats> bytes;
  auto highest = hn::Zero(bytes);
  for (int i = 0; i < count; i += kVectorBytes) {
    highest = hn::Max(highest, hn::Or(hn::LoadU(bytes, codes + i), hn::Set(bytes, 0x80)));
  }
  return !hn::AllFalse(bytes, hn::Eq(highest, hn::Set(bytes, 0xFF)));
}

HWY_INLINE int groups_of(const core::PackedLayout& layout) {
  return layout.codes >> std::countr_zero<unsigned>(layout.group);
}

/// Returns whether every code times its scale is sure to lie within `largest`.
HWY_INLINE bool load_scales(const core::PackedLayout& layout, const uint8_t* bytes, float largest,
                            float* scales) {
  const int groups = groups_of(layout);
  if (layout.scale_type == core::ScaleType::kE4m3) {
    load_e4m3_row(bytes, groups, Fp32Sink{scales});
  } else {
    for (int group = 0; group < groups; ++group)
      scales[group] = core::load_scale(bytes, group, layout.scale_type);
  }
  const float limit = largest * (layout.code_bits == 4 ? 1.0F / 8 : 1.0F / 512);
  int outliers = 0;
  for (int group = 0; group < groups; ++group) outliers += !(std::abs(scales[group]) <= limit);
  return outliers == 0;
}

/// For rows with NaN, or near the end of a type.
template <DType kRounding, class Sink>
HWY_NOINLINE void load_by_elements(const core::KvCache& cache, core::Place place, int head, Sink sink) {
  for (int i = 0; i < cache.width; ++i) {
    uint8_t rounded[sizeof(float)];
    core::store_element(rounded, 0, kRounding, core::saturated(cache.element(place, head, i), kRounding));
    sink.put(i, core::load_element(rounded, 0, kRounding));
  }
}

template <DType kRounding, class Sink>
HWY_INLINE void scale_codes(const core::PackedLayout& layout, const uint8_t* codes, const float* scales,
                            Sink sink) {
  const int shift = std::countr_zero<unsigned>(layout.group);
  const int count = layout.codes;
#pragma GCC unroll 2
  for (int i = 0; i < count; i += 2 * kLanes) {
    const auto fields = e4m3_fields(codes + i);
    const Vector first = hn::Mul(from_fp16(hn::LowerHalf(Halves(), fields)), splat(scales[i >> shift]));
    const Vector second =
        hn::Mul(from_fp16(hn::UpperHalf(Halves(), fields)), splat(scales[(i + kLanes) >> shift]));
    sink.put(i, round_number_to<kRounding>(first), round_number_to<kRounding>(second));
  }
}

template <DType kRounding, class Sink>
void load_packed_row_as(const core::KvCache& cache, core::Place place, int head, Sink sink) {
  const core::PackedLayout layout = core::packed_layout(cache.format);
  const uint8_t* const row = cache.row(place, head);
  float scales[kMaxGroups];
  if (!load_scales(layout, cache.scales(place, head), core::largest_of(kRounding), scales) ||
      (layout.code_bits == 8 && has_e4m3_nan(row, layout.codes))) {
    return load_by_elements<kRounding>(cache, place, head, sink);
  }
  // A code times a narrow scale has at most six significant bits, which bf16 holds unless they are subnormal.
  int inexact = layout.scale_type == core::ScaleType::kFloat32;
  for (int group = 0; group < groups_of(layout); ++group) {
    inexact += std::abs(scales[group]) < 0x1p-124F;
    scales[group] *= kE4m3OverFp16;
  }
  alignas(kCacheLine) uint8_t widened[kMaxCodes];
  if (layout.code_bits == 4) widen_e2m1(row, layout.codes, widened);
  const uint8_t* const codes = layout.code_bits == 4 ? widened : row;
  if (kRounding == DType::kBFloat16 && inexact == 0) {
    scale_codes<DType::kFloat32>(layout, codes, scales, sink);
  } else {
    scale_codes<kRounding>(layout, codes, scales, sink);
  }

  for (int i = 0; i < layout.width - layout.codes; i += 2 * kLanes) {
    Vector tail[2];
    for (int half = 0; half < 2; ++half) {
      tail[half] = load_as<DType::kBFloat16>(row + layout.tail_offset(), i + half * kLanes);
      if constexpr (kRounding == DType::kFloat16) {
        tail[half] = round_to<kRounding>(saturated_product<kRounding>(tail[half], 1, kHalfOfAllFinite));
      }
    }
    sink.put(layout.codes + i, tail[0], tail[1]);
  }
}

inline void load_packed_row(const core::KvCache& cache, core::Place place, int head, DType rounding,
                            float* values) {
  switch (rounding) {
    case DType::kBFloat16:
      return load_packed_row_as<DType::kBFloat16>(cache, place, head, Fp32Sink{values});
    case DType::kFloat16:
      return load_packed_row_as<DType::kFloat16>(cache, place, head, Fp32Sink{values});
    default:
      return load_packed_row_as<DType::kFloat32>(cache, place, head, Fp32Sink{values});
  }
}

inline void load_packed_as_bf16(const core::KvCache& cache, core::Place place, int head, uint8_t* row) {
  load_packed_row_as<DType::kBFloat16>(cache, place, head, Bf16Sink{row});
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
