// Hopper's copy engine (TMA): one thread asks for a box of a tensor, and an mbarrier counts the bytes.
#pragma once

#include <cuda.h>

#include "cuda/ptx/memory.cuh"

namespace foveal::cuda::ptx {

/// `map` is a `__grid_constant__` parameter, here and below.
FOVEAL_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Copies the box that starts at these coordinates, innermost first. What lies outside the tensor arrives as
/// zeros, and its bytes count too.
FOVEAL_DEVICE void copy_box(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, int x, int y,
                            int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

FOVEAL_DEVICE void copy_box(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, int x, int y,
                            int z, int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy.bits)
      : "memory");
}

/// Keeps the barrier's phase open until this thread's earlier `copy_async`s have landed. It is no arrival, so
/// one barrier can serve both kinds of copy.
FOVEAL_DEVICE void mbarrier_expect_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// True in one lane of a converged warp. Unlike a test of the lane's index, it lets the compiler issue a copy
/// without a loop over lanes.
FOVEAL_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace foveal::cuda::ptx
