// Neighbouring tokens list much the same rows. A pass over their lists turns a sparse call into two: groups
// of tokens that walk the union of their lists, and the tokens of groups for which that doesn't pay.
#pragma once

#include "core/attention_problem.h"

namespace foveal::core {

/// Where each group's union of one kind of list goes.
struct Unions {
  SharedEntry* entries = nullptr;  ///< `[groups, capacity]`.
  int* lengths = nullptr;
  int capacity = 0;
};

struct ListSharing {
  /// Of a group, with each list rounded up to `kListStep`: the pass keeps them in registers.
  static constexpr int kMostEntries = 16384;
  static constexpr int kListStep = 512;
  /// The most slots that a cache may have.
  static constexpr int kMostSlots = (1 << SharedEntry::kSlotBits) - 1;
  /// That the pass needs.
  static constexpr int kSharedBytes = 89 * 1024;

  int group_tokens = 0;
  int groups = 0;
  int least_keys = 1;  ///< See `AttentionKernel::least_shared_keys`.
  float key_cost = 1;  ///< See `AttentionKernel::shared_key_cost`.
  Unions unions[2];    ///< Of `lists` and `extra_lists`.
  // The `token_counts` of the two problems.
  uint8_t* shared_tokens = nullptr;
  uint8_t* lone_tokens = nullptr;
};

}  // namespace foveal::core
