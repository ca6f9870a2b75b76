// The operations around attention, validated: merging, cache writes and reads, the dropout mask.
#pragma once

#include "core/arrays.h"
#include "core/dropout.h"
#include "core/kv_cache.h"

namespace foveal::core {

/// One attention result. Its statistics are fp32 "rows" of one element.
struct MergePart {
  TokenRows out;
  TokenRows lse;  ///< Or the rows' maxima, if there are sums.
  TokenRows sum;  ///< `data` is null if there are none.
};

struct MergeProblem {
  const MergePart* parts = nullptr;  ///< In host memory, whatever the device. At most `kMaxSplits`.
  int part_count = 0;
  int tokens = 0;
  int heads = 0;
  int value_dim = 0;
  bool base_two = false;  ///< Of the statistics read and written; the sink is always a natural log.
  Sinks sink;
  TokenRows out;
  float* lse = nullptr;  ///< Contiguous `[tokens, heads]`.
};

/// Copies between `rows` and the cache, in either direction.
struct CacheProblem {
  KvCache cache;
  TokenRows rows;    ///< fp32 or a 16-bit type.
  IndexArray slots;  ///< (batch, token), as in `TokenRows`.
  int tokens = 0;
  int heads = 1;
  HeadValues scale{1};  ///< Of a plain e4m3 cache, for each head: an element is its code times this.

  FOVEAL_HD int64_t slot(int token) const {
    return slots(rows.batch_tokens.quotient(token), rows.batch_tokens.remainder(token));
  }
  FOVEAL_HD Place place(int token) const { return cache.place_of_slot(slot(token)); }
  FOVEAL_HD bool copies_bytes() const { return !cache.is_packed() && cache.type == rows.type; }
};

/// Which of `owners` writers a slot belongs to. Slots at any regular step spread evenly.
FOVEAL_HD int slot_owner(int slot, int owners) {
  const uint32_t hash = static_cast<uint32_t>(slot) * 0x9E3779B9U;
  return static_cast<int>(uint64_t{hash} * static_cast<uint32_t>(owners) >> 32);
}

/// A window of the mask, written as contiguous bytes `[requests, heads, queries, keys]`; 1 is kept.
struct DropoutMaskProblem {
  Dropout dropout;
  Range requests;
  Range heads;
  Range queries;
  Range keys;
  uint8_t* mask = nullptr;
};

}  // namespace foveal::core
