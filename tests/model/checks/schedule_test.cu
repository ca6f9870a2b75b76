// The seeded order of warps and copies, and deadlocks.
#include <set>

#include "checks/harness.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::checks {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;

__global__ void queue_up(int* counter, int* order) {
  order[atomicAdd(counter, 1)] = 100 * blockIdx.x + threadIdx.x;
}

TEST(Schedule, TheSeedDecidesTheOrderOfBlocksWarpsAndLanes) {
  const auto order = [] {
    const Memory counter(std::vector{0});
    const Memory out(4 * kWarpSize);
    EXPECT_EQ(report_of<queue_up>({.warps = 2, .blocks = 2}, counter.data(), out.data()), "");
    return out.values();
  };
  const auto orders = over_seeds(order);
  EXPECT_EQ(over_seeds(order), orders);
  std::set<int> firsts;
  for (const std::vector<int>& one : orders) firsts.insert(one[0]);
  EXPECT_EQ(firsts.size(), 8);
}

__global__ void copy_and_read(int* out, const int* from, int pending_groups) {
  auto& words = dynamic_shared<int[2 * kWarpSize]>();
  words[threadIdx.x] = 0;
  ptx::copy_async<4>(shared_address(&words[threadIdx.x]), from);
  ptx::commit_copies();
  __syncthreads();
  pending_groups == 0 ? ptx::wait_for_copies<0>() : ptx::wait_for_copies<1>();
  if (threadIdx.x == 0) *out = words[0];
}

TEST(Schedule, ACopyLandsAtAnyTimeUpToItsWait) {
  const Memory source(std::vector{7});
  const auto read = [&](int pending_groups) {
    return over_seeds([&] {
      const Memory out(std::vector{0});
      EXPECT_EQ(report_of<copy_and_read>({.warps = 2}, out.data(), source.data(), pending_groups), "");
      return out.values()[0];
    });
  };
  EXPECT_THAT(read(0), Each(7));
  EXPECT_THAT(read(1), AllOf(Contains(7), Contains(kPoison), testing::Not(Contains(0))));
}

__global__ void wait_for_each_other() {
  auto& barrier = dynamic_shared<tile::Barrier>();
  if (threadIdx.x == 0) barrier.init(3);
  __syncthreads();
  const int warp = warp_index();
  if (warp == 0) {
    barrier.arrive_as_warp();
    barrier.wait(0, "keys ready");
  } else if (warp == 1) {
    ptx::sync_threads(5, 3 * kWarpSize);
  } else if (warp == 2) {
    lane_index() < 8 ? barrier.wait(0, "values ready") : __syncwarp();
  }
}

TEST(Deadlock, NamesEachWarpsBarrier) {
  EXPECT_THAT(
      report_of<wait_for_each_other>({.warps = 4}),
      AllOf(HasSubstr(
                "warp 0 waits for mbarrier \"keys ready\" at byte 0, whose phase 0 lacks 2 of 3 arrivals"),
            HasSubstr("warp 1 waits for named barrier 5, which has 32 of 96 threads"),
            HasSubstr("warp 2 waits for mbarrier \"values ready\""),
            HasSubstr("other lanes at __syncwarp (24 lanes)"), HasSubstr("warp 3 has exited")));
}

__global__ void poll() {
  auto& barrier = dynamic_shared<tile::Barrier>();
  if (threadIdx.x == 0) barrier.init(1);
  __syncthreads();
  while (!barrier.is_complete(0)) {
  }
}

TEST(Deadlock, EndlessPollingIsOne) { EXPECT_THAT(report_of<poll>({}), HasSubstr("polls for ever")); }

__global__ void arrive(bool initialises, int times) {
  auto& barrier = dynamic_shared<tile::Barrier>();
  if (initialises && threadIdx.x == 0) barrier.init(2);
  barrier.arrive_as_warp(times);
}

__global__ void disagree() { ptx::sync_threads(1, (2 + warp_index()) * kWarpSize); }

TEST(Barrier, MisuseIsReported) {
  EXPECT_EQ(report_of<arrive>({}, true, 2), "");
  EXPECT_THAT(report_of<arrive>({}, true, 3), HasSubstr("lacks only 2"));
  EXPECT_THAT(report_of<arrive>({}, false, 1), HasSubstr("not initialised"));
  EXPECT_THAT(report_of<disagree>({.warps = 2}), HasSubstr("threads at named barrier 1, and other warps"));
}

}  // namespace
}  // namespace foveal::cuda::checks
