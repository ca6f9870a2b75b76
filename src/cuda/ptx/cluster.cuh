// Clusters: their barrier, and the ways into another block's shared memory. Needs Hopper.
// A block may be reached only once it has started, and until it exits: the cluster's barrier tells both.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace foveal::cuda::ptx {

/// For kernels that older cards run too.
FOVEAL_DEVICE constexpr bool has_clusters() {
#if __CUDA_ARCH__ >= 900
  return true;
#else
  return false;
#endif
}

FOVEAL_DEVICE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// By every thread of the cluster that has not exited, each warp converged. What a thread wrote before it
/// arrived, others see once they have waited.
FOVEAL_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
FOVEAL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// An arrival that doesn't wait for the thread's writes, and publishes only the barriers that it initialised.
FOVEAL_DEVICE void cluster_arrive_relaxed() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

/// Before `cluster_arrive_relaxed`, it publishes the thread's stores to its own block's shared memory.
FOVEAL_DEVICE void fence_shared_for_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

/// The same place in the block of that rank. Only the functions below take such an address.
FOVEAL_DEVICE SharedAddress in_block(SharedAddress address, unsigned rank) {
  SharedAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// Says that a buffer has been read, or written by copies: it doesn't publish stores to another block.
FOVEAL_DEVICE void mbarrier_arrive_in_cluster(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FOVEAL_DEVICE uint4 load_in_cluster(SharedAddress source) {
  uint4 value;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(source)
               : "memory");
  return value;
}

/// The barrier, which is in the target's block, counts the bytes.
FOVEAL_DEVICE void store_async(SharedAddress target, uint4 value, SharedAddress barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          target),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
      : "memory");
}

/// By the copy engine, from the block's own shared memory. Only that barrier tells when the source has been
/// read.
FOVEAL_DEVICE void copy_to_block(SharedAddress target, SharedAddress source, int bytes,
                                 SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          target),
      "r"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

}  // namespace foveal::cuda::ptx
