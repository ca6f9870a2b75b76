#include "api/views.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "api/checks.h"
#include "api/messages.h"

namespace foveal::api {
namespace {

/// Frameworks leave any stride on an axis of one entry. Here it gets an aligned one, past the inner axes.
Dims byte_strides(const Tensor& tensor) {
  const int bytes = core::element_bytes(tensor.dtype);
  const bool is_empty = tensor.empty();
  Dims strides = tensor.strides;
  int64_t span = bytes;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && !is_empty) {
      strides[axis] *= bytes;
      span = std::max(span, std::abs(strides[axis]) * tensor.shape[axis]);
    } else {
      strides[axis] = axis == tensor.rank() - 1 ? bytes : core::round_up<int64_t>(span, kVectorBytes);
    }
  }
  return strides;
}

void require_packed_shape(const char* name, const Tensor& tensor, CacheAxes axes, KvFormat format) {
  if (static_cast<size_t>(format) >= kFormatNames.size())
    fail("kv_format: got ", format, "; expected a format");
  const core::PackedLayout layout = core::packed_layout(format);
  if (tensor.dtype != DType::kUInt8 && tensor.dtype != DType::kFloat8E4m3) {
    fail<TypeError>(name, ": got ", tensor.dtype, "; expected uint8 or float8_e4m3fn for kv_format ", format);
  }
  if (tensor.shape[-1] != layout.token_bytes()) {
    fail(name, ": got rows of ", tensor.shape[-1], " bytes; expected ", layout.token_bytes(),
         " for kv_format ", format);
  }
  if (!layout.scales_follow_page) return;
  if (!axes.has_pages) {
    fail(name, ": got shape ", tensor.shape, "; expected [pages, page, bytes], since kv_format ", format,
         " is laid out by page");
  }
  if (axes.page_size(tensor) > 1 && !tensor.empty() && tensor.strides[1] != layout.token_bytes()) {
    fail(name, ": got strides ", tensor.strides, "; expected ", layout.token_bytes(),
         " between a page's tokens, since kv_format ", format, " is laid out by page");
  }
}

}  // namespace

uint8_t* address_of(const void* data) {
  alignas(256) static std::array<uint8_t, 256> unread;
  return data != nullptr ? static_cast<uint8_t*>(const_cast<void*>(data)) : unread.data();
}

int64_t joint_stride(const char* name, const Tensor& tensor, int axes) {
  int64_t stride = 0;
  int64_t count = 1;
  for (int axis = axes - 1; axis >= 0 && !tensor.empty(); --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (count == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * count) {
      fail(name, ": got strides ", tensor.strides, "; expected its first ", axes,
           " axes to be evenly spaced");
    }
    count *= tensor.shape[axis];
  }
  if (count > 1) return stride;
  const int64_t bytes = core::element_bytes(tensor.dtype);
  if (axes > 0) return byte_strides(tensor)[0] / bytes;
  if (tensor.rank() == 0) return kVectorBytes;
  return core::round_up<int64_t>(std::abs(byte_strides(tensor)[0]) * tensor.shape[0], kVectorBytes) / bytes;
}

core::TokenRows token_rows(const char* name, const Tensor& tensor, int token_axes, bool has_heads) {
  const Dims strides = byte_strides(tensor);
  core::TokenRows rows;
  rows.data = address_of(tensor.data);
  rows.type = tensor.dtype;
  rows.batch_stride = token_axes == 2 ? strides[0]
                                      : joint_stride(name, tensor, std::max(token_axes - 1, 0)) *
                                            core::element_bytes(tensor.dtype);
  rows.token_stride = token_axes > 0 ? strides[token_axes - 1] : rows.batch_stride;
  rows.head_stride = has_heads ? strides[token_axes] : 0;
  if (token_axes > 0) {
    rows.batch_tokens = core::Divisor(core::clamp_to_int(tensor.shape[token_axes - 1], 1, core::kMaxInt));
  }
  return rows;
}

