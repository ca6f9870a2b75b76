// What the planner is given, and the scratch memory in which it works.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/plan_layout.h"

namespace foveal::core {

/// Ranking compares each band of rows with all others.
inline constexpr int kMostRankedBands = 256;

FOVEAL_HD int ceil_quotient(const Divisor& divisor, int count) {
  return count > 0 ? divisor.quotient(count - 1) + 1 : 0;
}

/// Whether the short planner will do. It counts in 32 bits, and knows no fixed pieces, and of the mask only
/// its window.
inline bool is_usual_to_plan(const AttentionProblem& problem, const PlanLayout& layout) {
  return !problem.mask.narrows_window() &&
         std::all_of(layout.parts, layout.parts + layout.part_count, [&](const PartLayout& part) {
           const int64_t most_cost =
               int64_t{ceil_div(problem.batch.max_keys, part.tiling.key_block)} + part.tiling.item_cost;
           return !part.has_fixed_pieces() &&
                  (most_cost + layout.requests) * (part.unit_capacity + int64_t{problem.kv_heads}) < kMaxInt;
         });
}

/// One kernel's part, with whatever the host can work out beforehand.
struct PartTask : PartLayout {
  WorkList* lists = nullptr;
  WorkItem* items = nullptr;
  int first_partial_row = 0;
  Divisor by_teams;
  Divisor by_row_members;
  Divisor by_head_members;
  Divisor by_band;  ///< The rows of a unit.
  Divisor by_block;

  /// Where those of so many `units` that are dealt to `team` start in the line.
  FOVEAL_HD int deal_start(int units, int team) const {
    return team * by_teams.quotient(units) + lesser(team, by_teams.remainder(units));
  }
};

struct PlannerTask {
  PlanHeader* header = nullptr;
  RequestMark* marks = nullptr;
  MergeItem* merges = nullptr;
  uint64_t stamp;
  int requests;
  int most_units = 0;
  int most_teams = 0;
  int merge_capacity;
  int part_count;
  ThinRule thin;
  int most_counted_keys;  ///< Of one request, so that no sum over them all overflows.
  PartTask parts[PlanLayout::kMostParts];

  PlannerTask(const PlanLayout& layout, void* plan_memory, uint64_t plan_stamp)
      : stamp(plan_stamp),
        requests(layout.requests),
        merge_capacity(layout.merge_capacity()),
        part_count(layout.part_count),
        thin(layout.thin),
        most_counted_keys(kMaxInt / std::max(layout.requests, 1)) {
    for (int index = 0; index < part_count; ++index) {
      const PartLayout& part = layout.parts[index];
      const PlanView view = layout.view(plan_memory, stamp, index);
      header = view.header;
      marks = view.marks;
      merges = view.merges;
      most_units = std::max(most_units, part.unit_capacity);
      most_teams = std::max(most_teams, part.teams);
      parts[index] = {part,
                      view.lists,
                      view.items,
                      index == 0 ? 0 : layout.parts[0].partial_capacity,
                      Divisor(part.teams),
                      Divisor(part.row_members),
                      Divisor(part.head_members),
                      Divisor(part.tiling.tile_rows * part.row_members),
                      Divisor(part.tiling.key_block)};
    }
  }
};

/// Where a team starts: `block` blocks into the unit at `position` of the line.
struct alignas(8) Cut {
  int position;
  int block;
};

struct alignas(8) Unit {
  Range keys;
  int request;
  int first_row;
  int16_t first_head;
  int16_t piece;
  int deal_end;  ///< Where the units that were dealt to its team end in the line.
};

/// Of any team, for each way of cutting the line.
struct LongestLoads {
  int as_dealt;
  int between_units;
  int anywhere;
};

/// What the planner's threads add up together.
struct alignas(16) Tally {
  int merge_count;
  int merge_rows;
  int long_rows;
  int thin_keys;
  int wide_keys;
  int shared_keys[PlanLayout::kMostParts];  ///< Of the requests with several bands.
  LongestLoads longest[PlanLayout::kMostParts];
};

template <bool kUsual>
struct PlannerScratch {
  using Count = std::conditional_t<kUsual, int, int64_t>;

  Tally* tally;
  RequestMark* lengths;  ///< Of each request, if usual.
  Unit* units;           ///< At each position of the line.
  Unit* bands;           ///< The first head's unit of each, if they are ranked.
  int* longest_bands;    ///< Their indices, in that order.
  Cut* cuts;
  Count* cost_before;    ///< Each position of the line.
  Count* first_team;     ///< Of each position, if there are fewer than teams.
  Count* first_unit;     ///< Of each request.
  Count* first_partial;  ///< Of each request, in rows, if not usual.

  FOVEAL_HD PlannerScratch(const PlannerTask& task, void* memory)
      : tally(static_cast<Tally*>(memory)),
        lengths(reinterpret_cast<RequestMark*>(tally + 1)),
        units(reinterpret_cast<Unit*>(lengths + (kUsual ? task.requests : 0))),
        bands(units + task.most_units),
        longest_bands(reinterpret_cast<int*>(bands + kMostRankedBands)),
        cuts(reinterpret_cast<Cut*>(longest_bands + kMostRankedBands)),
        cost_before(reinterpret_cast<Count*>(cuts + task.most_teams + 1)),
        first_team(cost_before + task.most_units + 1),
        first_unit(first_team + task.most_teams + 1),
        first_partial(first_unit + task.requests + 1) {}

  /// Enough for the usual planner too.
  static size_t bytes(const PlanLayout& layout) {
    const auto most = [&](int PartLayout::*count) {
      return static_cast<size_t>(std::max(layout.parts[0].*count, layout.parts[1].*count)) + 1;
    };
    return round_up<size_t>(
        sizeof(Tally) + kMostRankedBands * (sizeof(Unit) + sizeof(int)) +
            most(&PartLayout::unit_capacity) * (sizeof(Unit) + sizeof(Count)) +
            most(&PartLayout::teams) * (sizeof(Cut) + sizeof(Count)) +
            (static_cast<size_t>(layout.requests) + 1) * (sizeof(RequestMark) + sizeof(int)),
        16);
  }
};

}  // namespace foveal::core
