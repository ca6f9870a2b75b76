// Every attention call, validated: packed query rows x a KV source x visibility x a score modifier.
// Sparse attention is the case of one request a token, whose keys are the entries of its index lists.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"
#include "core/dropout.h"
#include "core/kv_cache.h"
#include "core/score_modifier.h"
#include "core/softmax.h"
#include "core/visibility.h"

namespace foveal::core {

/// A sparse call's second list starts at a multiple of this, so that a block of keys has one format.
inline constexpr int kListAlignment = 64;

/// Each token's list of slots. Both arrays lead with the two axes of `TokenRows`: (batch, token).
struct IndexLists {
  IndexArray indices;
  IndexArray lengths;
  int count = 0;  ///< The size of the last axis; 0 if there is no list.

  FOVEAL_HD int length(int batch, int token) const {
    return lengths.clamped(lengths.fetch_or(count, true, batch, token), 0, count);
  }
};

/// Row r of a request's KV head is query r / group and the (r % group)-th head of that KV head.
struct QueryRow {
  int query;
  int token;
  int head;
};

/// What a row's result depends on, besides its softmax.
struct RowEnding {
  float sink;
  float gain;  ///< The values' scale and dropout's.
  float bias;  ///< Of all the row's scores, which the softmax has left out.

  FOVEAL_HD RowResult finish(const SoftmaxState& state) const {
    RowResult result = state.finish(sink - bias);
    result.factor *= result.factor != 0 ? gain : 0;
    result.lse += bias;
    return result;
  }
};

struct AttentionProblem {
  Batch batch;  ///< If sparse: requests = tokens, queries = 1 and max_keys bounds `Request::keys`.
  int heads = 0;
  int kv_heads = 1;
  Divisor group;  ///< heads / kv_heads
  int key_dim = 0;
  int value_dim = 0;
  bool is_sparse = false;
  bool is_latent = false;  ///< The value is the start of the key, and `v` is a copy of `k`.

  TokenRows q;  ///< On a GPU, rows are aligned to 16 bytes; those of `out` may not be.
  KvCache k;
  KvCache v;
  KvCache extra;  ///< The cache of `extra_lists`.
  IndexLists lists;
  IndexLists extra_lists;

  Visibility visibility;
  ScoreModifier scores;
  Dropout dropout;
  HeadValues v_scale{1};
  HeadValues sink{-kInfinity};

  TokenRows out;
  float* lse = nullptr;         ///< Contiguous `[tokens, heads]`.
  float* max_logits = nullptr;  ///< The same; null unless sparse.

  bool batch_invariant = false;

  FOVEAL_HD bool has_plain_scores() const { return scores.is_plain() && !dropout.enabled(); }

  FOVEAL_HD Request request(int index) const {
    if (!is_sparse) return batch.request(index);
    const int outer = q.batch_tokens.quotient(index);
    const int inner = q.batch_tokens.remainder(index);
    const int extra_keys = extra_lists.length(outer, inner);
    Request request;
    request.index = request.first_token = index;
    request.queries = 1;
    request.main_keys = lists.length(outer, inner);
    const int gap = -request.main_keys & (kListAlignment - 1);
    request.extra_begin = request.main_keys + (extra_keys > 0 ? gap : 0);
    request.keys = request.extra_begin + extra_keys;
    return request;
  }

  FOVEAL_HD bool is_extra(const Request& request, int key) const {
    return is_sparse && key >= request.extra_begin;
  }

  /// The entry of the page table or index list that leads to a key. For `0 <= key < request.keys`.
  FOVEAL_HD IndexEntry fetch_entry(const Request& request, int key) const {
    if (!is_sparse) return batch.fetch_entry(k, request, key);
    const int outer = q.batch_tokens.quotient(request.index);
    const int inner = q.batch_tokens.remainder(request.index);
    if (key < request.main_keys) return lists.indices.fetch(outer, inner, key);
    if (key < request.extra_begin) return {};
    return extra_lists.indices.fetch(outer, inner, key - request.extra_begin);
  }

  /// A key's place in `extra` if `is_extra`, else in `k` and `v`. A key that has no place gets no weight.
  FOVEAL_HD Place place(const Request& request, int key, IndexEntry entry) const {
    if (!is_sparse) return batch.place(k, request, key, entry);
    if (key < request.main_keys) return k.place_of_slot(lists.indices.value(entry));
    if (key < request.extra_begin) return {};
    return extra.place_of_slot(extra_lists.indices.value(entry));
  }

  FOVEAL_HD Place place(const Request& request, int key) const {
    return place(request, key, fetch_entry(request, key));
  }

  FOVEAL_HD QueryRow query_row(const Request& request, int kv_head, int row) const {
    const int query = group.quotient(row);
    return {query, request.first_token + query, kv_head * group.value() + group.remainder(row)};
  }

  /// Meaningless for empty rows.
  FOVEAL_HD Range queries_of(Range rows) const {
#ifndef __CUDA_ARCH__
    if (rows.end == 0) return {};  // The sum below would overflow; a GPU just wraps, and saves the test.
#endif
    return {group.quotient(rows.begin), group.quotient(rows.end - 1) + 1};
  }

  /// The key from which ALiBi measures: the query's position, or the nearest that exists. The rest of the way
  /// is the same for all keys, and would cost the scores their precision.
  FOVEAL_HD static int alibi_origin(const Request& request, int query) {
    return clamp_to_int(request.q_offset + query, 0, greater(request.keys - 1, 0));
  }

  FOVEAL_HD RowEnding ending(const Request& request, int kv_head, QueryRow row) const {
    RowEnding ending{sink(0, row.head), v_scale(request.index, kv_head) * dropout.gain, 0};
    if (scores.alibi_slopes.is_tensor()) [[unlikely]] {
      const auto beyond = static_cast<float>(request.q_offset + row.query - alibi_origin(request, row.query));
      ending.bias = -scores.alibi_slopes(request.index, row.head) * fabsf(beyond);
    }
    return ending;
  }

  FOVEAL_HD void store_statistics(QueryRow row, const RowResult& result) const {
    const int64_t index = int64_t{row.token} * heads + row.head;
    lse[index] = result.lse;
    if (max_logits != nullptr) max_logits[index] = result.max_logit;
  }
};

}  // namespace foveal::core
