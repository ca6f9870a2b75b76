// The packed cache layouts. Users store these bytes, so a layout never changes.
#pragma once

#include "core/numbers.h"
#include "core/portable.h"
#include "foveal/types.h"

namespace foveal::core {

enum class ScaleType : uint8_t { kFloat32, kE8m0, kE4m3 };

/// A packed row is `codes` quantised elements, then a tail of bf16 elements.
struct PackedLayout {
  int width;      ///< Elements in a row.
  int codes;      ///< How many of them are quantised.
  int code_bits;  ///< 8 for e4m3, 4 for e2m1.
  int group;      ///< Codes that share a scale.
  ScaleType scale_type;
  int scale_bytes;          ///< Of one row, with padding.
  bool scales_follow_page;  ///< Else a row's scales stand between its codes and its tail.

  FOVEAL_HD constexpr int code_bytes() const { return codes * code_bits / 8; }
  FOVEAL_HD constexpr int tail_offset() const {
    return code_bytes() + (scales_follow_page ? 0 : scale_bytes);
  }
  FOVEAL_HD constexpr int token_bytes() const { return code_bytes() + scale_bytes + 2 * (width - codes); }
};

/// For every format but `kPlain`.
FOVEAL_HD constexpr PackedLayout packed_layout(KvFormat format) {
  switch (format) {
    case KvFormat::kV32Fp8:
      return {576, 512, 8, 128, ScaleType::kFloat32, 16, false};
    case KvFormat::kV4Fp8:
      return {512, 448, 8, 64, ScaleType::kE8m0, 8, true};
    case KvFormat::kV41Fp8:
      return {512, 512, 8, 32, ScaleType::kE8m0, 16, false};
    case KvFormat::kV41Fp4:
      return {512, 512, 4, 16, ScaleType::kE4m3, 32, false};
    default:
      return {128, 128, 8, 128, ScaleType::kFloat32, 4, true};
  }
}

FOVEAL_HD float load_scale(const uint8_t* scales, int group, ScaleType type) {
  if (type == ScaleType::kE8m0) return from_e8m0(scales[group]);
  return load_element(scales, group, type == ScaleType::kE4m3 ? DType::kFloat8E4m3 : DType::kFloat32);
}

/// Code times scale, in fp32. Attention rounds this once, to the queries' type, as `read_cache` does.
FOVEAL_HD float packed_element(const PackedLayout& layout, const uint8_t* row, const uint8_t* scales,
                               int column) {
  if (column >= layout.codes) {
    return load_element(row + layout.tail_offset(), column - layout.codes, DType::kBFloat16);
  }
  const float code = layout.code_bits == 8
                         ? from_e4m3(row[column])
                         : from_e2m1(static_cast<uint8_t>(row[column / 2] >> (column % 2 * 4)));
  return code * load_scale(scales, column / layout.group, layout.scale_type);
}

}  // namespace foveal::core
