// Query -> the keys that it sees. Tile skipping, edge masks and the plan's costs all derive from this.
#pragma once

#include "core/batch.h"
#include "core/portable.h"

namespace foveal::core {

/// The query at position p sees the keys from p - left to p + right. Causal attention has right = 0.
struct Visibility {
  /// Beyond any position, and far from overflow.
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;

  FOVEAL_HD bool is_unbounded() const { return left == kUnbounded && right == kUnbounded; }

  FOVEAL_HD Range keys_of(const Request& request, int query) const { return between(request, query, query); }

  /// The keys that at least one of the queries sees. No other key may be read.
  FOVEAL_HD Range keys_of_any(const Request& request, Range queries) const {
    return between(request, queries.begin, queries.end - 1);
  }

  /// The keys that all of the queries see: blocks inside need no mask.
  FOVEAL_HD Range keys_of_all(const Request& request, Range queries) const {
    return between(request, queries.end - 1, queries.begin);
  }

  /// What `query` would see of endless keys, counted from key `origin` and cut off `reach` away from it.
  FOVEAL_HD Range window_of(const Request& request, int query, int origin, int reach) const {
    const int64_t position = request.q_offset + query - origin;
    return {clamp_to_int(position - left, -reach, reach), clamp_to_int(position + right + 1, -reach, reach)};
  }

 private:
  FOVEAL_HD Range between(const Request& request, int left_query, int right_query) const {
    const int begin = clamp_to_int(request.q_offset + left_query - left, 0, request.keys);
    return {begin, clamp_to_int(request.q_offset + right_query + right + 1, begin, request.keys)};
  }
};

}  // namespace foveal::core
