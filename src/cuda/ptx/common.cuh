// What all device code starts from.
#pragma once

#include "core/portable.h"
#include "foveal/types.h"

#define FOVEAL_DEVICE __device__ __forceinline__
/// For what few calls need. It then lies after a kernel's own code, of which only 64 KB start warm.
#define FOVEAL_RARE_DEVICE __device__ __noinline__ inline

namespace foveal::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

/// A byte offset into shared memory: half the registers of a pointer.
using SharedAddress = uint32_t;

FOVEAL_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. It is aligned to 1,024 bytes if the kernel has no static shared memory.
template <class Layout>
FOVEAL_DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared_bytes[];
  return *reinterpret_cast<Layout*>(dynamic_shared_bytes);
}

/// Tells the compiler that all lanes hold the same value, so that it may live in a uniform register.
template <class T>
FOVEAL_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// The address that `lane` holds. By the whole warp.
template <class T>
FOVEAL_DEVICE T* from_lane(T* own, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
}

/// The thread's index, read anew. What is computed from it then stays where it is used, instead of holding a
/// register throughout a loop.
FOVEAL_DEVICE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

FOVEAL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FOVEAL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FOVEAL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
FOVEAL_DEVICE int warp_in_group() { return static_cast<int>(threadIdx.x / kWarpSize % 4); }
/// These two are shuffles, so the whole warp must call them.
FOVEAL_DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / kWarpSize)); }
FOVEAL_DEVICE int warpgroup_index() { return warp_uniform(static_cast<int>(threadIdx.x / kWarpgroupSize)); }

}  // namespace foveal::cuda
