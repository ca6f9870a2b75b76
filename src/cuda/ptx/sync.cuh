// Barriers and fences. Those on mbarriers and proxies need Hopper.
#pragma once

#include <cstdio>

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Named barriers: 0 is `__syncthreads`.
FOVEAL_DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

FOVEAL_DEVICE void arrive_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// A named barrier that tells whether any thread voted true.
FOVEAL_DEVICE bool sync_threads_any(int name, int threads, bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(uint32_t{vote})
               : "memory");
  return any != 0;
}

FOVEAL_DEVICE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

FOVEAL_DEVICE void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FOVEAL_DEVICE void mbarrier_arrive(SharedAddress barrier, int times) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(times) : "memory");
}

/// One arrival, by a converged warp.
FOVEAL_DEVICE void mbarrier_arrive_elected(SharedAddress barrier) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier)
      : "memory");
}

FOVEAL_DEVICE void mbarrier_arrive_expect(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Arrives once this thread's earlier `copy_async`s have landed. The barrier's count must include it.
FOVEAL_DEVICE void mbarrier_arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Whether the phase of this parity is complete, after sleeping for it a while.
FOVEAL_DEVICE bool mbarrier_try_wait(SharedAddress barrier, uint32_t parity) {
  uint32_t done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done != 0;
}

/// The same without sleeping.
FOVEAL_DEVICE bool mbarrier_test(SharedAddress barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done != 0;
}

/// Orders this thread's ordinary accesses to shared memory before those of wgmma and TMA.
FOVEAL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FOVEAL_DEVICE uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

FOVEAL_DEVICE void spin(unsigned for_nanoseconds) {
  const uint64_t end = nanoseconds() + for_nanoseconds;
  while (nanoseconds() < end) {
  }
}

/// With FOVEAL_BARRIER_TIMEOUT, a wait of two seconds prints `name` and traps.
FOVEAL_DEVICE void mbarrier_wait(SharedAddress barrier, uint32_t parity, [[maybe_unused]] const char* name) {
#ifdef FOVEAL_BARRIER_TIMEOUT
  const uint64_t deadline = nanoseconds() + 2'000'000'000;
  while (!mbarrier_try_wait(barrier, parity)) {
    if (nanoseconds() < deadline) continue;
    if (lane_index() == 0)
      printf("block %u, warp %u: stuck at %s\n", blockIdx.x, threadIdx.x / kWarpSize, name);
    __trap();
  }
#else
  while (!mbarrier_try_wait(barrier, parity)) {
  }
#endif
}

/// Every kernel calls this before it touches global memory: `launch` lets it start while its predecessor
/// runs.
FOVEAL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// An atomic addition that releases and acquires, across the card. Returns the earlier value.
FOVEAL_DEVICE uint64_t add_in_order(void* word, uint64_t value) {
  uint64_t earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(earlier)
               : "l"(word), "l"(value)
               : "memory");
  return earlier;
}

/// Lets the next kernel's blocks take their places early, once any thread of each block has called it. After
/// the wait above, so that at most two kernels overlap. That launch delays the fetching of this kernel's
/// code, so a long kernel calls it a few microseconds before its end.
FOVEAL_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace foveal::cuda::ptx
