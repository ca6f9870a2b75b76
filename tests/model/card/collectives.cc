// Shuffles, votes and reductions within a warp.
#include "card/reports.h"
#include "card/scheduler.h"

namespace foveal::model {
namespace {

struct Exchange {
  uint64_t value;
  int choice = 0;  ///< A source lane, or a `Reduction`.
  uint64_t result = 0;
};

uint64_t exchange(uint32_t lanes, const Collective& collective, uint64_t value, int choice = 0) {
  Exchange own{value, choice};
  converge(lanes, collective, &own);
  return own.result;
}

void broadcast(Warp& warp, uint32_t lanes, uint64_t result) {
  for_each_lane(lanes, [&](int lane) { warp.operands_of<Exchange>(lane).result = result; });
}

int64_t combine(Reduction reduction, int64_t a, int64_t b) {
  switch (reduction) {
    case Reduction::kAdd:
      return a + b;
    case Reduction::kMin:
      return std::min(a, b);
    case Reduction::kMax:
      return std::max(a, b);
    default:
      return a | b;
  }
}

void run_shuffle(Warp& warp, uint32_t lanes) {
  for_each_lane(lanes, [&](int lane) {
    auto& own = warp.operands_of<Exchange>(lane);
    own.result = (lanes >> own.choice & 1) != 0 ? warp.operands_of<Exchange>(own.choice).value : ~uint64_t{0};
  });
}

void run_ballot(Warp& warp, uint32_t lanes) {
  uint64_t votes = 0;
  for_each_lane(lanes, [&](int lane) { votes |= warp.operands_of<Exchange>(lane).value << lane; });
  broadcast(warp, lanes, votes);
}

void run_reduction(Warp& warp, uint32_t lanes) {
  const auto& first = warp.operands_of<Exchange>(__builtin_ctz(lanes));
  auto total = static_cast<int64_t>(first.value);
  for_each_lane(lanes & (lanes - 1), [&](int lane) {
    total = combine(static_cast<Reduction>(first.choice), total, warp.operands_of<Exchange>(lane).value);
  });
  broadcast(warp, lanes, total);
}

constexpr Collective kSyncWarp{"__syncwarp", [](Warp&, uint32_t) {}};
constexpr Collective kElection{
    "elect.sync", [](Warp& warp, uint32_t lanes) { broadcast(warp, lanes, __builtin_ctz(lanes)); }};
constexpr Collective kShuffle{"a shuffle", run_shuffle};
constexpr Collective kBallot{"a vote", run_ballot};
constexpr Collective kReduction{"a reduction", run_reduction};

int source_lane(int lane, Shuffle mode, int operand, int width) {
  const int first = lane & -width;
  if (mode == Shuffle::kIndex) return first + (operand & (width - 1));
  operand &= kLanes - 1;
  if (mode == Shuffle::kUp) return lane - operand >= first ? lane - operand : lane;
  const int source = mode == Shuffle::kDown ? lane + operand : lane ^ operand;
  return source < first + width ? source : lane;
}

}  // namespace

void sync_warp(uint32_t lanes) { converge(lanes, kSyncWarp); }

uint64_t shuffle(uint32_t lanes, uint64_t value, Shuffle mode, int operand, int width) {
  return exchange(lanes, kShuffle, value, source_lane(this_thread().lane, mode, operand, width));
}

uint32_t ballot(uint32_t lanes, bool vote) { return exchange(lanes, kBallot, vote ? 1 : 0); }

int64_t reduce(uint32_t lanes, int64_t value, Reduction reduction) {
  return exchange(lanes, kReduction, value, static_cast<int>(reduction));
}

bool elect() {
  require_hopper("elect.sync");
  return static_cast<int>(exchange(kWholeWarp, kElection, 0)) == this_thread().lane;
}

}  // namespace foveal::model
