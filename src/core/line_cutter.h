// Where the planner's line of units is cut among the teams: as they were dealt, between any two units, or
// inside their keys.
#pragma once

#include "core/planner_task.h"

namespace foveal::core {

/// The last index in [0, count) at which `holds` is true; it is true at 0, and once false it stays so.
template <class Predicate>
FOVEAL_HD int last_where(int count, const Predicate& holds) {
  unsigned low = 0;
  FOVEAL_ROLLED
  for (auto left = static_cast<unsigned>(count); left > 1; left -= left / 2) {
    if (holds(static_cast<int>(low + left / 2))) low += left / 2;
  }
  return static_cast<int>(low);
}

/// Within two units of the last place, which spares a GPU its routine for exact division.
FOVEAL_HD float rough_quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

/// Turns the scratch's `cost_before` into its `cuts`. `longest` starts as zeros.
template <bool kUsual, class Executor>
class LineCutter {
 public:
  FOVEAL_HD LineCutter(const PartTask& part, const PlannerScratch<kUsual>& scratch, int units,
                       LongestLoads& longest)
      : part_(part), tiling_(part.tiling), scratch_(scratch), units_(units), longest_(longest) {}

  FOVEAL_HD void run() const {
    Cut* const cuts = scratch_.cuts;
    Cutting cutting = Cutting::kAsDealt;
    if (part_.schedule != Schedule::kGrid) {
      int size = 0;
      int active = part_.teams;
      if (units_ < part_.teams) {
        const int share = least_share();
        size = give_units_own_teams(share);
        active = lesser(greater(shares_in(scratch_.cost_before[units_], share), units_), active);
      }
      Executor::for_each(part_.teams + 1, [&](int team) {
        cuts[team] = size > 0 ? cut_by_size(team, size) : cut_by_cost(team, active);
      });
      cutting = best_cutting(size > 0);
    }
    if (cutting == Cutting::kAnywhere) return;
    Executor::for_each(part_.teams + 1, [&](int team) {
      cuts[team] = cutting == Cutting::kAsDealt ? as_dealt(team) : nearest_end(cuts[team]);
    });
  }

 private:
  using Count = typename PlannerScratch<kUsual>::Count;

  enum class Cutting : uint8_t { kAsDealt, kBetweenUnits, kAnywhere };

  FOVEAL_HD bool cuts_by_cost() const { return part_.rule.splitting == Splitting::kByCost; }
  FOVEAL_HD Cut as_dealt(int team) const { return {part_.deal_start(units_, team), 0}; }

  FOVEAL_HD Count load(Cut begin, Cut end) const {
    return scratch_.cost_before[end.position] - scratch_.cost_before[begin.position] + end.block -
           begin.block + (end.block > 0 ? tiling_.item_cost : 0);
  }

  FOVEAL_HD int blocks_at(int position) const {
    return static_cast<int>(scratch_.cost_before[position + 1] - scratch_.cost_before[position]) -
           tiling_.item_cost;
  }

  FOVEAL_HD static int shares_in(Count amount, int share) {
    return static_cast<int>((static_cast<unsigned>(lesser<Count>(amount, kMaxInt)) + share - 1) / share);
  }

  /// The blocks for which a team is worth starting.
  FOVEAL_HD int least_share() const {
    const auto blocks = static_cast<int>(
        lesser<Count>(scratch_.cost_before[units_] - Count{units_} * tiling_.item_cost, kMaxInt));
    const auto in_few_pieces = static_cast<int>(
        rough_quotient(static_cast<float>(blocks) + 0.5F, static_cast<float>(units_) * kFewPieces));
    return greater(ceil_quotient(part_.by_teams, blocks),
                   lesser(greater(in_few_pieces, 1), tiling_.least_piece));
  }

