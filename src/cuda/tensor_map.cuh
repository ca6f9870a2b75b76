// Describing a tensor to the copy engine, on the host.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <optional>

#include "core/kv_cache.h"
#include "cuda/launch.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda {

struct TensorAxis {
  int64_t size;
  int64_t stride;  ///< In bytes.
  int box = 1;     ///< How many entries one copy takes; at most 256.
};

/// Empty if the copy engine cannot address the tensor. `strides` are those of all axes but the first.
inline std::optional<CUtensorMap> encode_map(const void* data, int element_bytes, cuuint32_t axes,
                                             const cuuint64_t* sizes, const cuuint64_t* strides,
                                             const cuuint32_t* box, CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();

  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const auto type = element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  if (encode == nullptr || encode(&map, type, axes, const_cast<void*>(data), sizes, strides, box, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return map;
}

/// A map of rows of `width` elements of one or two bytes, under three outer axes in any order of strides. A
/// box is one panel, or its first `box_bytes`, of a `tile::Swizzled` matrix. Empty if the copy engine cannot
/// address the tensor.
inline std::optional<CUtensorMap> map_rows(const void* data, int element_bytes, int width,
                                           const std::array<TensorAxis, 3>& axes,
                                           int box_bytes = tile::kLineBytes) {
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(width)};
  cuuint64_t strides[3];
  cuuint32_t box[4] = {static_cast<cuuint32_t>(box_bytes / element_bytes)};
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t stride = axes[i].size == 1 ? tile::kChunkBytes : axes[i].stride;
    if (axes[i].size <= 0 || stride <= 0) return std::nullopt;
    sizes[i + 1] = static_cast<cuuint64_t>(axes[i].size);
    strides[i] = static_cast<cuuint64_t>(stride);
    box[i + 1] = static_cast<cuuint32_t>(axes[i].box);
  }
  return encode_map(data, element_bytes, 4, sizes, strides, box, CU_TENSOR_MAP_SWIZZLE_128B);
}

/// A cache's elements or one-byte codes, at the coordinates (column, row of the page, head, page).
inline std::optional<CUtensorMap> map_cache(const core::KvCache& cache, int heads, int box_rows,
                                            int box_bytes = tile::kLineBytes) {
  return map_rows(cache.data, cache.is_packed() ? 1 : core::element_bytes(cache.type), cache.width,
                  {{{cache.page_size.value(), cache.row_stride, box_rows},
                    {heads, cache.head_stride},
                    {cache.pages, cache.page_stride}}},
                  box_bytes);
}

}  // namespace foveal::cuda
