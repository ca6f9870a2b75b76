// Which team each unit is dealt to, before any cut moves.
//
//   in pairs, as they come      0 1 2 3 4 5 6 7 8  ->  [0 1 6] [2 3 7] [4 5 8]
//   by rank, from the longest   0 1 2 3 4 5 6 7    ->  [2 3 6] [1 4 7] [0 5]
//
// Pairs make neighbouring tiles run at the same time, so they share keys in L2. A pair is a late and an early
// band of rows, so under a causal mask all pairs of a request cost the same and the teams stay in step. With
// only a few units each, the teams would still end far apart, so those go by rank.
#pragma once

#include "core/planner_task.h"

namespace foveal::core {

/// With more units for each team, pairs are as even. They are so sooner if each request is a single band.
inline constexpr int kMostRankedRounds = 16;
inline constexpr int kMostRankedRoundsOfSingleBands = 4;

struct Seat {
  int team;
  int turn;  ///< Among that team's units.
};

/// Full rounds go back and forth, which evens out costs that rise or fall with the request.
FOVEAL_HD Seat seat_in_pairs(const PartTask& part, int units, int number) {
  const int teams = part.teams;
  const int round = part.by_teams.quotient(number >> 1);
  const int within = number - 2 * round * teams;
  const int pairs = lesser(greater(units - (2 * round + 1) * teams, 0), teams);
  const bool is_paired = within < 2 * pairs;
  const int seat = is_paired ? within >> 1 : within - pairs;
  return {pairs == teams && (round & 1) == 1 ? teams - 1 - seat : seat,
          2 * round + (is_paired ? within & 1 : 0)};
}

/// Rounds go back and forth here too. The second and the last run against the first, whose units differ most.
FOVEAL_HD Seat seat_by_rank(const PartTask& part, int units, int rank) {
  const int rounds = ceil_quotient(part.by_teams, units);
  const int round = part.by_teams.quotient(rank);
  const int seat = part.by_teams.remainder(rank);
  const bool is_like_first = ((round + (round >= 2 ? rounds : 0)) & 1) == 0;
  return {is_like_first ? part.teams - 1 - seat : seat, round};
}

/// Writes the indices of the `values` to `order`, the largest first. They must all differ.
template <class Executor, class Value>
FOVEAL_HD void order_by_size(const Value* values, int count, int* order) {
  Executor::for_each(count, [&](int index) {
    const Value own = values[index];
    int larger = 0;
    for (int other = 0; other < count; ++other) larger += values[other] > own ? 1 : 0;
    order[larger] = index;
  });
}

}  // namespace foveal::core
