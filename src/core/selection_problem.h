// Choosing tokens, validated: the lightning indexer's scores and an exact top-k.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"
#include "core/kv_cache.h"

namespace foveal::core {

FOVEAL_HD bool holds_nan(const uint8_t* row, int size, DType type) {
  for (int i = 0; i < size; ++i) {
    if (is_nan(load_element(row, i, type))) return true;
  }
  return false;
}

/// score[t, j] = k_scale[j] * sum over h of weights[t, h] * relu(q[t, h] . k[j])
struct IndexProblem {
  Batch batch;  ///< A flat `[Tk, D]` cache without offsets is one request and one page.
  int heads = 0;
  int dim = 0;
  TokenRows q;        ///< e4m3 or a 16-bit type; fp32 too on the CPU. On a GPU, aligned to 16 bytes.
  TokenRows weights;  ///< One element a row: fp32 or a 16-bit type.
  KvCache k;          ///< Plain, or `kIndexFp8`.
  KvCache k_scale;    ///< Plain fp32 of width 1, with the pages of `k`. `data` is null if there is none.
  float k_scale_constant = 1;
  IndexArray starts;         ///< (batch, token), as in `TokenRows`: the first key that a query sees.
  IndexArray lengths;        ///< The same: replaces the causal bound.
  int columns = 0;           ///< Of a row of scores. Keys that have none aren't seen.
  bool from_starts = false;  ///< Whether column 0 is the query's first key, and not key 0.

  FOVEAL_HD Range keys_of(const Request& request, int query) const {
    const int outer = q.batch_tokens.quotient(request.first_token + query);
    const int inner = q.batch_tokens.remainder(request.first_token + query);
    const int64_t bound = lengths.present() ? lengths(outer, inner) : request.q_offset + query + 1;
    const int end = clamp_to_int(bound, 0, request.keys);
    const int begin = starts.present() ? clamp_to_int(starts(outer, inner), 0, end) : 0;
    const int origin = from_starts ? begin : 0;
    return Range{begin, end}.intersect({0, origin + lesser(end - origin, columns)});
  }

  FOVEAL_HD DType key_type() const { return k.is_packed() ? DType::kFloat8E4m3 : k.type; }

  template <class Real = float>
  FOVEAL_HD Real key_scale(Place place) const {
    Real scale = k_scale_constant;
    if (k.is_packed()) scale *= load_unaligned<float>(k.scales(place));
    if (k_scale.data != nullptr) scale *= *reinterpret_cast<const float*>(k_scale.row(place));
    return scale;
  }

  /// Either makes the score NaN, which is quicker to see than to work out.
  FOVEAL_HD bool key_holds_nan(Place place) const { return holds_nan(k.row(place), dim, key_type()); }
  FOVEAL_HD bool head_holds_nan(int token, int head) const {
    return holds_nan(weights.row(token, head), 1, weights.type) || holds_nan(q.row(token, head), dim, q.type);
  }

  /// One head's part of a score, before the key's scale. The slow path: fp64 has the range for any inputs.
  FOVEAL_HD double weighted_product(int token, int head, Place place) const {
    const uint8_t* const query = q.row(token, head);
    const uint8_t* const key = k.row(place);
    double product = 0;
    for (int i = 0; i < dim; ++i)
      product += double{load_element(query, i, q.type)} * load_element(key, i, key_type());
    return load_element(weights.row(token, head), 0, weights.type) * (product < 0 ? 0 : product);
  }
};

/// Rows of scores, one a token.
struct ScoreMatrix {
  void* data = nullptr;
  int64_t row_stride = 0;        ///< In elements.
  DType type = DType::kFloat32;  ///< Or bf16, for a kernel that `writes_bf16`.

  ScoreMatrix from_row(int row) const {
    return {static_cast<uint8_t*>(data) + row * row_stride * element_bytes(type), row_stride, type};
  }
};

/// Rows of scores in scratch memory begin at multiples of so many columns.
inline constexpr int kScoreRowAlignment = 64;

/// The scores of some of a call's tokens. Columns that a query doesn't see are left as they are.
struct ScoreJob {
  Range tokens;
  ScoreMatrix scores;     ///< Row 0 belongs to the first of `tokens`.
  int unscored_keys = 0;  ///< A query that sees no more keys than this gets no scores.
  /// A row begins at the last multiple of this, a power of two, up to the first key that its query sees. With
  /// 0, at key 0.
  int row_alignment = 0;

  FOVEAL_HD bool trims_rows() const { return row_alignment == kScoreRowAlignment; }
  FOVEAL_HD int first_column(Range seen) const { return seen.begin & -row_alignment; }
  /// How long the row of a query must be.
  FOVEAL_HD uint32_t columns(Range seen) const {
    if (seen.size() <= unscored_keys) return 0;
    return round_up<uint32_t>(seen.end - first_column(seen), kScoreRowAlignment);
  }
  /// Where the score of key 0 is, or would be.
  template <class Score = float>
  FOVEAL_HD Score* row(int index, Range seen) const {
    return static_cast<Score*>(scores.data) + (index * scores.row_stride - first_column(seen));
  }
};

/// `count` int32 a row, ascending and padded with -1.
struct Selection {
  int32_t* data = nullptr;
  int64_t row_stride = 0;  ///< In elements.
  int count = 0;
  bool as_slots = false;  ///< `select_tokens` only: the chosen positions, in their order, become cache slots.
};

struct TopKProblem {
  int rows = 0;
  int columns = 0;
  TokenRows scores;    ///< One head; fp32 or a 16-bit type.
  IndexArray lengths;  ///< (batch, token), as in `TokenRows`.
  Selection selection;

  FOVEAL_HD int length(int row) const {
    if (!lengths.present()) return columns;
    return clamp_to_int(lengths(scores.batch_tokens.quotient(row), scores.batch_tokens.remainder(row)), 0,
                        columns);
  }
};

/// Unsigned keys that sort as top-k ranks scores: NaN is lowest, and the two zeros are equal.
FOVEAL_HD uint32_t rank_key(float score) {
  const auto bits = bit_cast<int32_t>(score + 0.0F);  // The sum turns -0 into 0.
  return is_nan(score) ? 0 : static_cast<uint32_t>(bits ^ (bits >> 31 | ~kMaxInt));
}

/// For `key > 0`, `rank_key(score) >= key` is `score >= lowest_score_reaching(key)`.
FOVEAL_HD float lowest_score_reaching(uint32_t key) {
  key = greater(key, rank_key(-kInfinity));
  return bit_cast<float>(key >> 31 != 0 ? key & 0x7FFFFFFFU : ~key);
}

}  // namespace foveal::core
