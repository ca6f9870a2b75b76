#include "api/requests.h"

#include <algorithm>
#include <cmath>

#include "api/checks.h"
#include "api/messages.h"

namespace foveal::api {
namespace {

/// A batch has room for two more requests, which hold its ragged padding.
constexpr int kMaxRequests = core::kMaxInt - 3;

bool is_one_value(const Tensor& tensor) {
  return std::all_of(tensor.shape.begin(), tensor.shape.end(), [](int64_t size) { return size == 1; });
}

void read_queries(Call& call, const Tensor& q, const std::optional<Tensor>& offsets, core::Batch& batch) {
  batch.tokens = count_query_tokens(q);
  if (!offsets) {
    batch.requests = q.rank() == 4 ? require_between("q", q.shape[0], 0, kMaxRequests, " requests") : 1;
    batch.queries = require_between("q", q.shape[-3], 0, core::kMaxInt, " queries");
    return;
  }
  require_rank("q", q, 3, 3, "[T, H, D], since cu_seqlens_q is given");
  if (offsets->rank() != 1 || offsets->empty()) {
    fail("cu_seqlens_q: got shape ", offsets->shape, "; expected [B + 1]");
  }
  batch.cu_seqlens_q = by_request(call, "cu_seqlens_q", *offsets, offsets->shape[0]);
  batch.requests = require_between("cu_seqlens_q", offsets->shape[0] - 1, 0, kMaxRequests, " requests");
}

void read_page_table(Call& call, const Tensor& table, core::Batch& batch) {
  batch.has_indirect_table = batch.has_cache_rows;
  if (call.input("page_table", table).rank() != 2 ||
      (!batch.has_indirect_table && table.shape[0] != batch.requests)) {
    fail("page_table: got shape ", table.shape, "; expected [",
         batch.has_indirect_table ? "rows" : text(batch.requests), ", P]");
  }
  batch.page_table = request_indices("page_table", table);
  batch.cache_row_count = require_count("page_table", table.shape, 1, "rows");
  batch.max_keys = require_count("page_table", {table.shape[1], batch.max_keys}, 2, "keys a request");
}

}  // namespace

int count_query_tokens(const Tensor& q) {
  require_rank("q", q, 3, 4, "[T, H, D] or [B, Sq, H, D]");
  require_between("q", q.shape[-2], 1, kMaxHeads, " heads");
  require_between("q", q.shape[-1], 1, kMaxHeadSize, " elements a head (the head size)");
  return require_count("q", q.shape, q.rank() - 2, "tokens");
}

core::Batch make_batch(Call& call, const Tensor& q, const Tensor& k, CacheAxes axes,
                       const BatchTensors& tensors) {
  core::Batch batch;
  read_queries(call, q, tensors.cu_seqlens_q, batch);
  batch.max_keys = static_cast<int>(axes.page_size(k));
  batch.has_cache_rows = tensors.cache_batch_idx != nullptr;
  const core::IndexArray rows =
      batch.has_cache_rows ? by_request(call, "cache_batch_idx", *tensors.cache_batch_idx, batch.requests)
                           : core::IndexArray{};
  if (tensors.cu_seqlens_k)
    batch.cu_seqlens_k = by_request(call, "cu_seqlens_k", *tensors.cu_seqlens_k, int64_t{batch.requests} + 1);
  if (tensors.page_table) {
    read_page_table(call, *tensors.page_table, batch);
  } else if (batch.has_cache_rows) {
    if (tensors.cu_seqlens_k)
      fail("cache_batch_idx: got it together with ragged keys; expected padded keys or a page_table");
    batch.page_table = rows;  // Each row of the keys is one long page.
    batch.cache_row_count = require_count("k", k.shape, 1, "rows");
  } else if (const int64_t requests = axes.has_pages ? k.shape[0] : 1;
             !tensors.cu_seqlens_k && requests != batch.requests) {
    fail("k: got shape ", k.shape, ", a batch of ", requests, "; expected a batch of ", batch.requests,
         " like q, or cu_seqlens_k, or a page_table");
  }
  if (tensors.seqlens_k) batch.seqlens_k = by_request(call, "seqlens_k", *tensors.seqlens_k, batch.requests);
  return batch;
}

core::IndexArray by_request(Call& call, const char* name, const Tensor& tensor, int64_t size) {
  require_shape(name, call.input(name, tensor), {size});
  return request_indices(name, tensor);
}

core::HeadValues head_values(Call& call, const char* name, const Tensor& tensor, int heads,
                             std::optional<int> requests) {
  require_type(name, call.input(name, tensor).dtype, {DType::kFloat32});
  const bool by_request = requests && tensor.shape == Dims{*requests, heads};
  if (!by_request && tensor.shape != Dims{heads}) {
    fail(name, ": got shape ", tensor.shape, "; expected ", Dims{heads},
         requests ? text(" or ", Dims{*requests, heads}) : "");
  }
  return {.data = reinterpret_cast<const float*>(address_of(tensor.data)),
          .request_stride = by_request ? tensor.strides[0] : 0,
          .head_stride = tensor.strides[-1]};
}

core::Sinks make_sinks(Call& call, const Tensor& tensor, int heads) {
  require_type("sink", call.input("sink", tensor).dtype,
               {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  if (tensor.shape != Dims{heads}) fail("sink: got shape ", tensor.shape, "; expected ", Dims{heads});
  return {address_of(tensor.data), tensor.strides[0] * core::element_bytes(tensor.dtype), tensor.dtype};
}

core::HeadValues e4m3_scale(Call& call, const char* name, const NumberOrTensor<double>& scale,
                            std::optional<int> heads, std::optional<int> requests) {
  if (std::holds_alternative<std::monostate>(scale)) return {1};
  if (const auto* number = std::get_if<double>(&scale)) return {require_positive(name, *number)};
  const auto& tensor = std::get<Tensor>(scale);
  if (!is_one_value(tensor)) {
    if (!heads) fail(name, ": got shape ", tensor.shape, "; expected one element");
    return head_values(call, name, tensor, *heads, requests);
  }
  require_type(name, call.input(name, tensor).dtype, {DType::kFloat32});
  return {.data = reinterpret_cast<const float*>(address_of(tensor.data))};
}

core::HeadValues cache_scale(Call& call, const char* name, const NumberOrTensor<double>& scale,
                             const core::KvCache& cache, std::optional<int> heads,
                             std::optional<int> requests) {
  if (!cache.is_e4m3() && !std::holds_alternative<std::monostate>(scale)) {
    fail(name, ": got a scale for a cache of ", cache.is_packed() ? text(cache.format) : text(cache.type),
         "; expected one only for a plain float8_e4m3fn cache");
  }
  return e4m3_scale(call, name, scale, heads, requests);
}

core::Dropout make_dropout(Call& call, double rate, const NumberOrTensor<int64_t>& seed) {
  if (std::isnan(rate) || rate < 0 || rate >= 1) {
    fail("dropout: got ", rate, "; expected at least 0 and less than 1");
  }
  core::Dropout dropout;
  dropout.set_rate(rate);
  if (const auto* number = std::get_if<int64_t>(&seed)) dropout.seed = static_cast<uint64_t>(*number);
  if (const auto* tensor = std::get_if<Tensor>(&seed)) {
    require_type("seed", call.input("seed", *tensor).dtype, {DType::kInt64});
    if (!is_one_value(*tensor)) fail("seed: got shape ", tensor->shape, "; expected one element");
    dropout.seed_address = reinterpret_cast<const uint64_t*>(address_of(tensor->data));
  }
  return dropout;
}

}  // namespace foveal::api
