// What can be said about one kernel's part of a plan from shapes alone: its workers and its capacity.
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

/// Workers form teams. A team's members get the same list, each for its own row tile or KV head,
/// so that they read the same pages at the same time.
struct PartLayout {
  Tiling tiling;
  Schedule schedule = Schedule::kPersistent;
  SplitRule rule;
  int row_members = 1;
  int head_members = 1;
  int teams = 1;
  /// A unit is what a team takes at once: a tile, or a fixed piece of one, for each member.
  int unit_capacity = 0;
  int merge_capacity = 0;
  int partial_capacity = 0;  ///< In rows, without the slots for legs.
  int slot_rows = 0;         ///< 0 if no run can have several legs.
  EvenShares even;           ///< All 0 if a planner must run.

  bool is_even() const { return even.share > 0; }
  FOVEAL_HD int members() const { return row_members * head_members; }
  FOVEAL_HD int workers() const { return teams * members(); }
  /// Each cut between two teams can add one item.
  FOVEAL_HD int items_per_member() const { return unit_capacity + teams; }
  FOVEAL_HD bool has_fixed_pieces() const {
    return rule.splitting != Splitting::kByCost && merge_capacity > 0;
  }
  int64_t leg_rows() const;
  EvenDeal even_deal() const;

  friend bool operator==(const PartLayout&, const PartLayout&) = default;
};

/// The floats and the bytes of a partial result's row.
int partial_stride(const AttentionProblem& problem);
int64_t partial_row_bytes(int stride);

/// Which of a call's requests a kernel may get.
enum class Requests : uint8_t { kAll, kThin, kAllOrWide };

/// Reads no length. Throws `ValueError` past the limit on work items.
PartLayout lay_out_part(const AttentionProblem& problem, const Tiling& tiling, const PlanOptions& options,
                        Requests requests);

}  // namespace foveal::core
