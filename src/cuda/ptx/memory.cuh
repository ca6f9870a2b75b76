// Moving bytes to, from and within shared memory. `store_matrices` needs Hopper.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Copies 4, 8 or 16 aligned bytes. If `present` is false it writes zeros and reads nothing.
template <int kBytes = 16>
FOVEAL_DEVICE void copy_async(SharedAddress target, const void* source, bool present = true) {
  const int size = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(kBytes),
                 "r"(size)
                 : "memory");
  }
}

/// How long L2 keeps what a copy reads. `evict_normal` is not what a copy without a policy gets, and is
/// slower.
struct CachePolicy {
  uint64_t bits;
};

FOVEAL_DEVICE CachePolicy cache_policy(bool read_once) {
  CachePolicy policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy.bits));
  }
  return policy;
}

FOVEAL_DEVICE void copy_async(SharedAddress target, const void* source, bool present, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0), "l"(policy.bits)
               : "memory");
}

FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending = 0>
FOVEAL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <int kPending>
FOVEAL_DEVICE void wait_for_copies_if(bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p cp.async.wait_group %0; }" ::"n"(kPending),
               "r"(uint32_t{wanted})
               : "memory");
}

FOVEAL_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FOVEAL_DEVICE void prefetch_to_l2_if(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(uint32_t{wanted}));
}

/// Leaves `value` as it is unless `wanted`, without a branch.
FOVEAL_DEVICE void load_global_if(bool wanted, int32_t& value, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(uint32_t{wanted}));
}

/// The same global address. Accesses at fixed offsets from it then share its registers, where the compiler
/// would work each one out from its parts.
template <class T>
FOVEAL_DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

/// 8 bytes, or a multiple of 16. The load stays where it is written, however far off the first use is.
template <int kWords>
FOVEAL_DEVICE void load_global(uint32_t (&words)[kWords], const uint8_t* address) {
  if constexpr (kWords == 2) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(address + 4 * i));
    }
  }
}

template <class T>
FOVEAL_DEVICE T load_shared(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
FOVEAL_DEVICE void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

/// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose = false>
FOVEAL_DEVICE void load_matrices(uint32_t (&fragment)[4], SharedAddress row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
  }
}

FOVEAL_DEVICE constexpr bool can_store_matrices() {
#if __CUDA_ARCH__ >= 900
  return true;
#else
  return false;
#endif
}

template <bool kTranspose = false>
FOVEAL_DEVICE void store_matrices(SharedAddress row, const uint32_t (&fragment)[4]) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  }
}

}  // namespace foveal::cuda::ptx
