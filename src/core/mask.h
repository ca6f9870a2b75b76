// Which keys a query sees. Tile skipping, edge masks and the plan's costs all derive from this.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"
#include "core/key_bounds.h"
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
};

/// One row of the caller's matrix, which lies over a request's last keys.
struct MatrixRow {
  const uint8_t* of_key_zero;  ///< Where its element would be.
  int64_t stride;
  Range keys;
  DType type;

  /// What is added to the key's score, in natural units: -inf hides it.
  FOVEAL_HD float bias(int key) const {
    if (type != DType::kBool) return float_bias(key);
    return keys.contains(key) && of_key_zero[key * stride] == 0 ? -kInfinity : 0;
  }

  /// Without a branch, so that several loads are in flight together.
  FOVEAL_HD float float_bias(int key) const {
    const uint8_t* const element = of_key_zero + key * stride;
    uint32_t bits = 0;
    if (keys.contains(key) & (type == DType::kFloat32)) bits = load_aligned<uint32_t>(element);
    if (keys.contains(key) & (type != DType::kFloat32)) bits = load_aligned<uint16_t>(element);
    const float wide = bit_cast<float>(type == DType::kBFloat16 ? bits << 16 : bits);
    return type == DType::kFloat16 ? from_fp16(static_cast<uint16_t>(bits)) : wide;
  }

  FOVEAL_HD bool keeps_any(Range among) const {
    if (among.begin < keys.begin) return !among.empty();
    FOVEAL_ROLLED
    for (int key = among.begin; key < among.end; ++key) {
      if (bias(key) != -kInfinity) return true;
    }
    return false;
  }
};

/// The parts of a mask that some code is compiled for, so that the kernels for the usual calls stay short.
/// Up to `kBiases`, each includes those before it.
enum class Masking : uint8_t {
  kNone = 0,  ///< For sparse calls, and for code that is told what its rows see.
  kWindow = 0b1,
  kRanges = 0b11,
  kBooleans = 0b111,
  kBiases = 0b1111,
  kBounds = 0b10001,
  kAll = 0b11111,
};

FOVEAL_HD constexpr Masking operator|(Masking a, Masking b) {
  return static_cast<Masking>(static_cast<int>(a) | static_cast<int>(b));
}
FOVEAL_HD constexpr Masking without_bounds(Masking masking) {
  return static_cast<Masking>(static_cast<int>(masking) & static_cast<int>(Masking::kBiases));
}
FOVEAL_HD constexpr bool includes(Masking whole, Masking part) { return (whole | part) == whole; }

/// A key is visible if the window, the bounds, the query's range and the matrix all allow it.
struct Mask {
  SlidingWindow window;
  IndexArray key_ranges{};    ///< Indexed as (batch, token, side).
  Divisor batch_tokens{};     ///< Of `key_ranges`.
  TokenRows matrix{};         ///< Its elements are aligned to their size.
  int64_t column_stride = 0;  ///< In bytes.
  int columns = 0;            ///< 0 if there is no matrix.
  KeyBounds bounds{};

  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD bool has_bounds() const {
    return includes(kMasking, Masking::kBounds) && bounds.is_present;
  }
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD bool has_ranges() const {
    return includes(kMasking, Masking::kRanges) && key_ranges.present();
  }
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD bool has_matrix() const {
    return includes(kMasking, Masking::kBooleans) && columns > 0;
  }
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD bool has_biases() const {
    return includes(kMasking, Masking::kBiases) && has_matrix() && matrix.type != DType::kBool;
  }
  /// Whether a query's keys may be fewer than the window's.
  FOVEAL_HD bool narrows_window() const { return has_ranges() || has_bounds(); }
  FOVEAL_HD bool is_only_window() const { return !narrows_window() && !has_matrix(); }