  /// Parts of two units take a team longer than one more block would. So if the teams suffice, each unit gets
  /// its own. Returns the size of their pieces, or 0.
  FOVEAL_HD int give_units_own_teams(int share) const {
    if (!cuts_by_cost() || units_ > part_.teams / 2) return 0;
    Count* const first_team = scratch_.first_team;
    FOVEAL_ROLLED
    for (int size = share; size <= share + 1; ++size) {
      Executor::for_each(units_, [&](int position) {
        first_team[position] = greater(shares_in(blocks_at(position), size), 1);
      });
      Executor::sum_before(first_team, units_);
      if (first_team[units_] <= part_.teams) return size;
    }
    return 0;
  }

  FOVEAL_HD Cut cut_by_size(int team, int size) const {
    const Count* const first_team = scratch_.first_team;
    const int position = last_where(units_ + 1, [&](int i) { return first_team[i] <= team; });
    return {position, position < units_ ? static_cast<int>(team - first_team[position]) * size : 0};
  }

  /// After `team` of `active` equal shares. A unit's own cost lies before its blocks, so one team bears it.
  FOVEAL_HD Cut cut_by_cost(int team, int active) const {
    const Count* const cost_before = scratch_.cost_before;
    const Count total = cost_before[units_];
    if (team >= active) return {units_, 0};
    const int64_t target = int64_t{total} * team;  // Like the costs below, times `active`.
    const int position =
        last_where(units_, [&](int i) { return int64_t{cost_before[i]} * active <= target; });
    const int blocks = blocks_at(position);
    const float into = rough_quotient(static_cast<float>(target - int64_t{cost_before[position]} * active),
                                      static_cast<float>(active));
    const int block = static_cast<int>(rintf(into)) - tiling_.item_cost;
    const float share = rough_quotient(static_cast<float>(total), static_cast<float>(active));
    const auto sliver = static_cast<int>(fmaxf(fminf(share / 16, static_cast<float>(tiling_.longest_sliver)),
                                               share * 0.01F * static_cast<float>(tiling_.sliver_percent)));
    if (sliver < block && block < blocks - sliver) return {position, block};
    return {block < blocks - block ? position : position + 1, 0};
  }

  FOVEAL_HD Cut nearest_end(Cut cut) const {
    const bool is_late = cut.block > 0 && cut.block >= blocks_at(cut.position) - cut.block;
    return {cut.position + (is_late ? 1 : 0), 0};
  }

  /// The way that ends first, with its merges.
  FOVEAL_HD Cutting best_cutting(bool has_own_teams) const {
    Executor::for_each(part_.teams, [&](int team) {
      const auto saturated = [](Count cost) { return static_cast<int>(lesser<Count>(cost, kMaxInt)); };
      const Cut begin = scratch_.cuts[team];
      const Cut end = scratch_.cuts[team + 1];
      Executor::raise(longest_.as_dealt, saturated(load(as_dealt(team), as_dealt(team + 1))));
      Executor::raise(longest_.between_units, saturated(load(nearest_end(begin), nearest_end(end))));
      Executor::raise(longest_.anywhere, saturated(load(begin, end)));
    });
    // Teams that have one piece each leave half as many partial results.
    const int cost = has_own_teams ? (tiling_.cut_cost + 1) >> 1 : tiling_.cut_cost;
    const bool splits = cuts_by_cost() && longest_.between_units - longest_.anywhere > cost;
    const int least = splits ? longest_.anywhere + cost : longest_.between_units;
    const int slack_percent = cuts_by_cost() ? tiling_.slack_percent : 0;
    if (int64_t{longest_.as_dealt - least} * 100 <= int64_t{least} * slack_percent) return Cutting::kAsDealt;
    return splits ? Cutting::kAnywhere : Cutting::kBetweenUnits;
  }

  const PartTask& part_;
  const Tiling& tiling_;
  const PlannerScratch<kUsual>& scratch_;
  int units_;
  LongestLoads& longest_;
};

}  // namespace foveal::core
