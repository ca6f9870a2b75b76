// Every attention call, validated: packed query rows x a KV source x a mask x a score modifier.
// Sparse attention is the case of one request a token, whose keys are the entries of its index lists.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"
#include "core/dropout.h"
#include "core/kv_cache.h"
#include "core/mask.h"
#include "core/score_modifier.h"
#include "core/softmax.h"

namespace foveal::core {

/// A sparse call's second list starts at a multiple of this, so that a block of keys has one format.
inline constexpr int kListAlignment = 64;

/// Kernels read a latent query's columns from this one on through `Queries::q_tail`.
inline constexpr int kTailColumn = 512;
inline constexpr int kTailWidth = 64;

/// Each token's list of slots. Both arrays lead with the two axes of `TokenRows`: (batch, token).
struct IndexLists {
  IndexArray indices;
  IndexArray lengths;
  int count = 0;  ///< The size of the last axis; 0 if there is no list.

  FOVEAL_HD int length(int batch, int token) const {
    return lengths.clamped(lengths.fetch_or(count, true, batch, token), 0, count);
  }
};

/// In a list that neighbouring tokens share: a slot, and a bit for each of them that lists it.
struct SharedEntry {
  static constexpr int kSlotBits = 24;
  static constexpr int kMostReaders = 32 - kSlotBits;

  uint32_t bits;

  FOVEAL_HD int slot() const { return static_cast<int>(bits & ((1U << kSlotBits) - 1)); }
  FOVEAL_HD uint32_t readers() const { return bits >> kSlotBits; }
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
  bool lse_with_sink;

  FOVEAL_HD float reported(float lse) const { return lse_with_sink ? log_sum_exp(lse, sink) : lse; }

  FOVEAL_HD RowResult finish(const SoftmaxState& state) const {
    RowResult result = state.finish(sink - bias);
    result.factor *= result.factor != 0 ? gain : 0;
    result.lse = reported(result.lse + bias);
    return result;
  }
};

struct Queries {
  Batch batch;  ///< If sparse: requests = lists, queries = the tokens that share one, and max_keys bounds its
                ///< keys.
  int heads = 0;
  int kv_heads = 1;
  Divisor group;  ///< heads / kv_heads
  TokenRows q;    ///< On a GPU, rows are aligned to 16 bytes; those of `out` may not be.
  /// Rows that hold the queries' columns from `kTailColumn` on, at their place. Those of `q` unless it is
  /// split.
  TokenRows q_tail;
  bool is_q_split = false;
  /// Whether, instead, `q_tail` has `kTailWidth` columns that add to the first ones of `q`, in its type.
  bool adds_tail = false;
  /// If sparse and not null: how many tokens each list has. Another kernel takes the others.
  const uint8_t* token_counts = nullptr;
  /// Of a KV head, in the requests that the kernel is to expect. Kernels choose their tiles by this alone.
  int usual_rows = 0;

  FOVEAL_HD QueryRow query_row(const Request& request, int kv_head, int row) const {
    const int query = group.quotient(row);
    return {query, request.first_token + query, kv_head * group.value() + group.remainder(row)};
  }

  /// For rows that may be empty, but not negative.
  FOVEAL_HD Range queries_of(Range rows) const {
    return {group.quotient(rows.begin), group.quotient(greater(rows.end - 1, 0)) + 1};
  }
};

struct KeySource {
  int key_dim = 0;
  int value_dim = 0;
  bool is_sparse = false;
  bool is_latent = false;         ///< The value is the start of the key, and `v` is a copy of `k`.
  bool has_shared_lists = false;  ///< Their entries are `SharedEntry`s.
  KvCache k;
  KvCache v;
  KvCache extra;  ///< The cache of `extra_lists`.
  IndexLists lists;
  IndexLists extra_lists;

  /// If `Batch::has_cache_rows`. They take the place of lists, since longer arguments slow every small call.
  FOVEAL_HD const IndexArray& cache_rows() const { return lists.indices; }
  IndexArray& cache_rows() { return lists.indices; }

  FOVEAL_HD bool has_extra_cache() const { return extra_lists.count > 0; }
  bool any_cache(bool (KvCache::*test)() const) const {
    return (k.*test)() || (v.*test)() || (has_extra_cache() && (extra.*test)());
  }
};

struct Outputs {
  TokenRows out;
  float* lse = nullptr;         ///< Contiguous.
  float* max_logits = nullptr;  ///< Laid out alike; null unless sparse.
  // Within a batch of those two, in elements.
  int token_step = 0;
  int head_step = 1;
  float empty_lse = -kInfinity;
  float log_unit = 1;  ///< From natural logarithms to the base of those two.
  bool lse_with_sink = false;
};

struct AttentionProblem : Queries, KeySource, Outputs {
  Mask mask;
  ScoreModifier scores;
  Dropout dropout;
  HeadValues v_scale{1};
  Sinks sink;
  bool batch_invariant = false;

  /// Whether a score is its dot product times a positive number, and only the window hides it.
  FOVEAL_HD bool has_plain_scores() const {
    return scores.is_plain() && !dropout.enabled() && mask.is_only_window();
  }

  /// Only kernels for bounds have room to look rows up. To the others a row that the cache lacks is a page
  /// that doesn't exist, and they keep its length: an invariant plan, which marks lengths, can't serve them.
  bool needs_row_lookup() const {
    return batch.has_indirect_table || (batch.has_cache_rows && batch_invariant);
  }

  bool needs_bounds() const { return mask.has_bounds() || needs_row_lookup(); }

