// The parts of a mask that follow from a query's position and one number for each request.
#pragma once

#include "core/arrays.h"
#include "core/batch.h"

namespace foveal::core {

/// A boolean or an integer for each request. Without `data`, none is set.
struct RequestFlags {
  const uint8_t* data = nullptr;
  int64_t stride = 0;  ///< In bytes.
  int bytes = 0;       ///< Of one flag: 1, 4 or 8.

  FOVEAL_HD bool present() const { return data != nullptr; }
  FOVEAL_HD bool operator()(int request) const {
    if (!present()) return false;
    const uint8_t* const flag = data + static_cast<uint32_t>(request) * stride;
    if (bytes == 1) return *flag != 0;
    return (load_aligned<uint32_t>(flag) | load_aligned<uint32_t>(flag + bytes - sizeof(uint32_t))) != 0;
  }
};

/// All that `KeyBounds` reads of a request.
struct RequestBounds {
  int start;
  int first_position;  ///< Of query 0, less a shard's rank.
  int least_end;       ///< 0 if the request is causal, else beyond all keys.

  FOVEAL_HD int position(int query) const { return lesser(first_position, kMaxInt - 1 - query) + query; }
};

/// Like a window's, these bounds never fall from one query to the next.
struct KeyBounds {
  static constexpr int kLongestChunk = 1 << 30;

  bool is_present = false;  ///< First, where a kernel finds it beside the rest of the mask.
  IndexArray starts{};      ///< The keys before a request's start are padding.
  RequestFlags is_causal{};
  bool has_chunks = false;
  Divisor chunk{};  ///< Chunks count from the start.
  /// If present, it replaces the others: key j is key `j * ranks + rank` of a causal request that has so
  /// many.
  IndexArray total_keys{};
  int rank = 0;
  Divisor ranks{};

  FOVEAL_HD RequestBounds of(const Request& request) const {
    if (total_keys.present()) {
      const int total = total_keys.clamped(total_keys.fetch(request.index), 0, kMaxInt);
      return {0, greater(total - rank, 0) - request.queries, 0};
    }
    return {starts.clamped(starts.fetch_or(0, true, request.index), 0, request.keys),
            clamp_to_int(request.q_offset, -request.queries, kMaxInt),
            is_causal(request.index) ? 0 : kMaxInt};
  }

  /// From the first key of one query to the last key of another. It may pass the request's end, or be
  /// reversed.
  FOVEAL_HD Range between(const RequestBounds& request, int left_query, int right_query) const {
    const int right = request.position(right_query);
    const int end = greater(right >= 0 ? ranks.quotient(right) + 1 : 0, request.least_end);
    if (!has_chunks) return {request.start, end};
    const int last_chunk = lesser(start_of_chunk(request, right), kMaxInt - chunk.value());
    return {start_of_chunk(request, request.position(left_query)),
            right >= request.start ? lesser(end, last_chunk + chunk.value()) : 0};
  }

 private:
  FOVEAL_HD int start_of_chunk(const RequestBounds& request, int position) const {
    return request.start + chunk.quotient(greater(position, request.start) - request.start) * chunk.value();
  }
};

}  // namespace foveal::core