  /// From the first key of one query to the last key of another, by the window and the bounds.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Range between(const Request& request, int left_query, int right_query) const {
    if (kMasking == Masking::kNone) return {0, request.keys};
    const Range keys = window.between(request, left_query, right_query);
    if (!has_bounds<kMasking>()) [[likely]]
      return keys;
    return keys.intersect(bounds.between(bounds.of(request), left_query, right_query));
  }

  /// The matrix may hide more. A query past the request's last is harmless.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Range keys_of(const Request& request, int query) const {
    const Range keys = between<kMasking>(request, query, query);
    return has_ranges<kMasking>() ? keys.intersect(range_at(range_of(request, query), request)) : keys;
  }

  /// What is the same for all of a request's queries.
  struct RequestPart {
    const uint8_t* first_pair;  ///< Of `key_ranges`.
    int begin;                  ///< Of the first query's window, before it is cut to the keys.
    int end;
    RequestBounds bounds;
  };

  /// Sets only what a mask of `kMasking` has.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD void find_part(const Request& request, RequestPart& part) const {
    part.begin = clamp_to_int(request.q_offset - window.left, -request.queries, request.keys);
    part.end = clamp_to_int(request.q_offset + window.right + 1, -request.queries, request.keys);
    if (includes(kMasking, Masking::kRanges)) part.first_pair = range_of(request, 0);
    if (has_bounds<kMasking>()) part.bounds = bounds.of(request);
  }

  /// Like `keys_of` in a fraction of the instructions, once it is intersected with keys of the request.
  FOVEAL_HD Range keys_by(const RequestPart& part, const Request& request, int query) const {
    Range keys{lesser(part.begin, kMaxInt - query) + query, lesser(part.end, kMaxInt - query) + query};
    const bool is_bounded = has_bounds();
    const bool is_ranged = has_ranges();
    if (!(is_bounded | is_ranged)) [[likely]]
      return keys;
    if (is_bounded) keys = keys.intersect(bounds.between(part.bounds, query, query));
    if (!is_ranged) return keys;
    return keys.intersect(
        range_at(part.first_pair + static_cast<uint32_t>(query) * key_ranges.strides[1], request));
  }

  /// From the first to the last key that any of the queries sees.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Range keys_of_any(const Request& request, Range queries) const {
    const Range keys = between<kMasking>(request, queries.begin, queries.end - 1);
    if (!has_ranges<kMasking>()) [[likely]]
      return keys;
    Range hull{keys.end, 0};
    for_each_range(request, queries, [&](Range own) {
      if (!own.empty()) hull = {lesser(hull.begin, own.begin), greater(hull.end, own.end)};
    });
    return keys.intersect(hull);
  }

  /// The keys that all of the queries see, with no bias: blocks inside need no mask.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD Range keys_of_all(const Request& request, Range queries) const {
    Range keys = between<kMasking>(request, queries.end - 1, queries.begin);
    if (has_ranges<kMasking>()) [[unlikely]]
      for_each_range(request, queries, [&](Range own) { keys = keys.intersect(own); });
    return has_matrix<kMasking>() ? keys.intersect(before_matrix(request)) : keys;
  }

  FOVEAL_HD Range before_matrix(const Request& request) const {
    return {0, greater(request.keys - columns, 0)};
  }

  /// Without a matrix, every bias is 0.
  template <Masking kMasking = Masking::kAll>
  FOVEAL_HD MatrixRow matrix_row(const Request& request, int query, int head) const {
    return {matrix.row(token_of(request, query), head) - (request.keys - columns) * column_stride,
            column_stride,
            {before_matrix(request).end, request.keys},
            includes(kMasking, Masking::kBiases) ? matrix.type : DType::kBool};
  }

 private:
  FOVEAL_HD static int token_of(const Request& request, int query) {
    return request.first_token + greater(lesser(query, request.queries - 1), 0);
  }

  FOVEAL_HD const uint8_t* range_of(const Request& request, int query) const {
    const int token = token_of(request, query);
    return key_ranges.address(batch_tokens.quotient(token), batch_tokens.remainder(token));
  }

  FOVEAL_HD Range range_at(const uint8_t* pair, const Request& request) const {
    return {key_ranges.clamped(key_ranges.fetch_at(pair), 0, request.keys),
            key_ranges.clamped(key_ranges.fetch_at(pair + key_ranges.strides[2]), 0, request.keys)};
  }

  /// A request's tokens lie in one batch.
  template <class Visitor>
  FOVEAL_HD void for_each_range(const Request& request, Range queries, const Visitor& visit) const {
    const uint8_t* pair = range_of(request, queries.begin);
    FOVEAL_ROLLED
    for (int left = lesser(queries.end, request.queries) - queries.begin; left > 0;
         --left, pair += key_ranges.strides[1])
      visit(range_at(pair, request));
  }
};

}  // namespace foveal::core
