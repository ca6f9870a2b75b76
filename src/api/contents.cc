#include "api/contents.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "api/device.h"
#include "api/messages.h"
#include "api/overlap.h"
#include "api/requests.h"

namespace foveal::api {
namespace {

void check_offsets(const char* name, const core::IndexArray& offsets, int requests, int tokens) {
  for (int request = 0; request < requests && offsets.present(); ++request) {
    const int64_t begin = offsets(request);
    const int64_t end = offsets(request + 1);
    if (begin < 0 || end < begin || end > tokens) {
      fail(name, ": got offsets ", begin, " to ", end, " for request ", request,
           "; expected offsets that don't decrease, from 0 to ", tokens);
    }
  }
}

void check_keys(const core::Batch& batch, const core::IndexArray& cache_rows, int request) {
  const int64_t row = cache_rows.present() ? cache_rows(request) : 0;
  if (row < 0) return;
  const core::IndexArray& offsets = batch.cu_seqlens_k;
  const int64_t step = offsets.present() ? offsets(request + 1) - offsets(request) : batch.max_keys;
  const int64_t length = batch.seqlens_k.present() ? batch.seqlens_k(request) : step;
  if (const int64_t room = std::min<int64_t>(step, batch.max_keys); length > room) {
    const bool has_table = batch.has_cache_rows ? batch.has_indirect_table : batch.page_table.present();
    fail(batch.seqlens_k.present() ? "seqlens_k" : "cu_seqlens_k", ": got length ", length, " for request ",
         request, "; expected at most ", room, ", which its ", has_table ? "page table" : "cache", " holds");
  }
  if (cache_rows.present() && row >= batch.cache_row_count && length > 0) {
    fail("cache_batch_idx: got ", row, " for request ", request, "; expected one of the ",
         batch.cache_row_count, " rows of ", batch.has_indirect_table ? "page_table" : "the cache");
  }
}

/// Leaves `batch` readable on the host, where `cache_rows` must be.
void check_batch(core::Batch& batch, const core::KvCache& cache, HostCopies& copies,
                 const core::IndexArray& cache_rows = {}) {
  copies.fetch(batch.cu_seqlens_q, int64_t{batch.requests} + 1);
  copies.fetch(batch.cu_seqlens_k, int64_t{batch.requests} + 1);
  copies.fetch(batch.seqlens_q, batch.requests);
  copies.fetch(batch.seqlens_k, batch.requests);
  copies.fetch(batch.q_offsets, batch.requests);
  copies.fetch(batch.page_table, batch.has_indirect_table ? batch.cache_row_count : batch.requests,
               core::ceil_div(batch.max_keys, cache.page_size.value()));

  check_offsets("cu_seqlens_q", batch.cu_seqlens_q, batch.requests, batch.tokens);
  check_offsets("cu_seqlens_k", batch.cu_seqlens_k, batch.requests,
                batch.page_table.present() ? core::kMaxInt : batch.max_keys);
  for (int request = 0; request < batch.requests && batch.seqlens_q.present(); ++request) {
    const core::IndexArray& offsets = batch.cu_seqlens_q;
    const int64_t room = offsets.present() ? offsets(request + 1) - offsets(request) : batch.queries;
    if (batch.seqlens_q(request) > room) {
      fail("seqlens_q: got length ", batch.seqlens_q(request), " for request ", request,
           "; expected at most ", room, ", which q holds");
    }
  }
  for (int request = 0; request < batch.requests; ++request) check_keys(batch, cache_rows, request);
  for (int request = 0; request < batch.requests && batch.q_offsets.present(); ++request) {
    const int64_t offset = batch.q_offsets(request);
    if (offset < -kFarthestPosition || offset > kFarthestPosition) {
      fail("q_offset: got ", offset, " for request ", request, "; expected -2^59 to 2^59");
    }
  }
}

/// `is_read(keys)` is asked only of the keys of a page that doesn't exist.
template <class IsRead>
void check_pages(const core::Batch& batch, const core::KvCache& cache, int request, int table_row,
                 core::Range keys, const IsRead& is_read) {
  if (keys.empty()) return;
  for (int entry = cache.page_size.quotient(keys.begin); entry <= cache.page_size.quotient(keys.end - 1);
       ++entry) {
    const int64_t page = batch.page_table(table_row, entry);
    const int first = entry * cache.page_size.value();
    if ((page < 0 || page >= cache.pages) &&
        is_read(keys.intersect({first, first + cache.page_size.value()}))) {
      fail("page_table: got page ", page, " at entry ", entry, " of request ", request,
           "; expected one of the cache's ", cache.pages, " pages");
    }
  }
}

/// Leaves its tensors readable on the host.
void fetch_mask(core::AttentionProblem& problem, HostCopies& copies) {
  core::Mask& mask = problem.mask;
  const int64_t tokens = problem.q.batch_tokens.value();
  const int64_t batches = problem.batch.tokens / tokens;
  copies.fetch(mask.bounds.starts, problem.batch.requests);
  copies.fetch(mask.bounds.total_keys, problem.batch.requests);
  if (core::RequestFlags& flags = mask.bounds.is_causal; flags.present()) {
    flags.data = static_cast<const uint8_t*>(copies.fetch(
        Tensor(flags.data, DType::kUInt8, {problem.batch.requests, flags.bytes}, {flags.stride, 1})));
  }
  if (core::IndexArray& ranges = mask.key_ranges; ranges.present()) {
    ranges.data =
        copies.fetch(Tensor(ranges.data, DType::kUInt8, {batches, tokens, 2, ranges.is_int64 ? 8 : 4},
                            {ranges.strides[0], ranges.strides[1], ranges.strides[2], 1}));
  }
  if (core::TokenRows& rows = mask.matrix; mask.has_matrix()) {
    rows.data = static_cast<uint8_t*>(copies.fetch(
        Tensor(rows.data, DType::kUInt8,
               {batches, tokens, problem.heads, mask.columns, core::element_bytes(rows.type)},
               {rows.batch_stride, rows.token_stride, rows.head_stride, mask.column_stride, 1})));
  }
}

/// Whether the matrix leaves any of the keys to a query that would see it.
bool matrix_allows(const core::AttentionProblem& problem, const core::Request& request, core::Range keys) {
  if (keys.begin < problem.mask.before_matrix(request).end) return true;
  const int heads = problem.mask.matrix.head_stride != 0 ? problem.heads : 1;
  for (int query = 0; query < request.queries; ++query) {
    const core::Range own = keys.intersect(problem.mask.keys_of(request, query));
    for (int head = 0; head < heads && !own.empty(); ++head) {
      const core::MatrixRow row = problem.mask.matrix_row(request, query, head);
      for (int key = own.begin; key < own.end; ++key) {
        if (row.bias(key) != -core::kInfinity) return true;
      }
    }
  }
  return false;
}

void check_visible_pages(const core::AttentionProblem& problem, const core::Request& request) {
  std::vector<core::Range> ranges;
  if (!problem.mask.narrows_window()) ranges.push_back(problem.mask.window.keys_of(request));
  for (int query = 0; query < request.queries && problem.mask.narrows_window(); ++query)
    ranges.push_back(problem.mask.keys_of(request, query));
  std::sort(ranges.begin(), ranges.end(), [](core::Range a, core::Range b) { return a.begin < b.begin; });
  for (int checked = 0; const core::Range range : ranges) {
    if (range.empty()) continue;
    check_pages(problem.batch, problem.k, request.index, problem.table_row(request),
                range.intersect({checked, core::kMaxInt}),
                [&](core::Range keys) { return matrix_allows(problem, request, keys); });
    checked = std::max(checked, range.end);
  }
}

/// The values must be readable on the host.
void check_scales(const char* name, const core::HeadValues& scales, int request, int heads) {
  for (int head = 0; head < heads && scales.is_tensor(); ++head) {
    if (const float scale = scales(request, head); !std::isfinite(scale) || scale <= 0) {
      fail(name, ": got ", scale, " for head ", head,
           scales.request_stride != 0 ? text(" of request ", request) : "",
           "; expected a positive, finite number");
    }
  }
}

/// Leaves the indexer's scales, if it has a tensor of them, readable on the host.
void fetch_key_scales(core::KvCache& scales, HostCopies& copies) {
  constexpr int64_t kBytes = sizeof(float);
  if (scales.data == nullptr) return;
  scales.data = static_cast<uint8_t*>(
      copies.fetch(Tensor(scales.data, DType::kFloat32, {scales.pages, scales.page_size.value()},
                          {scales.page_stride / kBytes, scales.row_stride / kBytes})));
}

void check_index_keys(const core::IndexProblem& problem, const core::Request& request, int index,
                      core::Range keys) {
  if (problem.batch.page_table.present())
    check_pages(problem.batch, problem.k, index, index, keys, [](core::Range) { return true; });
  for (int key = keys.begin; key < keys.end && problem.k_scale.data != nullptr; ++key) {
    const float scale =
        *reinterpret_cast<const float*>(problem.k_scale.row(problem.batch.place(problem.k, request, key)));
    if (!std::isfinite(scale))
      fail("k_scale: got ", scale, " for key ", key, " of request ", index, "; expected a finite number");
  }
}

void fetch_by_token(core::IndexArray& array, const core::TokenRows& rows, int tokens, HostCopies& copies) {
  copies.fetch(array, rows.batch_tokens.quotient(tokens), rows.batch_tokens.value());
}

/// `request_of(token)` is asked only for the message.
template <class RequestOf>
void check_lengths(const char* name, core::IndexArray& lengths, const core::TokenRows& rows, int tokens,
                   int limit, HostCopies& copies, const RequestOf& request_of) {
  fetch_by_token(lengths, rows, tokens, copies);
  for (int token = 0; token < tokens && lengths.present(); ++token) {
    const int64_t length = lengths(rows.batch_tokens.quotient(token), rows.batch_tokens.remainder(token));
    if (length > limit) {
      fail(name, ": got length ", length, " for request ", request_of(token), " (token ", token,
           "); expected at most ", limit);
    }
  }
}

/// Where rows are independent, a request is an entry of the first axis.
void check_row_lengths(const char* name, core::IndexArray& lengths, const core::TokenRows& rows, int tokens,
                       int limit, HostCopies& copies) {
  check_lengths(name, lengths, rows, tokens, limit, copies, [&](int token) {
    return rows.batch_tokens.value() == tokens ? token : rows.batch_tokens.quotient(token);
  });
}

}  // namespace

void HostCopies::fetch(core::IndexArray& array, int64_t rows, int64_t columns) {
  if (!array.present()) return;
  array.data = fetch(Tensor(array.data, DType::kUInt8, {rows, columns, array.is_int64 ? 8 : 4},
                            {array.strides[0], array.strides[1], 1}));
}

void HostCopies::fetch(core::HeadValues& values, int64_t requests, int64_t heads) {
  if (!values.is_tensor()) return;
  values.data = static_cast<const float*>(fetch(
      Tensor(values.data, DType::kFloat32, {requests, heads}, {values.request_stride, values.head_stride})));
}

void* HostCopies::fetch(const Tensor& tensor) {
  if (target_.device.kind == DeviceKind::kCpu || tensor.empty()) return tensor.data;
  const Extent extent = extent_of(tensor);
  const auto bytes = static_cast<size_t>(extent.end - extent.begin);
  const std::intptr_t before = reinterpret_cast<std::intptr_t>(tensor.data) - extent.begin;
  return static_cast<char*>(fetch(static_cast<const char*>(tensor.data) - before, bytes)) + before;
}

void* HostCopies::fetch(const void* data, size_t bytes) {
  if (target_.device.kind == DeviceKind::kCpu) return const_cast<void*>(data);
  void* const copy = copies_.emplace_back(core::ceil_div(bytes, sizeof(int64_t))).data();
  copy_and_wait(target_.device, copy, data, bytes, target_.stream);
  return copy;
}

void check_contents(core::AttentionProblem problem, HostCopies& copies) {
  core::Batch& batch = problem.batch;
  copies.fetch(problem.scores.q_scale, batch.requests, problem.kv_heads);
  copies.fetch(problem.scores.k_scale, batch.requests, problem.kv_heads);
  if (problem.is_sparse) {
    if (batch.tokens == 0) return;
    check_scales("q_scale", problem.scores.q_scale, 0, 1);
    check_scales("kv_scale", problem.scores.k_scale, 0, 1);
    check_row_lengths("lengths", problem.lists.lengths, problem.q, batch.tokens, problem.lists.count, copies);
    check_row_lengths("extra_lengths", problem.extra_lists.lengths, problem.q, batch.tokens,
                      problem.extra_lists.count, copies);
    return;
  }
  copies.fetch(problem.cache_rows(), batch.requests);
  check_batch(batch, problem.k, copies, problem.cache_rows());
  if (batch.page_table.present()) fetch_mask(problem, copies);
  copies.fetch(problem.v_scale, batch.requests, problem.kv_heads);
  for (int index = 0; index < batch.requests; ++index) {
    const core::Request request = problem.dense_request(index);
    if (request.queries == 0 || request.keys == 0) continue;
    check_scales("q_scale", problem.scores.q_scale, index, problem.kv_heads);
    check_scales("k_scale", problem.scores.k_scale, index, problem.kv_heads);
    check_scales("v_scale", problem.v_scale, index, problem.kv_heads);
    if (batch.page_table.present()) check_visible_pages(problem, request);
  }
}

void check_contents(core::IndexProblem problem, HostCopies& copies) {
  core::Batch& batch = problem.batch;
  check_batch(batch, problem.k, copies);
  check_lengths("lengths", problem.lengths, problem.q, batch.tokens, batch.max_keys, copies, [&](int token) {
    int index = 0;
    while (index + 1 < batch.requests && batch.request(index + 1).first_token <= token) ++index;
    return index;
  });
  fetch_by_token(problem.starts, problem.q, batch.tokens, copies);
  if (!batch.page_table.present() && problem.k_scale.data == nullptr) return;
  fetch_key_scales(problem.k_scale, copies);
  for (int index = 0; index < batch.requests; ++index) {
    const core::Request request = batch.request(index);
    core::Range checked;
    for (int query = 0; query < request.queries; ++query) {
      const core::Range keys = problem.keys_of(request, query);
      if (keys.empty()) continue;
      if (keys.end < checked.begin || keys.begin > checked.end) checked = {keys.begin, keys.begin};
      check_index_keys(problem, request, index, {keys.begin, checked.begin});
      check_index_keys(problem, request, index, {checked.end, keys.end});
      checked = {std::min(checked.begin, keys.begin), std::max(checked.end, keys.end)};
    }
  }
}

void check_contents(core::TopKProblem problem, HostCopies& copies) {
  check_row_lengths("lengths", problem.lengths, problem.scores, problem.rows, problem.columns, copies);
}

void check_contents(core::CacheProblem problem, HostCopies& copies) {
  copies.fetch(problem.scale, 1, problem.heads);
  check_scales("scale", problem.scale, 0, problem.heads);
}

}  // namespace foveal::api
