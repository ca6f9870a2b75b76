// Prefix sums over the threads of a block, at one barrier each.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::tile {

/// The sum over the lanes before this one.
FOVEAL_DEVICE int warp_sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

class BlockScan {
 public:
  /// In shared memory. Scans take turns between the halves, so none waits for the last one's readers.
  using Storage = int[2][kWarpSize];

  struct Sums {
    int before;  ///< Over the threads before this one.
    int total;
  };

  FOVEAL_DEVICE explicit BlockScan(Storage& storage) : warp_sums_(storage) {}

  /// By every thread of the block.
  FOVEAL_DEVICE Sums operator()(int value) {
    const int before = warp_sum_before(value);
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    turn_ ^= 1;
    if (lane_index() == kWarpSize - 1) warp_sums_[turn_][warp] = before + value;
    __syncthreads();
    const int warps = static_cast<int>(blockDim.x / kWarpSize);
    const int warp_sum = lane_index() < warps ? warp_sums_[turn_][lane_index()] : 0;
    return {before + __reduce_add_sync(kAllLanes, lane_index() < warp ? warp_sum : 0),
            __reduce_add_sync(kAllLanes, warp_sum)};
  }

 private:
  Storage& warp_sums_;
  int turn_ = 0;
};

}  // namespace foveal::cuda::tile
