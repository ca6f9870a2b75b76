// Which queries and keys belong to which request. Lengths and offsets are clamped as they are read,
// so that bad ones never lead outside the caller's memory.
#pragma once

#include "core/arrays.h"
#include "core/kv_cache.h"
#include "core/portable.h"

namespace foveal::core {

struct Request {
  int index = 0;  ///< Its row in the tables.
  int first_token = 0;
  int queries = 0;
  int keys = 0;
  int first_key = 0;     ///< In a ragged cache, the row of key 0.
  int extra_begin = 0;   ///< In sparse attention, the position of the second list's first key.
  int main_keys = 0;     ///< In sparse attention, the length of the first list.
  int64_t q_offset = 0;  ///< The position of query 0.
};

struct Batch {
  int requests = 0;
  int tokens = 0;    ///< Query tokens in the whole call.
  int queries = 0;   ///< Of each request, unless ragged.
  int max_keys = 0;  ///< The most keys that the shapes allow one request.
  IndexArray cu_seqlens_q{};
  IndexArray cu_seqlens_k{};
  IndexArray seqlens_q{};
  IndexArray seqlens_k{};
  IndexArray page_table{};
  IndexArray q_offsets{};
  bool is_plain = false;      ///< Only ever true after `note_if_plain`.
  bool has_q_offset = false;  ///< Whether the number below replaces the default.
  /// Whether an array names each request's row: of padded keys, and then it is the page table, or of the
  /// table.
  bool has_cache_rows = false;
  bool has_indirect_table = false;  ///< The latter.
  int cache_row_count = 0;          ///< Of the table, or else of padded keys with such an array; otherwise 0.
  int64_t q_offset = 0;

  FOVEAL_HD bool is_ragged() const { return cu_seqlens_q.present(); }

  /// Whether only tensors tell how many queries a request has.
  FOVEAL_HD bool has_uneven_queries() const { return is_ragged() || seqlens_q.present(); }
  FOVEAL_HD int most_queries() const { return is_ragged() ? tokens : queries; }

  /// Tokens that belong to no request form more requests, which see no keys: the ragged ones before the first
  /// offset, those after the last, and then each request's unused ones.
  FOVEAL_HD int requests_with_padding() const {
    return first_unused() + (seqlens_q.present() ? requests : 0);
  }

  /// Whether it has just what an engine's step has: offsets, and lengths of keys, in contiguous int32.
  void note_if_plain() {
    const auto is_plain_array = [](const IndexArray& array) {
      return !array.present() || (!array.is_int64 && array.strides[0] == sizeof(int32_t));
    };
    is_plain = is_plain_array(cu_seqlens_q) && is_plain_array(cu_seqlens_k) && is_plain_array(seqlens_k) &&
               !has_q_offset && !seqlens_q.present() && !q_offsets.present() && !has_cache_rows &&
               !(cu_seqlens_k.present() && page_table.present());
  }

  /// `request` in a quarter of the code, if `is_plain`: a copy shows the compiler what is absent.
  FOVEAL_HD Request plain_request(int index) const {
    Batch plain{.requests = requests, .tokens = tokens, .queries = queries, .max_keys = max_keys};
    plain.cu_seqlens_q = {cu_seqlens_q.data, {sizeof(int32_t)}};
    plain.cu_seqlens_k = {cu_seqlens_k.data, {sizeof(int32_t)}};
    plain.seqlens_k = {seqlens_k.data, {sizeof(int32_t)}};
    return plain.request(index);
  }

  FOVEAL_HD Request request(int index) const {
    const bool is_unused = seqlens_q.present() && index >= first_unused();
    index -= is_unused ? first_unused() : 0;
    const bool is_real = index < requests;
    const IndexEntry first_token = cu_seqlens_q.fetch_or(0, index <= requests, index);
    const IndexEntry end_token = cu_seqlens_q.fetch_or(tokens, index != requests, is_real ? index + 1 : 0);
    const IndexEntry length = seqlens_k.fetch_or(is_real ? kMaxInt : 0, is_real, index);

    Request request;
    request.index = is_real ? index : 0;
    const int begin = cu_seqlens_q.clamped(first_token, 0, tokens);
    request.first_token = is_ragged() ? begin : index * queries;
    request.queries = is_ragged() ? cu_seqlens_q.clamped(end_token, begin, tokens) - begin : queries;
    request.keys = seqlens_k.clamped(length, 0, max_keys);
    if (cu_seqlens_k.present() && is_real) {
      const IndexEntry first_key = cu_seqlens_k.fetch(index);
      const IndexEntry end_key = cu_seqlens_k.fetch(index + 1);
      // Of pages they give only the lengths. The count tells that in fewer instructions than the table does.
      const int limit = cache_row_count > 0 ? kMaxInt : max_keys;
      const int first = cu_seqlens_k.clamped(first_key, 0, limit);
      request.first_key = cache_row_count > 0 ? 0 : first;
      request.keys = lesser(request.keys, cu_seqlens_k.clamped(end_key, first, limit) - first);
    }
    if (seqlens_q.present() && is_real) [[unlikely]] {
      const int used = seqlens_q.clamped(seqlens_q.fetch(index), 0, request.queries);
      request.first_token += is_unused ? used : 0;
      request.queries = is_unused ? request.queries - used : used;
      request.keys = is_unused ? 0 : request.keys;
    }
    request.q_offset = has_q_offset ? q_offset : request.keys - request.queries;
    if (q_offsets.present() && is_real) request.q_offset = q_offsets(index);
    return request;
  }

  /// For `0 <= key < request.keys`, like the two below.
  FOVEAL_HD IndexEntry fetch_entry(const KvCache& cache, int table_row, int key) const {
    return page_table.present() ? page_table.fetch(table_row, cache.page_size.quotient(key)) : IndexEntry{};
  }

  FOVEAL_HD Place place(const KvCache& cache, const Request& request, int key, IndexEntry entry) const {
    if (!page_table.present())
      return cu_seqlens_k.present() ? Place{0, request.first_key + key} : Place{request.index, key};
    const int64_t page = page_table.value(entry);
    if (static_cast<uint64_t>(page) >= static_cast<uint64_t>(cache.pages)) return {};
    return {static_cast<int>(page), cache.page_size.remainder(key)};
  }

  FOVEAL_HD Place place(const KvCache& cache, const Request& request, int key) const {
    return place(cache, request, key, fetch_entry(cache, request.index, key));
  }

 private:
  FOVEAL_HD int first_unused() const { return is_ragged() ? requests + 2 : requests; }
};

}  // namespace foveal::core
