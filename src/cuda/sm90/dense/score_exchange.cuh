// Two blocks of a cluster each multiply half of the columns, so each has half of every dot product. A warp
// sends its halves to its twin in the other block, and adds those that it gets. Both then hold the same bits.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::sm90::dense {

/// In shared memory, for `kWarps` warps whose lanes hold `kCount` scores each. `lap` counts a warp's
/// exchanges.
template <int kWarps, int kCount>
class ScoreExchange {
 public:
  FOVEAL_DEVICE void init() {
    for (tile::Barrier& barrier : arrived_) barrier.init(1);
    for (tile::Barrier& barrier : taken_) barrier.init(1);
  }

  FOVEAL_DEVICE void add_twins(float (&scores)[kCount], int warp, uint32_t lap) {
    const unsigned twin = ptx::rank_in_cluster() ^ 1;
    const SharedAddress inbox = shared_address(&inboxes_[warp][0][lane_index()]);
    wait_until_taken(warp, lap);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      ptx::store_async(ptx::in_block(inbox, twin) + i / 4 * kLineBytes,
                       {__float_as_uint(scores[i]), __float_as_uint(scores[i + 1]),
                        __float_as_uint(scores[i + 2]), __float_as_uint(scores[i + 3])},
                       ptx::in_block(arrived_[warp].address(), twin));
    }
    if (ptx::elect_one()) arrived_[warp].arrive_expecting(sizeof(inboxes_[warp]));
    arrived_[warp].wait(lap % 2, "twin's scores arrived");
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto other = ptx::load_shared<float4>(inbox + i / 4 * kLineBytes);
      scores[i] += other.x;
      scores[i + 1] += other.y;
      scores[i + 2] += other.z;
      scores[i + 3] += other.w;
    }
    __syncwarp();
    if (ptx::elect_one()) ptx::mbarrier_arrive_in_cluster(ptx::in_block(taken_[warp].address(), twin));
  }

  /// Until the twin has read what this warp has sent. After the last lap, nothing more reaches this block.
  FOVEAL_DEVICE void wait_until_taken(int warp, uint32_t lap) const {
    taken_[warp].wait(lap % 2 ^ 1, "scores taken by the twin");
  }

 private:
  static constexpr int kLineBytes = kWarpSize * sizeof(float4);

  float4 inboxes_[kWarps][kCount / 4][kWarpSize];
  tile::Barrier arrived_[kWarps];
  tile::Barrier taken_[kWarps];
};

/// A block that is no part of a cluster has whole dot products.
template <int kCount>
class ScoreExchange<0, kCount> {
 public:
  FOVEAL_DEVICE void init() {}
};

}  // namespace foveal::cuda::sm90::dense