core::IndexArray token_indices(const char* name, const Tensor& tensor, int token_axes) {
  require_index_type(name, tensor.dtype);
  const core::TokenRows rows = token_rows(name, tensor, token_axes, tensor.rank() > token_axes);
  return {rows.data, {rows.batch_stride, rows.token_stride, rows.head_stride}, tensor.dtype == DType::kInt64};
}

core::IndexArray request_indices(const char* name, const Tensor& tensor) {
  require_index_type(name, tensor.dtype);
  const Dims strides = byte_strides(tensor);
  return {address_of(tensor.data),
          {tensor.rank() > 0 ? strides[0] : 0, tensor.rank() > 1 ? strides[1] : 0, 0},
          tensor.dtype == DType::kInt64};
}

bool needs_copy(const Tensor& q) {
  if (!has_contiguous_rows(q)) return true;
  return q.device.kind != DeviceKind::kCpu && !q.empty() &&
         !token_rows("q", q, q.rank() - 2, true).is_aligned(kVectorBytes);
}

core::TokenRows query_layout(const Tensor& q, DType type, const QueryTail& tail) {
  if (tail.rows != nullptr) {
    const int64_t width = std::max(q.shape[-1], tail.start + tail.rows->shape[-1]);
    return scratch_rows(leading(q.shape, q.rank() - 1, {width}), type);
  }
  return type != q.dtype || needs_copy(q) ? scratch_rows(q.shape, type)
                                          : token_rows("q", q, q.rank() - 2, true);
}

core::TokenRows scratch_rows(const Dims& shape, DType type) {
  const auto width = core::round_up<int64_t>(shape[-1], kVectorBytes / core::element_bytes(type));
  return token_rows("q", Tensor(nullptr, type, leading(shape, shape.rank() - 1, {width})), shape.rank() - 2,
                    true);
}

CacheAxes slotted_axes(const char* name, const Tensor& cache) {
  require_rank(name, cache, 2, 4, "[N, D], [pages, page, D] or [pages, page, heads, D]");
  const CacheAxes axes{.has_pages = cache.rank() > 2, .has_heads = cache.rank() > 3};
  require_count(name, cache.shape, axes.token_axes(), "slots");
  return axes;
}

core::KvCache cache_view(const char* name, const Tensor& tensor, CacheAxes axes, KvFormat format) {
  if (format != KvFormat::kPlain) {
    require_packed_shape(name, tensor, axes, format);
  } else if (tensor.dtype == DType::kUInt8) {
    fail<TypeError>(name, ": got uint8; expected a floating-point type, or a kv_format for these bytes");
  } else {
    require_type(name, tensor.dtype,
                 {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4m3});
    require_between(name, tensor.shape[-1], 1, kMaxHeadSize, " elements a row (the head size)");
  }
  require_contiguous_rows(name, tensor);
  require_between(name, axes.heads(tensor), 1, kMaxHeads, " heads");

  const Dims strides = byte_strides(tensor);
  const int page_size = require_between(name, axes.page_size(tensor), 0, core::kMaxInt, " tokens");
  core::KvCache cache;
  cache.data = address_of(tensor.data);
  cache.pages = axes.has_pages ? require_count(name, tensor.shape, 1, "pages") : 1;
  cache.page_size = core::Divisor(page_size);
  // Calls that address slots have checked their count.
  cache.slots = core::clamp_to_int(int64_t{cache.pages} * page_size, 0, core::kMaxInt);
  cache.page_stride = axes.has_pages ? strides[0] : joint_stride(name, tensor, 0) * strides[-1];
  cache.row_stride = strides[axes.token_axes() - 1];
  cache.head_stride =
      axes.has_heads ? strides[-2] : core::round_up<int64_t>(tensor.shape[-1] * strides[-1], kVectorBytes);
  cache.width = static_cast<int>(tensor.shape[-1]);
  cache.type = tensor.dtype;
  if (format != KvFormat::kPlain) cache.set_packed_format(format);
  return cache;
}

}  // namespace foveal::api
