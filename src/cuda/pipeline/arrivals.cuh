// Tells the last of several warps that it is the last, in scratch memory that nobody has cleared.
#pragma once

#include "cuda/ptx/sync.cuh"

namespace foveal::cuda::pipeline {

/// It holds a mark and a count from the first warp's `announce` to the last one's `arrive`, which clears it.
/// So whatever lacks the mark counts as 0. Both are called by whole warps.
class Arrivals {
 public:
  /// Early, so that `arrive` takes one round trip.
  FOVEAL_DEVICE void announce() {
    if (lane_index() == 0) {
      const Word found = atomicAdd(&word_, 0);
      if (found >> kCountBits != kMark >> kCountBits) atomicCAS(&word_, found, kMark);
    }
    __syncwarp();
  }

  /// The last of the `warps` gets true, and then sees what the others wrote before they arrived.
  FOVEAL_DEVICE bool arrive(int warps) {
    __syncwarp();
    bool is_last = false;
    if (lane_index() == 0) {
      is_last = ptx::add_in_order(&word_, 1) + 1 == kMark + warps;
      if (is_last) word_ = 0;
    }
    __syncwarp();
    return __any_sync(kAllLanes, is_last);
  }

 private:
  using Word = unsigned long long;  // NOLINT(google-runtime-int): CUDA's atomics take no other.
  static constexpr int kCountBits = 5;
  static constexpr Word kMark = 0xFFD3'A61B'7FC9'5E40;  ///< Each half is a NaN that no arithmetic gives.

  Word word_;
};

}  // namespace foveal::cuda::pipeline
