// From the callers' tensors to the arrays that kernels read.
#pragma once

#include "core/arrays.h"
#include "core/kv_cache.h"
#include "foveal/tensor.h"

namespace foveal::api {

/// Kernels load so many bytes at once.
inline constexpr int kVectorBytes = 16;

/// Kernels take a null pointer for an absent array, so a tensor without memory gets an address that
/// nobody reads.
uint8_t* address_of(const void* data);

/// The first `token_axes` axes count tokens. A head axis may follow, and then a row.
core::TokenRows token_rows(const char* name, const Tensor& tensor, int token_axes, bool has_heads);
/// Indexed as (batch, token, entry).
core::IndexArray token_indices(const char* name, const Tensor& tensor, int token_axes);
/// Indexed by its own axes, of which it has one or two.
core::IndexArray request_indices(const char* name, const Tensor& tensor);

/// The queries' second part.
struct QueryTail {
  const Tensor* rows = nullptr;  ///< Null unless it has columns.
  int64_t start = 0;  ///< Its first column in a whole query. Where it overlaps the first part, they add.
};

/// Whether kernels cannot take the queries as they lie.
bool needs_copy(const Tensor& q);
/// The rows that kernels get, in `type`: those of `q`, or of a copy that has no memory yet. With a `tail`
/// they are always a copy.
core::TokenRows query_layout(const Tensor& q, DType type, const QueryTail& tail = {});
/// Aligned rows for the tokens and heads of `shape`, without memory.
core::TokenRows scratch_rows(const Dims& shape, DType type);

/// The stride, in elements, of the first `axes` axes taken as one.
int64_t joint_stride(const char* name, const Tensor& tensor, int axes);

/// Which axes of `[pages, page, heads, row]` a cache has.
struct CacheAxes {
  bool has_pages;
  bool has_heads;

  int rank() const { return 2 + (has_pages ? 1 : 0) + (has_heads ? 1 : 0); }
  int token_axes() const { return has_pages ? 2 : 1; }
  int64_t page_size(const Tensor& cache) const { return cache.shape[token_axes() - 1]; }
  int64_t heads(const Tensor& cache) const { return has_heads ? cache.shape[-2] : 1; }
};

/// The axes of a cache that slots address: `[N, D]`, `[pages, page, D]` or `[pages, page, heads, D]`.
CacheAxes slotted_axes(const char* name, const Tensor& cache);

/// For a tensor of `axes.rank()` axes.
core::KvCache cache_view(const char* name, const Tensor& tensor, CacheAxes axes, KvFormat format);

}  // namespace foveal::api
