// Clusters: ranks, their barrier, and the ways into another block's shared memory.
#include "checks/harness.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::checks {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

FOVEAL_DEVICE void sync_cluster() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

FOVEAL_DEVICE unsigned next_rank() { return (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks(); }

__global__ void read_the_next_block(int* out, bool syncs_before, bool syncs_after) {
  int& own = dynamic_shared<int>();
  if (threadIdx.x == kWarpSize) own = static_cast<int>(blockIdx.x);
  if (syncs_before) sync_cluster();
  if (threadIdx.x == 0) out[blockIdx.x] = *static_cast<int*>(__cluster_map_shared_rank(&own, next_rank()));
  if (syncs_after) sync_cluster();
}

constexpr Shape kTwoClustersOfFour{.warps = 2, .blocks = 8, .cluster = 4};

TEST(Cluster, BlocksReadEachOthersSharedMemory) {
  const auto read = [] {
    const Memory out(8);
    EXPECT_EQ(report_of<read_the_next_block>(kTwoClustersOfFour, out.data(), true, true), "");
    return out.values();
  };
  EXPECT_THAT(over_seeds(read), Each(ElementsAre(1, 2, 3, 0, 5, 6, 7, 4)));
}

constexpr int kLaps = 9;

struct Mailbox {
  uint4 letters[kWarpSize];
  tile::Barrier full;
  tile::Barrier next_is_empty;
};

/// Each block passes what it holds, plus one, to the next.
__global__ void pass_round_a_ring(int* out) {
  auto& mailbox = dynamic_shared<Mailbox>();
  if (threadIdx.x == 0) {
    mailbox.full.init(1);
    mailbox.next_is_empty.init(kWarpSize);
  }
  sync_cluster();
  const unsigned previous =
      (__clusterRelativeBlockRank() + __clusterSizeInBlocks() - 1) % __clusterSizeInBlocks();
  uint4& own = mailbox.letters[threadIdx.x];
  unsigned held = 100 * blockIdx.x;
  for (int lap = 0; lap < kLaps; ++lap) {
    if (threadIdx.x == 0) mailbox.full.arrive_expecting(sizeof(mailbox.letters));
    ptx::store_async(ptx::in_block(shared_address(&own), next_rank()), {0, 0, 0, held + 1},
                     ptx::in_block(mailbox.full.address(), next_rank()));
    mailbox.full.wait(lap % 2, "full");
    held = own.w;
    ptx::mbarrier_arrive_in_cluster(ptx::in_block(mailbox.next_is_empty.address(), previous));
    mailbox.next_is_empty.wait(lap % 2, "next is empty");
  }
  if (threadIdx.x == kWarpSize - 1) out[blockIdx.x] = static_cast<int>(held);
  sync_cluster();
}

TEST(Cluster, AsynchronousStoresAndArrivalsCrossBlocks) {
  const auto pass = [] {
    const Memory out(4);
    EXPECT_EQ(report_of<pass_round_a_ring>({.blocks = 4, .cluster = 4}, out.data()), "");
    return out.values();
  };
  EXPECT_THAT(over_seeds(pass), Each(ElementsAre(300 + kLaps, kLaps, 100 + kLaps, 200 + kLaps)));
}

TEST(ClusterFault, AReadWithoutTheBarrierBeforeItMayGetPoison) {
  const auto read = [] {
    const Memory out(std::vector<int>(8));
    EXPECT_EQ(report_of<read_the_next_block>(kTwoClustersOfFour, out.data(), false, true), "");
    return out.values();
  };
  EXPECT_THAT(over_seeds(read), Contains(Contains(kPoison)));
}

TEST(ClusterFault, AReadOfABlockThatHasExitedIsReported) {
  const Memory out(8);
  EXPECT_THAT(
      over_seeds([&] { return report_of<read_the_next_block>(kTwoClustersOfFour, out.data(), true, false); }),
      Contains(HasSubstr("which has exited")));
}

__global__ void miss_the_cluster_barrier() {
  blockIdx.x == 0 ? sync_cluster() : ptx::sync_threads(1, 2 * kWarpSize);
}

TEST(ClusterFault, ADeadlockNamesTheWarpsOfAllBlocks) {
  const std::string report = report_of<miss_the_cluster_barrier>({.blocks = 2, .cluster = 2});
  EXPECT_THAT(report,
              HasSubstr("block 0, warp 0 waits for the cluster's barrier, which has 32 of 64 threads"));
  EXPECT_THAT(report, HasSubstr("block 1, warp 0 waits for named barrier 1"));
}

}  // namespace
}  // namespace foveal::cuda::checks
