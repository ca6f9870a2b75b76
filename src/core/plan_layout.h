// What can be said about a plan from shapes alone: its workers, its capacity and the bytes that it needs.
#pragma once

#include "core/attention_problem.h"
#include "core/plan.h"
#include "core/tiling.h"
#include "foveal/types.h"

namespace foveal::core {

/// The caller's choices; 0 leaves one to the planner.
struct PlanOptions {
  Schedule schedule = Schedule::kAuto;
  int splits = 0;
  int split_size = 0;
};

/// What an `EvenDeal` needs beyond its layout.
struct EvenShares {
  int kv_heads = 0;
  int rows = 0;
  int first_key = 0;
  int rounds = 0;
  int line_units = 0;
  int unit_blocks = 0;
  int share = 0;

  friend bool operator==(const EvenShares&, const EvenShares&) = default;
};

/// Workers form teams. A team's members (lanes) get the same list, each for its own row tile or KV head,
/// so that they read the same pages at the same time.
struct PlanLayout {
  Tiling tiling;
  Schedule schedule = Schedule::kPersistent;
  SplitRule rule;
  int row_lanes = 1;
  int head_lanes = 1;
  int teams = 1;
  int requests = 0;
  int unit_capacity =
      0;  ///< A unit is what a team takes at once: a tile, or a fixed piece of one, for each lane.
  int merge_capacity = 0;
  int partial_capacity = 0;  ///< In rows, without the slots for legs.
  int partial_stride = 0;
  int slot_rows = 0;       ///< 0 if no run can have several legs.
  bool has_marks = false;  ///< Whether a request can change so that its items no longer hold.
  EvenShares even;         ///< All 0 if a planner must run.

  bool is_even() const { return even.share > 0; }
  FOVEAL_HD int lanes() const { return row_lanes * head_lanes; }
  FOVEAL_HD int workers() const { return teams * lanes(); }
  /// Each cut between two teams can add one item.
  FOVEAL_HD int items_per_lane() const { return unit_capacity + teams; }

  /// The plan's own memory, the planner's scratch included. Both kinds of memory are aligned to 16 bytes.
  size_t plan_bytes() const;
  /// `stamp` tells this plan from whatever its memory held before. 0 is for a plan that serves only the call
  /// that writes it.
  PlanView view(void* plan_memory, uint64_t stamp) const;
  size_t planner_scratch_bytes() const;
  void* planner_scratch(const PlanView& plan) const;

  /// The memory that each run of the plan needs.
  size_t partial_bytes() const;
  Partials partials(void* workspace) const;

  friend bool operator==(const PlanLayout&, const PlanLayout&) = default;
};

/// Reads no length. Throws `ValueError` past the limit on work items.
PlanLayout lay_out_plan(const AttentionProblem& problem, const Tiling& tiling, const PlanOptions& options);

/// Writes the plan on the calling thread.
void plan_on_host(const AttentionProblem& problem, const PlanLayout& layout, const PlanView& plan);

}  // namespace foveal::core
