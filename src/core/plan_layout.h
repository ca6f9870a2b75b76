// What can be said about a plan from shapes alone: its parts, and the bytes that it needs.
#pragma once

#include <span>

#include "core/part_layout.h"

namespace foveal::core {

/// A request is thin if its rows fit one tile of a second kernel, which runs after the first.
struct ThinRule {
  int most_rows = 0;
  /// The second kernel gets the thin requests only if they have so many times the work of the wide ones. At 0
  /// it always does.
  int least_key_ratio = 0;

  friend bool operator==(const ThinRule&, const ThinRule&) = default;
};

/// Each kernel has a part: its workers' lists and their items. All parts share the marks and the merges.
/// A kernel that deals for itself has no part, and its plan only notes the requests.
struct PlanLayout {
  static constexpr int kMostParts = 2;

  PartLayout parts[kMostParts];
  int part_count = 0;
  ThinRule thin;
  int requests = 0;
  int partial_stride = 0;
  bool has_marks = false;  ///< Whether a request can change so that its items no longer hold.

  bool is_even() const { return parts[0].is_even(); }
  FOVEAL_HD int merge_capacity() const { return parts[0].merge_capacity + parts[1].merge_capacity; }

  /// The plan's own memory, the planner's scratch included. Both kinds of memory are aligned to 16 bytes.
  size_t plan_bytes() const;
  /// `stamp` tells this plan from whatever its memory held before. 0 is for a plan that serves only the call
  /// that writes it.
  PlanView view(void* plan_memory, uint64_t stamp, int part = 0) const;
  /// The planner's scratch, or the noted requests.
  void* tail(void* plan_memory) const;

  /// The memory that each run of the plan needs.
  size_t partial_bytes() const;
  Partials partials(void* workspace, int part = 0) const;

  friend bool operator==(const PlanLayout&, const PlanLayout&) = default;
};

/// For no kernel, one, or a wide and a thin one. Reads no length. Throws `ValueError` past the limit on
/// items.
PlanLayout lay_out_plan(const AttentionProblem& problem, std::span<const Tiling> tilings,
                        const PlanOptions& options, ThinRule thin = {});

/// Writes the plan on the calling thread.
void plan_on_host(const AttentionProblem& problem, const PlanLayout& layout, void* plan_memory,
                  uint64_t stamp);

}  // namespace foveal::core
