// Appending to caches behind each request's keys, with rotary embedding. It prepares an attention call: that
// gets new queries and lengths. A request whose append can't be made stores nothing, and its queries are NaN.
#pragma once

#include "core/batch.h"

namespace foveal::core {

/// Which of some tensors' tokens each request has.
struct RequestTokens {
  IndexArray offsets;
  int tokens = 0;
  Divisor each;  ///< Without offsets.

  /// Empty, and reversed, if its offsets decrease or leave the tokens.
  FOVEAL_HD Range of(int request) const {
    const int begin = clamp_to_int(int64_t{request} * each.value(), 0, tokens);
    const IndexEntry first = offsets.fetch_or(begin, true, request);
    const IndexEntry end =
        offsets.fetch_or(clamp_to_int(int64_t{begin} + each.value(), 0, tokens), true, request + 1);
    const int64_t low = offsets.value(first);
    const int64_t high = offsets.value(end);
    const bool is_sound = (0 <= low) & (low <= high) & (high <= tokens);
    return is_sound ? Range{first.low, end.low} : Range{0, -1};
  }

  /// The only request that may have this token.
  FOVEAL_HD int owner(int token, int requests) const {
    if (!offsets.present()) return each.quotient(token);
    Range candidates{0, requests};
    FOVEAL_ROLLED
    while (candidates.size() > 1) {
      const int middle = candidates.begin + candidates.size() / 2;
      (offsets(middle) <= token ? candidates.begin : candidates.end) = middle;
    }
    return candidates.begin;
  }

  /// Whether `owner` finds it for all its tokens. Another request's offsets may mislead that.
  FOVEAL_HD bool is_owner(int request, Range own, int requests) const {
    bool is_found = own.size() >= 0;
    FOVEAL_ROLLED
    for (int end = 0; end < 2 && offsets.present() && !own.empty(); ++end)
      is_found &= owner(end == 0 ? own.begin : own.end - 1, requests) == request;
    return is_found;
  }
};

/// Cosines and sines, whose tokens are positions. A row turns its first `2 * pairs` columns.
struct Rotary {
  TokenRows cos;
  TokenRows sin;
  int positions = 0;
  int pairs = 0;                 ///< 0 is no rotation.
  bool is_interleaved = false;   ///< Whether a pair's columns adjoin. Else they lie `pairs` apart.
  bool queries_advance = false;  ///< Else all of a request's have its first position.
  IndexArray first_positions;    ///< By default a request's length.

  FOVEAL_HD static void turn(float& x, float& y, float cos, float sin) {
    const float turned = x * cos - y * sin;
    y = x * sin + y * cos;
    x = turned;
  }
};

enum class AppendFault : uint8_t { kNone, kMissingRow, kBadOffsets, kNoRoom, kNoPosition };

/// What becomes of one request.
struct Appending {
  Range queries;
  Range new_keys;
  int old_keys = 0;
  int keys = 0;
  int cache_row = 0;  ///< Negative for a request that pads the batch.
  int64_t first_position = 0;
  AppendFault fault = AppendFault::kNone;

  FOVEAL_HD bool is_made() const { return cache_row >= 0 && fault == AppendFault::kNone; }
};

/// Rows of one tensor, and where they go.
struct AppendedRows {
  TokenRows from;
  KvCache cache;   ///< Unless they are the queries.
  int tokens = 0;  ///< 0 leaves them out.
  int heads = 0;
  int width = 0;
  int pairs = 0;  ///< That are turned.
};

/// What to do with the rows of one token.
struct TokenMove {
  uint8_t* to = nullptr;  ///< Its first head's row, or null for nowhere.
  int64_t head_stride = 0;
  DType type = DType::kBFloat16;
  int position = -1;  ///< In the rotary tables, if it is turned.
  bool is_spoilt = false;
};

struct AppendProblem {
  enum Part : uint8_t { kValues, kKeys, kQueries, kParts };

  /// Before the append, and with a table only if the caller has one. Without `seqlens_k`, each request has
  /// `key_count` keys.
  Batch batch;
  int64_t key_count = 0;
  IndexArray cache_rows;
  RequestTokens queries;
  RequestTokens new_keys;
  Rotary rotary;
  TokenRows new_q;
  int32_t* lengths = nullptr;
  int32_t* safe_rows = nullptr;  ///< Each exists, or is negative.
  AppendedRows parts[kParts];

  FOVEAL_HD int owner(int part, int token) const {
    return (part == kQueries ? queries : new_keys).owner(token, batch.requests);
  }

  FOVEAL_HD Appending appending(int index) const {
    const IndexEntry length_entry = batch.seqlens_k.fetch_or(0, true, index);
    const IndexEntry row_entry = cache_rows.fetch_or(index, true, index);
    const IndexEntry position_entry = rotary.first_positions.fetch_or(0, true, index);
    Appending own{.queries = queries.of(index), .new_keys = new_keys.of(index), .cache_row = -1};
    const int64_t length = batch.seqlens_k.present() ? batch.seqlens_k.value(length_entry) : key_count;
    const int64_t row = cache_rows.value(row_entry);
    own.first_position =
        rotary.first_positions.present() ? rotary.first_positions.value(position_entry) : length;
    if (length < 0 || row < 0) return own;

    own.old_keys = clamp_to_int(length, 0, batch.max_keys);
    const int added = greater(own.new_keys.size(), 0);
    const int turned = greater(added, lesser(own.queries.size(), rotary.queries_advance ? kMaxInt : 1));
    if (batch.has_cache_rows && row >= batch.cache_row_count) {
      own.fault = AppendFault::kMissingRow;
    } else if (!new_keys.is_owner(index, own.new_keys, batch.requests)) {
      own.fault = AppendFault::kBadOffsets;
    } else if (length > batch.max_keys - added) {
      own.fault = AppendFault::kNoRoom;
    } else if (rotary.pairs > 0 && turned > 0 &&
               (own.first_position < 0 || own.first_position > rotary.positions - turned)) {
      own.fault = AppendFault::kNoPosition;
    }
    // A NaN query gives NaN only if it sees a key.
    const int more = own.fault == AppendFault::kNone ? added : greater(added, own.queries.size());
    own.keys = own.old_keys + lesser(more, batch.max_keys - own.old_keys);
    own.cache_row = own.fault == AppendFault::kMissingRow ? 0 : static_cast<int>(row);
    return own;
  }

  FOVEAL_HD void store_request(int index, const Appending& own) const {
    lengths[index] = own.keys;
    safe_rows[index] = own.cache_row;
  }

  /// `own` is of the token's `owner`.
  FOVEAL_HD TokenMove move_of(int part, int token, const Appending& own) const {
    const Range range = part == kQueries ? own.queries : own.new_keys;
    const bool is_made = own.is_made() && range.contains(token);
    const int within = part != kQueries || rotary.queries_advance ? token - range.begin : 0;
    const int position =
        is_made && parts[part].pairs > 0 ? static_cast<int>(own.first_position) + within : -1;
    if (part == kQueries)
      return {new_q.row(token, 0), new_q.head_stride, new_q.type, position, own.fault != AppendFault::kNone};
    const KvCache& cache = parts[part].cache;
    const Place place =
        is_made ? batch.place(cache, {.index = own.cache_row}, own.old_keys + within) : Place{};
    return {place.exists() ? cache.row(place) : nullptr, cache.head_stride, cache.type, position};
  }
};

}  // namespace foveal::core
