// Which keys a query sees. Tile skipping, edge masks and the plan's costs all derive from this.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"
#include "core/portable.h"

namespace foveal::core {

/// The query at position p sees the keys from p - left to p + right. Causal attention has right = 0.
struct SlidingWindow {
  /// Beyond any position, and far from overflow.
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;

  FOVEAL_HD bool is_unbounded() const { return left == kUnbounded && right == kUnbounded; }

  /// From the first key of one query to the last key of another.
  FOVEAL_HD Range between(const Request& request, int left_query, int right_query) const {
    const int begin = clamp_to_int(request.q_offset + left_query - left, 0, request.keys);
    return {begin, clamp_to_int(request.q_offset + right_query + right + 1, begin, request.keys)};
  }

  /// No other key of the request is ever read.
  FOVEAL_HD Range keys_of(const Request& request) const { return between(request, 0, request.queries - 1); }

  /// What `query` would see of endless keys, counted from key `origin` and cut off `reach` away from it.
  FOVEAL_HD Range around(const Request& request, int query, int origin, int reach) const {
    const int64_t position = request.q_offset + query - origin;
    return {clamp_to_int(position - left, -reach, reach), clamp_to_int(position + right + 1, -reach, reach)};
  }
};

/// One row of the caller's matrix, which lies over a request's last keys.
struct MatrixRow {
  const uint8_t* of_key_zero;  ///< Where its element would be.
  int64_t stride;
  Range keys;
  DType type;

  /// What is added to the key's score, in natural units: -inf hides it. Without a branch.
  FOVEAL_HD float bias(int key) const {
    const uint8_t* const element = of_key_zero + key * stride;
    const bool is_bool = type == DType::kBool;
    uint32_t bits = is_bool ? 1 : 0;
    if (keys.contains(key) & is_bool) bits = *element;
    if (keys.contains(key) & (type == DType::kFloat32)) bits = load_aligned<uint32_t>(element);
    if (keys.contains(key) & !is_bool & (type != DType::kFloat32)) bits = load_aligned<uint16_t>(element);
    const float of_bool = bits != 0 ? 0 : -kInfinity;
    const float wide = bit_cast<float>(type == DType::kBFloat16 ? bits << 16 : bits);
    return is_bool ? of_bool : type == DType::kFloat16 ? from_fp16(static_cast<uint16_t>(bits)) : wide;
  }
};

/// A key is visible if the window, the query's range and the matrix all allow it.
struct Mask {
  SlidingWindow window;
  IndexArray key_ranges{};    ///< Indexed as (batch, token, side).
  Divisor batch_tokens{};     ///< Of `key_ranges`.
  TokenRows matrix{};         ///< Its elements are aligned to their size.
  int64_t column_stride = 0;  ///< In bytes.
  int columns = 0;            ///< 0 if there is no matrix.

  FOVEAL_HD bool has_matrix() const { return columns > 0; }
  /// Whether it has a part that is read from memory. Kernels for the usual calls assume that it hasn't.
  FOVEAL_HD bool has_tensors() const { return key_ranges.present() | has_matrix(); }

  /// The matrix may hide more. A query past the request's last is harmless.
  FOVEAL_HD Range keys_of(const Request& request, int query) const {
    const Range keys = window.between(request, query, query);
    return key_ranges.present() ? keys.intersect(own_range(request, query)) : keys;
  }

  /// From the first to the last key that any of the queries sees.
  FOVEAL_HD Range keys_of_any(const Request& request, Range queries) const {
    const Range keys = window.between(request, queries.begin, queries.end - 1);
    if (!key_ranges.present()) [[likely]]
      return keys;
    Range hull{keys.end, 0};
    FOVEAL_ROLLED
    for (int query = queries.begin; query < queries.end; ++query) {
      const Range own = own_range(request, query);
      if (!own.empty()) hull = {lesser(hull.begin, own.begin), greater(hull.end, own.end)};
    }
    return keys.intersect(hull);
  }

  /// The keys that all of the queries see, with no bias: blocks inside need no mask.
  FOVEAL_HD Range keys_of_all(const Request& request, Range queries) const {
    Range keys = window.between(request, queries.end - 1, queries.begin);
    if (!has_tensors()) [[likely]]
      return keys;
    FOVEAL_ROLLED
    for (int query = queries.begin; query < queries.end && key_ranges.present(); ++query)
      keys = keys.intersect(own_range(request, query));
    return keys.intersect(before_matrix(request));
  }

  FOVEAL_HD Range before_matrix(const Request& request) const {
    return {0, greater(request.keys - columns, 0)};
  }

  /// Without a matrix, every bias is 0.
  FOVEAL_HD MatrixRow matrix_row(const Request& request, int query, int head) const {
    return {matrix.row(token_of(request, query), head) - (request.keys - columns) * column_stride,
            column_stride,
            {before_matrix(request).end, request.keys},
            matrix.type};
  }

 private:
  FOVEAL_HD static int token_of(const Request& request, int query) {
    return request.first_token + greater(lesser(query, request.queries - 1), 0);
  }

  FOVEAL_HD Range own_range(const Request& request, int query) const {
    const int token = token_of(request, query);
    const auto side = [&](int index) {
      const IndexEntry entry =
          key_ranges.fetch(batch_tokens.quotient(token), batch_tokens.remainder(token), index);
      return key_ranges.clamped(entry, 0, request.keys);
    };
    return {side(0), side(1)};
  }
};

}  // namespace foveal::core
