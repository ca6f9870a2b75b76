#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

inline void sync_threads(int name, int threads) { model::sync_barrier(name, threads, false); }
inline void arrive_threads(int name, int threads) { model::arrive_at_barrier(name, threads); }
inline bool sync_threads_any(int name, int threads, bool vote) {
  return model::sync_barrier(name, threads, vote) > 0;
}

inline void mbarrier_init(SharedAddress barrier, int arrivals) { model::init_mbarrier(barrier, arrivals); }
inline void mbarrier_arrive(SharedAddress barrier, int times = 1) {
  model::arrive_at_mbarrier(barrier, times, 0);
}

inline void mbarrier_arrive_elected(SharedAddress barrier) {
  if (model::elect()) mbarrier_arrive(barrier);
}

inline void mbarrier_arrive_expect(SharedAddress barrier, int bytes) {
  model::arrive_at_mbarrier(barrier, 1, bytes);
}
inline void mbarrier_arrive_after_copies(SharedAddress barrier) { model::arrive_after_copies(barrier, true); }
inline bool mbarrier_test(SharedAddress barrier, uint32_t parity) {
  return model::test_mbarrier(barrier, parity);
}

inline void mbarrier_wait(SharedAddress barrier, uint32_t parity, const char* name) {
  model::wait_for_mbarrier(barrier, parity, name);
}

using model::fence_async_proxy;
using model::wait_for_previous_kernel;
inline uint64_t add_in_order(void* word, uint64_t value) {
  model::pause();
  return atomicAdd(static_cast<uint64_t*>(word), value);
}

inline void allow_next_kernel() {}
inline void spin(unsigned /*for_nanoseconds*/) {}

}  // namespace foveal::cuda::ptx
