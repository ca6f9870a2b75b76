// Where a key or value row lies. Every cache is `[pages, page, heads, row]`:
// a padded batch has one page a request, and a flat or ragged cache is a single page.
#pragma once

#include "core/kv_format.h"
#include "core/portable.h"

namespace foveal::core {

/// A token's place in a cache. Loaders give zeros for a token that isn't there.
struct Place {
  int page = -1;
  int row = 0;

  FOVEAL_HD bool exists() const { return page >= 0; }
};

struct KvCache {
  uint8_t* data = nullptr;
  int64_t page_stride = 0;  ///< In bytes, like the other strides.
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t scales_offset = 0;  ///< From a page to its first row's scales.
  int64_t scales_stride = 0;
  Divisor page_size;
  int pages = 0;
  int slots = 0;           ///< Pages times their size.
  int width = 0;           ///< Elements in a row.
  PackedLayout packing{};  ///< Of `format`.
  KvFormat format = KvFormat::kPlain;
  DType type = DType::kBFloat16;  ///< Of a plain cache.

  /// Reads a cache of bytes, whose strides and page size are set, as `packed`.
  void set_packed_format(KvFormat packed) {
    const PackedLayout layout = packed_layout(packed);
    format = packed;
    packing = layout;
    width = layout.width;
    if (layout.scales_follow_page) row_stride = layout.token_bytes() - layout.scale_bytes;
    scales_offset = layout.scales_follow_page ? page_size.value() * row_stride : layout.code_bytes();
    scales_stride = layout.scales_follow_page ? layout.scale_bytes : row_stride;
  }

  FOVEAL_HD bool is_packed() const { return format != KvFormat::kPlain; }
  FOVEAL_HD bool is_e4m3() const { return !is_packed() && type == DType::kFloat8E4m3; }
  FOVEAL_HD bool is_wide() const { return !is_packed() && !is_e4m3(); }

  FOVEAL_HD Place place_of_slot(int64_t slot) const {
    if (static_cast<uint64_t>(slot) >= static_cast<uint64_t>(slots)) return {};
    return {page_size.quotient(static_cast<int>(slot)), page_size.remainder(static_cast<int>(slot))};
  }
  FOVEAL_HD int slot(Place place) const {
    return place.exists() ? place.page * page_size.value() + place.row : -1;
  }

  FOVEAL_HD uint8_t* row(Place place, int head = 0) const {
    return data + place.page * page_stride + place.row * row_stride + head * head_stride;
  }
  FOVEAL_HD uint8_t* scales(Place place, int head = 0) const {
    return data + place.page * page_stride + scales_offset + place.row * scales_stride + head * head_stride;
  }

  /// One element in any format and at any alignment: the definition, and the slow path.
  FOVEAL_HD float element(Place place, int head, int column) const {
    if (!is_packed()) return load_element(row(place, head), column, type);
    return packed_element(packing, row(place, head), scales(place, head), column);
  }

  /// As attention sees it with 16-bit queries of `query_type`.
  FOVEAL_HD float element_as(DType query_type, Place place, int head, int column) const {
    const float value = element(place, head, column);
    if (!is_packed()) return value;
    const float finite = saturated(value, query_type);
    return query_type == DType::kBFloat16 ? from_bf16(to_bf16(finite)) : from_fp16(to_fp16(finite));
  }

  /// Whether every row starts at a multiple of `bytes`.
  bool is_aligned(int bytes) const {
    return (reinterpret_cast<int64_t>(data) | page_stride | row_stride | head_stride) % bytes == 0;
  }
};

}  // namespace foveal::core