  /// The least that serves this call.
  Masking masking() const {
    if (is_sparse) return Masking::kNone;
    const Masking least = needs_bounds() ? Masking::kBounds : Masking::kWindow;
    if (mask.has_matrix()) return least | (mask.has_biases() ? Masking::kBiases : Masking::kBooleans);
    return mask.has_ranges() ? least | Masking::kRanges : least;
  }

  /// By so many neighbouring rows of a request together, as far as the shapes and the window tell.
  int most_keys_seen_by(int rows) const {
    const int64_t queries =
        lesser<int64_t>(ceil_div(rows - 1, group.value()) + int64_t{1}, batch.most_queries());
    return clamp_to_int(mask.window.left + mask.window.right + queries, 0, batch.max_keys);
  }

  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD bool is_dense() const {
    return kMasking != Masking::kNone && !is_sparse;
  }

  FOVEAL_HD bool lacks_row(const Request& request) const {
    if (batch.has_cache_rows) [[unlikely]]
      return static_cast<uint64_t>(cache_rows()(request.index)) >=
             static_cast<uint64_t>(batch.cache_row_count);
    return false;
  }

  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Request dense_request(int index) const {
    Request request = batch.request(index);
    if (includes(kMasking, Masking::kBounds) && lacks_row(request)) request.keys = 0;
    return request;
  }

  /// For a request without keys it may be no row.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD int table_row(const Request& request) const {
    if (includes(kMasking, Masking::kBounds) && batch.has_indirect_table) [[unlikely]]
      return cache_rows().fetch(request.index).low;
    return request.index;
  }

  FOVEAL_HD Place dense_place(const Request& request, int key) const {
    return batch.place(k, request, key, batch.fetch_entry(k, table_row(request), key));
  }

  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Request request(int index) const {
    if (is_dense<kMasking>()) return dense_request<kMasking>(index);
    const int outer = q.batch_tokens.quotient(index);
    const int inner = q.batch_tokens.remainder(index);
    const int extra_keys = extra_lists.length(outer, inner);
    Request request;
    request.index = index;
    request.first_token = index * batch.queries;
    request.queries = token_counts != nullptr ? token_counts[index] : 1;
    request.main_keys = lists.length(outer, inner);
    const int gap = -request.main_keys & (kListAlignment - 1);
    request.extra_begin = request.main_keys + (extra_keys > 0 ? gap : 0);
    request.keys = request.extra_begin + extra_keys;
    return request;
  }

  FOVEAL_HD bool is_extra(const Request& request, int key) const {
    return is_sparse && key >= request.extra_begin;
  }

  /// Where a key lies: in `extra` if `is_extra`, else in `k` and `v`. A key that has no place gets no weight.
  /// For `0 <= key < request.keys`. `query` matters only to shared lists. GPU kernels use
  /// `pipeline::KeySpan`.
  FOVEAL_HD Place place(const Request& request, int key, int query = 0) const {
    if (!is_sparse) return dense_place(request, key);
    const bool is_second = key >= request.extra_begin;
    if (!is_second && key >= request.main_keys) return {};
    const int64_t entry =
        (is_second ? extra_lists : lists)
            .indices(q.batch_tokens.quotient(request.index), q.batch_tokens.remainder(request.index),
                     is_second ? key - request.extra_begin : key);
    const SharedEntry shared{static_cast<uint32_t>(entry)};
    if (has_shared_lists && (shared.readers() >> query & 1) == 0) return {};
    return (is_second ? extra : k).place_of_slot(has_shared_lists ? shared.slot() : entry);
  }

  /// A query's keys if it may have at most `kFewKeys`, else none. A list may end where the next entry is
  /// invalid, which `lists_few_keys` settles. A shared one counts as long.
  FOVEAL_HD Range few_keys(const Request& request, int query) const {
    const Range keys = mask.keys_of(request, query);
    if (has_shared_lists) return {};
    if (keys.size() <= kFewKeys) return keys;
    return {0, is_sparse && !place(request, kFewKeys).exists() ? kFewKeys : 0};
  }

  /// It may read the whole list.
  FOVEAL_HD bool lists_few_keys(const Request& request) const {
    int found = 0;
    FOVEAL_ROLLED
    for (int key = 0; key < request.keys && found <= kFewKeys; ++key)
      found += place(request, key).exists() ? 1 : 0;
    return found <= kFewKeys;
  }

  /// The key from which ALiBi measures: the query's position, or the nearest that exists. The rest of the way
  /// is the same for all keys, and would cost the scores their precision.
  FOVEAL_HD static int alibi_origin(const Request& request, int query) {
    return clamp_to_int(request.q_offset + query, 0, greater(request.keys - 1, 0));
  }

  FOVEAL_HD RowEnding ending(const Request& request, int kv_head, QueryRow row) const {
    RowEnding ending{sink(row.head), v_scale(request.index, kv_head) * dropout.gain, 0, lse_with_sink};
    if (scores.alibi_slopes.is_tensor()) [[unlikely]] {
      const auto beyond = static_cast<float>(request.q_offset + row.query - alibi_origin(request, row.query));
      ending.bias = -scores.alibi_slopes(request.index, row.head) * fabsf(beyond);
    }
    return ending;
  }

  FOVEAL_HD int64_t statistics_index(QueryRow row) const {
    const int within = out.batch_tokens.remainder(row.token);
    return int64_t{row.token - within} * heads + int64_t{within} * token_step + int64_t{row.head} * head_step;
  }

  FOVEAL_HD void store_statistics(QueryRow row, const RowResult& result) const {
    const int64_t index = statistics_index(row);
    lse[index] = result.lse == -kInfinity ? empty_lse : result.lse * log_unit;
    if (max_logits != nullptr) max_logits[index] = result.max_logit * log_unit;
  }
};

}  // namespace foveal::core
