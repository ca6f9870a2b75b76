// The packed cache layouts. Users store these bytes, so a layout never changes.
#pragma once

#include <array>
#include <string_view>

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

  friend constexpr bool operator==(const PackedLayout&, const PackedLayout&) = default;
};

struct FormatRow {
  KvFormat format;
  std::string_view name;
  PackedLayout layout;
};

/// Every format, in the order of `KvFormat`. Names, sizes and the kernels' decoders all follow from it.
inline constexpr auto kFormats = std::to_array<FormatRow>({
    {KvFormat::kPlain, "plain", {}},
    {KvFormat::kV32Fp8, "v32_fp8", {576, 512, 8, 128, ScaleType::kFloat32, 16, false}},
    {KvFormat::kV4Fp8, "v4_fp8", {512, 448, 8, 64, ScaleType::kE8m0, 8, true}},
    {KvFormat::kV41Fp8, "v41_fp8", {512, 512, 8, 32, ScaleType::kE8m0, 16, false}},
    {KvFormat::kV41Fp4, "v41_fp4", {512, 512, 4, 16, ScaleType::kE4m3, 32, false}},
    {KvFormat::kIndexFp8, "index_fp8", {128, 128, 8, 128, ScaleType::kFloat32, 4, true}},
    {KvFormat::kV32Fp8Nope, "v32_fp8_nope", {512, 512, 8, 128, ScaleType::kFloat32, 16, false}},
    {KvFormat::kV41Fp8Split, "v41_fp8_split", {512, 512, 8, 32, ScaleType::kE8m0, 16, true}},
    {KvFormat::kV41Fp4Split, "v41_fp4_split", {512, 512, 4, 16, ScaleType::kE4m3, 32, true}},
});

static_assert([] {
  for (size_t index = 0; index < kFormats.size(); ++index) {
    if (kFormats[index].format != static_cast<KvFormat>(index)) return false;
  }
  return true;
}());

/// All zeros for `kPlain`. A GPU can use it only in constant expressions.
constexpr PackedLayout packed_layout(KvFormat format) { return kFormats[static_cast<size_t>(format)].layout; }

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
