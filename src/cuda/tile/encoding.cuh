// What a cache row's bytes are, and how its codes become 16-bit elements.
#pragma once

#include "core/kv_cache.h"
#include "cuda/tile/dequantize.cuh"

namespace foveal::cuda::tile {

/// A packed row's encoding is the number of a format.
enum class Encoding : uint8_t { k16Bit = 0, kE4m3 = 15 };
static_assert(core::kFormats.size() <= static_cast<size_t>(Encoding::kE4m3), "kernels keep it in four bits");

/// Formats that differ only in where the scales lie share the decoder that is told their address.
constexpr Encoding encoding_of(KvFormat format) {
  core::PackedLayout apart = core::packed_layout(format);
  const bool has_tail = apart.codes < apart.width;
  apart.scales_follow_page = true;
  for (const core::FormatRow& row : core::kFormats) {
    if (row.layout == apart && !has_tail) return static_cast<Encoding>(row.format);
  }
  return static_cast<Encoding>(format);
}

inline Encoding encoding_of(const core::KvCache& cache) {
  return cache.is_e4m3() ? Encoding::kE4m3 : encoding_of(cache.format);
}

template <KvFormat kFormat>
inline constexpr Encoding kEncodingOf = encoding_of(kFormat);

/// Of a quantised row of `kWidth` elements.
template <Encoding kEncoding, int kWidth>
inline constexpr core::PackedLayout kLayoutOf =
    kEncoding == Encoding::kE4m3
        ? core::PackedLayout{kWidth, kWidth, 8, kWidth, core::ScaleType::kFloat32, 0, false}
        : core::packed_layout(static_cast<KvFormat>(kEncoding));

/// The encodings that a kernel reads. Fewer make it shorter, and code past a kernel's first 64 KB starts
/// cold.
enum class Repertoire : uint8_t { k16Bit, kUsualFormat, kAll };

/// What `Repertoire::kUsualFormat` adds to 16-bit rows.
FOVEAL_HD constexpr Encoding usual_encoding(int width) {
  return width == 576 ? kEncodingOf<KvFormat::kV32Fp8> : kEncodingOf<KvFormat::kV4Fp8>;
}

/// Calls `visit.template operator()<encoding>()` and returns true, if that is a packed encoding of rows of
/// `kWidth`.
template <int kWidth, size_t kRow = 1, class Visitor>
FOVEAL_DEVICE bool visit_packed(Encoding encoding, const Visitor& visit) {
  if constexpr (kRow < core::kFormats.size()) {
    constexpr auto kOwn = static_cast<Encoding>(kRow);
    if constexpr (kEncodingOf<static_cast<KvFormat>(kRow)> == kOwn &&
                  kLayoutOf<kOwn, kWidth>.width == kWidth) {
      if (encoding == kOwn) {
        visit.template operator()<kOwn>();
        return true;
      }
    }
    return visit_packed<kWidth, kRow + 1>(encoding, visit);
  } else {
    return false;
  }
}

/// The same for every quantised encoding of a repertoire.
template <int kWidth, Repertoire kRepertoire, class Visitor>
FOVEAL_DEVICE void visit_quantised(Encoding encoding, const Visitor& visit) {
  if constexpr (kRepertoire == Repertoire::kUsualFormat) {
    visit.template operator()<usual_encoding(kWidth)>();
  } else if (!visit_packed<kWidth>(encoding, visit)) {
    visit.template operator()<Encoding::kE4m3>();
  }
}

/// The scale of one chunk's codes.
template <DType kType, Encoding kEncoding>
class ChunkScale {
 public:
  ChunkScale() = default;

  /// The scale is byte `byte` of `word`, or all of it.
  FOVEAL_DEVICE ChunkScale(uint32_t word, int byte) {
    const uint32_t code = ptx::permute_bytes(word, 0, 0x4440 + byte);
    if constexpr (kStored == core::ScaleType::kFloat32) {
      bits_ = word;
    } else if constexpr (kStored == core::ScaleType::kE8m0) {
      bits_ = kIsPair ? max(code * 0x00800080U, 0x00400040U) : __float_as_uint(core::from_e8m0(code));
    } else {
      bits_ = __float_as_uint(ptx::unpack<DType::kFloat16>(ptx::e4m3_to_fp16<0>(code)).x);
    }
  }

  /// Eight e4m3 codes as elements.
  FOVEAL_DEVICE uint4 times(uint2 codes) const {
    if constexpr (kEncoding == Encoding::kE4m3) {
      return widen_e4m3<kType>(codes);
    } else if constexpr (kIsPair) {
      const uint4 exact = widen_e4m3<kType>(codes);
      // Ampere has no plain product, and adding -0 changes none.
      const auto scaled = [&](uint32_t pair) { return ptx::multiply_add<kType>(pair, bits_, 0x80008000U); };
      return {scaled(exact.x), scaled(exact.y), scaled(exact.z), scaled(exact.w)};
    } else {
      return dequantize<kType>(codes, __uint_as_float(bits_));
    }
  }

 private:
  static constexpr core::ScaleType kStored = kLayoutOf<kEncoding, 512>.scale_type;
  /// bf16 holds a one-byte scale exactly, and multiplies two elements at once. With V4.1's formats ptxas
  /// then spills.
  static constexpr bool kIsPair = kType == DType::kBFloat16 && kEncoding == kEncodingOf<KvFormat::kV4Fp8>;

  uint32_t bits_;
};

}  // namespace foveal::cuda::tile
