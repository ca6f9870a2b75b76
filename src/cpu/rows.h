// Rows of any type, format and alignment, to and from fp32, with the values of core/numbers.h.
#pragma once

#include "core/kv_cache.h"
#include "cpu/routines.h"

namespace foveal::cpu {

/// The longest row.
inline constexpr int kMaxRowWidth = 1024;

/// From fp32, bf16, fp16 or e4m3.
inline void load_row(const uint8_t* row, DType type, int count, float* values) {
  routines().load_row(row, type, count, values);
}

/// `cache.width` elements. Those of a packed row are saturated and rounded to `rounding`; a plain e4m3 row
/// gives its codes.
inline void load_cache_row(const core::KvCache& cache, core::Place place, int head, DType rounding,
                           float* values) {
  if (cache.is_packed()) {
    routines().load_packed_row(cache, place, head, rounding, values);
  } else {
    load_row(cache.row(place, head), cache.type, cache.width, values);
  }
}

/// Stores a result, `values * factor`, as fp32, bf16 or fp16, `core::saturated`.
inline void store_row(const float* values, float factor, int count, DType type, uint8_t* row) {
  routines().store_row(values, factor, count, type, core::largest_of(type) * (8.0F / 15), row);
}

/// The same for a cache's row. Those of a quantised cache are `core::saturated`, and others overflow.
inline void store_cache_row(const float* values, float factor, int count, DType type, bool saturates,
                            uint8_t* row) {
  routines().store_row(values, factor, count, type, saturates ? kHalfOfAllFinite : 0, row);
}

/// Quantises `cache.width` values into a packed or e4m3 cache. `scale` is that of the latter.
inline void store_quantised_row(const float* values, const core::KvCache& cache, core::Place place, int head,
                                float scale) {
  if (cache.is_packed()) {
    routines().store_packed_row(values, cache, place, head);
  } else {
    routines().store_e4m3_row(values, scale, cache.width, cache.row(place, head));
  }
}

inline bool is_finite(const float* values, int count) { return routines().is_finite(values, count); }

/// sums += values * factor
inline void add_scaled_row(const float* values, float factor, int count, float* sums) {
  routines().add_scaled_row(values, factor, count, sums);
}

}  // namespace foveal::cpu
