// Barriers that count whole warps: `bar.sync`, `bar.arrive`, `bar.red` and `barrier.cluster`.
#include "card/barriers.h"
#include "card/reports.h"
#include "card/scheduler.h"

namespace foveal::model {
namespace {

struct Arrival {
  int name;
  int threads;
  bool vote;
  bool waits;
};

bool is_complete(const NamedBarrier& barrier, int live_warps) {
  return barrier.arrived > 0 &&
         barrier.arrived >= (barrier.expected != 0 ? barrier.expected : kLanes * live_warps);
}

void open(NamedBarrier& barrier, const Cluster& cluster) {
  for (Warp* warp : cluster.warps) {
    if (warp->parked_at != &barrier) continue;
    warp->parked_at = nullptr;
    warp->barrier_votes = barrier.votes;
    warp->clock.join(barrier.clock);
  }
  barrier.arrived = barrier.votes = 0;
  barrier.clock.clear();
  note_progress();
}

void try_to_open(Cluster& cluster) {
  if (!is_complete(cluster.barrier, cluster.live_warps)) return;
  ++cluster.barrier_phase;
  cluster.barrier_released.join(cluster.barrier.clock);
  open(cluster.barrier, cluster);
}

void arrive(Warp& warp, uint32_t lanes) {
  Block& block = *warp.block;
  const Arrival first = warp.operands_of<Arrival>(__builtin_ctz(lanes));
  if (first.name < 0 || first.name >= std::ssize(block.named_barriers) || first.threads % kLanes != 0)
    fault("names barrier ", first.name, " for ", first.threads, " threads");
  NamedBarrier& barrier = block.named_barriers[first.name];
  for_each_lane(lanes, [&](int lane) {
    const Arrival& own = warp.operands_of<Arrival>(lane);
    if (own.name != first.name || own.threads != first.threads || own.waits != first.waits)
      fault("is in a warp whose lanes disagree about named barrier ", first.name);
    barrier.votes += own.vote ? 1 : 0;
  });
  const auto count = [&](int threads) { return threads != 0 ? threads : kLanes * block.live_warps; };
  if (barrier.arrived > 0 && count(barrier.expected) != count(first.threads)) {
    fault("expects ", count(first.threads), " threads at named barrier ", first.name, ", and other warps ",
          count(barrier.expected));
  }
  barrier.expected = first.threads;
  barrier.arrived += kLanes;
  warp.release_to(barrier.clock);
  if (first.waits) warp.parked_at = &barrier;
  if (is_complete(barrier, block.live_warps)) open(barrier, *block.cluster);
}

constexpr Collective kNamedBarrier{"a named barrier", arrive, true};

constexpr Collective kClusterArrival{"barrier.cluster.arrive",
                                     [](Warp& warp, uint32_t) {
                                       Cluster& cluster = *warp.block->cluster;
                                       if (warp.cluster_phase++ != cluster.barrier_phase)
                                         fault("arrives twice in one phase of the cluster's barrier");
                                       cluster.barrier.arrived += kLanes;
                                       warp.release_to(cluster.barrier.clock);
                                       try_to_open(cluster);
                                     },
                                     true};

constexpr Collective kClusterWait{"barrier.cluster.wait",
                                  [](Warp& warp, uint32_t) {
                                    Cluster& cluster = *warp.block->cluster;
                                    warp.clock.join(cluster.barrier_released);
                                    if (warp.cluster_phase != cluster.barrier_phase)
                                      warp.parked_at = &cluster.barrier;
                                  },
                                  true};

}  // namespace

int sync_barrier(int name, int threads, bool vote) {
  Arrival arrival{name, threads, vote, true};
  converge(kWholeWarp, kNamedBarrier, &arrival);
  return this_warp().barrier_votes;
}

void arrive_at_barrier(int name, int threads) {
  Arrival arrival{name, threads, false, false};
  converge(kWholeWarp, kNamedBarrier, &arrival);
}

void arrive_at_cluster_barrier() {
  require_hopper("barrier.cluster");
  converge(kWholeWarp, kClusterArrival);
}

void wait_for_cluster_barrier() { converge(kWholeWarp, kClusterWait); }

void leave_barriers(Warp& warp) {
  Block& block = *warp.block;
  Cluster& cluster = *block.cluster;
  for (NamedBarrier& barrier : block.named_barriers) {
    if (barrier.expected == 0 && is_complete(barrier, block.live_warps)) open(barrier, cluster);
  }
  if (warp.cluster_phase != cluster.barrier_phase) cluster.barrier.arrived -= kLanes;
  try_to_open(cluster);
}

}  // namespace foveal::model
