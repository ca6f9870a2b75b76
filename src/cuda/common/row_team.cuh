// Who works on a row of top-k: a crew of warps in one block, and a team of such blocks in a cluster.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/block_scan.cuh"

namespace foveal::cuda {

/// Whole warps with a barrier of their own.
struct Crew {
  int warp;
  int warps;
  int barrier;

  FOVEAL_DEVICE int thread() const { return warp * kWarpSize + lane_index(); }
  FOVEAL_DEVICE int threads() const { return warps * kWarpSize; }
  FOVEAL_DEVICE void sync() const { ptx::sync_threads(barrier, threads()); }
};

/// A team of one block, which has nobody to tell.
struct LoneBlock {
  /// Whether a long strip stays in registers while the cut is found. Beside a scorer there are too few.
  static constexpr bool kHoldsStrip = false;

  static FOVEAL_DEVICE int rank() { return 0; }
  static FOVEAL_DEVICE int size_bits() { return 0; }
  static FOVEAL_DEVICE tile::BlockScan::Sums add_up(int /*step*/, int own) { return {0, own}; }
  static FOVEAL_DEVICE void publish(int /*to*/, uint4& place, uint4 value) { place = value; }
  static FOVEAL_DEVICE void wait_for_published(Crew crew, int /*count*/) { crew.sync(); }
};

/// Neighbouring blocks of a cluster. Each pushes what it knows into the others' shared memory, and waits for
/// as much from them. That takes one trip and no fence, and no block can exit before its mail has come.
class ClusterTeam {
 public:
  static constexpr bool kHoldsStrip = true;
  static constexpr int kMostBlocks = 8;
  static constexpr int kSteps = 2;

  struct Shared {
    alignas(16) int numbers[kSteps][kMostBlocks][kWarpSize];
    tile::Barrier arrivals[kSteps + 1];

    /// By one thread, before a barrier of the cluster.
    FOVEAL_DEVICE void init() {
      for (tile::Barrier& barrier : arrivals) barrier.init(1);
    }
  };

  FOVEAL_DEVICE ClusterTeam(Shared& shared, int rank_in_cluster) : shared_(shared), own_(rank_in_cluster) {}

  /// Into teams of `1 << size_bits` blocks. A barrier of the cluster must lie between two rows.
  FOVEAL_DEVICE void regroup(int size_bits) { size_bits_ = size_bits; }
  FOVEAL_DEVICE int rank() const { return own_ & (size() - 1); }
  FOVEAL_DEVICE int size_bits() const { return size_bits_; }
  FOVEAL_DEVICE int size() const { return 1 << size_bits_; }

  /// By each block's first warp: adds each lane's number up over the blocks. The steps take turns, so that
  /// nothing is overwritten before it has been read.
  FOVEAL_DEVICE tile::BlockScan::Sums add_up(int step, int own) {
    if (is_alone()) return LoneBlock::add_up(step, own);
    constexpr int kVectors = kWarpSize / 4;
    const int first = lane_index() % kVectors * 4;
    const auto of_lane = [&](int i) { return static_cast<uint32_t>(__shfl_sync(kAllLanes, own, first + i)); };
    const uint4 vector{of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
#pragma unroll
    for (int i = 0; i < kMostBlocks; i += kWarpSize / kVectors) {
      const int to = i + lane_index() / kVectors;
      if (to < size()) send(to, &shared_.numbers[step][rank()][first], vector, step);
    }
    receive(step, size() * kVectors);

    tile::BlockScan::Sums sums{};
#pragma unroll
    for (int from = 0; from < kMostBlocks; ++from) {
      const int number = shared_.numbers[step][from][lane_index()];
      if (from == rank()) sums.before = sums.total;
      if (from < size()) sums.total += number;
    }
    return sums;
  }

  /// Stores `value` in that place of a block of the team.
  FOVEAL_DEVICE void publish(int to, uint4& place, uint4 value) {
    is_alone() ? LoneBlock::publish(to, place, value) : send(to, &place, value, kSteps);
  }

  /// By every thread. `count` is over all the blocks.
  FOVEAL_DEVICE void wait_for_published(Crew crew, int count) {
    is_alone() ? LoneBlock::wait_for_published(crew, count) : receive(kSteps, count);
  }

 private:
  FOVEAL_DEVICE bool is_alone() const { return !ptx::has_clusters() || size_bits_ == 0; }

  FOVEAL_DEVICE void send(int to, const void* place, uint4 value, int step) const {
    const unsigned block = own_ - rank() + to;
    ptx::store_async(ptx::in_block(shared_address(place), block), value,
                     ptx::in_block(shared_.arrivals[step].address(), block));
  }

  FOVEAL_DEVICE void receive(int step, int vectors) {
    if (threadIdx.x == 0) shared_.arrivals[step].arrive_expecting(vectors * static_cast<int>(sizeof(uint4)));
    shared_.arrivals[step].wait(parities_ >> step & 1, "team");
    parities_ ^= 1 << step;
  }

  Shared& shared_;
  const int own_;
  int size_bits_ = 0;
  uint32_t parities_ = 0;
};

}  // namespace foveal::cuda
