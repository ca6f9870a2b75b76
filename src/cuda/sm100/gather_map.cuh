// Describing rows to gather4, on the host.
#pragma once

#include "cuda/tensor_map.cuh"

namespace foveal::cuda::sm100 {

/// Rows of `width` 16-bit elements, `stride` bytes apart. A box is one line of a `Panel<line_bytes>`.
inline std::optional<CUtensorMap> map_for_gathers(const void* data, int width, int64_t rows, int64_t stride,
                                                  int line_bytes) {
  if (rows <= 0 || rows > core::kMaxInt || stride < 2 * width) return std::nullopt;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(width), static_cast<cuuint64_t>(rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(stride)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(line_bytes / 2), 1};
  return encode_map(data, 2, 2, sizes, strides, box,
                    line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

}  // namespace foveal::cuda::sm100
