// Barriers in shared memory, and a position in a ring of buffers that they guard. Needs Hopper.
#pragma once

#include "cuda/ptx/sync.cuh"

namespace foveal::cuda::tile {

/// How many buffers of a ring have been used.
template <int kStages>
struct RingPosition {
  uint32_t count = 0;

  FOVEAL_DEVICE int stage() const { return static_cast<int>(count % kStages); }
  FOVEAL_DEVICE uint32_t parity() const { return count / kStages % 2; }
  FOVEAL_DEVICE void advance(int steps = 1) { count += steps; }
  FOVEAL_DEVICE RingPosition operator+(int steps) const { return {count + steps}; }
};

class Barrier {
 public:
  /// By one thread, before a barrier of the whole block.
  FOVEAL_DEVICE void init(int arrivals) { ptx::mbarrier_init(address(), arrivals); }

  FOVEAL_DEVICE SharedAddress address() const { return shared_address(&state_); }
  FOVEAL_DEVICE void arrive() { ptx::mbarrier_arrive(address()); }
  FOVEAL_DEVICE void arrive_expecting(int bytes) { ptx::mbarrier_arrive_expect(address(), bytes); }
  FOVEAL_DEVICE void arrive_after_copies() { ptx::mbarrier_arrive_after_copies(address()); }

  /// One arrival that speaks for all lanes.
  FOVEAL_DEVICE void arrive_as_warp() {
    __syncwarp();
    ptx::mbarrier_arrive_elected(address());
  }

  FOVEAL_DEVICE void arrive_as_warp(int times) {
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(address(), times);
  }

  FOVEAL_DEVICE bool is_complete(uint32_t parity) const { return ptx::mbarrier_test(address(), parity); }

  FOVEAL_DEVICE void wait(uint32_t parity, const char* name) const {
    ptx::mbarrier_wait(address(), parity, name);
  }

 private:
  uint64_t state_;
};

/// One barrier for each buffer of a ring.
template <int kStages>
class BarrierRing {
 public:
  using Position = RingPosition<kStages>;

  FOVEAL_DEVICE void init(int arrivals) {
    for (Barrier& barrier : barriers_) barrier.init(arrivals);
  }

  FOVEAL_DEVICE Barrier& operator[](Position position) { return barriers_[position.stage()]; }

  FOVEAL_DEVICE bool is_complete(Position position) {
    return (*this)[position].is_complete(position.parity());
  }
  FOVEAL_DEVICE void wait(Position position, const char* name) {
    (*this)[position].wait(position.parity(), name);
  }

  /// Waits for this buffer's use one lap ago; in the first lap it returns at once.
  FOVEAL_DEVICE void wait_for_last_lap(Position position, const char* name) {
    (*this)[position].wait(position.parity() ^ 1, name);
  }

 private:
  Barrier barriers_[kStages];
};

}  // namespace foveal::cuda::tile
