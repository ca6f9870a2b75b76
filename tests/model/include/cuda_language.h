// What nvcc gives every file: keywords, built-in variables and intrinsics. It is included before each kernel.
#pragma once

#include <math.h>

#include <bit>
#include <cstring>
#include <type_traits>

#include "card/instructions.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : ::foveal::model::trap())
// libstdc++ writes `__attribute__((__noinline__))`, which stays valid when this is empty.
#define __noinline__
// There is no `__shared__`: the model could neither poison a static variable nor give each block its own.

#define threadIdx ::foveal::model::thread_index()
#define blockIdx ::foveal::model::block_index()
#define blockDim ::foveal::model::block_size()
#define gridDim ::foveal::model::grid_size()

// Arithmetic.

template <class A, class B>
requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
auto min(A a, B b) {
  using T = decltype(a + b);
  if constexpr (std::is_floating_point_v<T>) return fmin(T(a), T(b));
  return T(b) < T(a) ? T(b) : T(a);
}

template <class A, class B>
requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
auto max(A a, B b) {
  using T = decltype(a + b);
  if constexpr (std::is_floating_point_v<T>) return fmax(T(a), T(b));
  return T(a) < T(b) ? T(b) : T(a);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline int __vimax3_s32(int a, int b, int c) { return max(max(a, b), c); }
inline int __vimin3_s32(int a, int b, int c) { return min(min(a, b), c); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }  // The kernels are compiled without contraction.
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
#define __log2f(x) log2f(x)
#define rsqrtf(x) (1 / sqrtf(x))

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32U) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

// Memory.

inline size_t __cvta_generic_to_shared(const void* pointer) { return foveal::model::to_shared(pointer); }
inline void* __cvta_shared_to_generic(size_t address) { return foveal::model::to_generic(address); }

template <class T>
T __ldca(const T* address) {
  return *address;
}
#define __ldcg __ldca
#define __ldg __ldca

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}

/// Only one thread runs at a time.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = old | value;
  return old;
}

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = old > value ? old : value;
  return old;
}

inline void __threadfence() { foveal::model::pause(); }
inline void __nanosleep(unsigned) { foveal::model::pause(); }
[[noreturn]] inline void __trap() { foveal::model::trap(); }

// Warps.

namespace foveal::model {

template <Shuffle kMode, class T>
T shuffle_as(unsigned lanes, T value, int operand, int width) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const auto bits = static_cast<Bits>(shuffle(lanes, __builtin_bit_cast(Bits, value), kMode, operand, width));
  return __builtin_bit_cast(T, bits);
}

}  // namespace foveal::model

#define FOVEAL_SHUFFLE(name, mode)                                                                 \
  auto name(unsigned lanes, auto value, int operand, int width = 32) {                             \
    return foveal::model::shuffle_as<foveal::model::Shuffle::mode>(lanes, +value, operand, width); \
  }
FOVEAL_SHUFFLE(__shfl_sync, kIndex)
FOVEAL_SHUFFLE(__shfl_up_sync, kUp)
FOVEAL_SHUFFLE(__shfl_down_sync, kDown)
FOVEAL_SHUFFLE(__shfl_xor_sync, kXor)
#undef FOVEAL_SHUFFLE

#define FOVEAL_REDUCTION(name, kind)                                                            \
  template <class T>                                                                            \
  T name(unsigned lanes, T value) {                                                             \
    return static_cast<T>(foveal::model::reduce(lanes, value, foveal::model::Reduction::kind)); \
  }
FOVEAL_REDUCTION(__reduce_add_sync, kAdd)
FOVEAL_REDUCTION(__reduce_min_sync, kMin)
FOVEAL_REDUCTION(__reduce_max_sync, kMax)
FOVEAL_REDUCTION(__reduce_or_sync, kOr)
#undef FOVEAL_REDUCTION

inline void __syncwarp(unsigned lanes = ~0U) { foveal::model::sync_warp(lanes); }
inline unsigned __ballot_sync(unsigned lanes, int vote) { return foveal::model::ballot(lanes, vote != 0); }
inline int __any_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
inline int __all_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, vote == 0) == 0; }

// Blocks and clusters.

inline void __syncthreads() { foveal::model::sync_barrier(0, 0, false); }
inline int __syncthreads_count(int vote) { return foveal::model::sync_barrier(0, 0, vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(vote == 0) == 0; }

inline unsigned __clusterRelativeBlockRank() { return foveal::model::rank_in_cluster(); }
inline unsigned __clusterSizeInBlocks() { return foveal::model::cluster_size(); }
inline void __cluster_barrier_arrive() { foveal::model::arrive_at_cluster_barrier(); }
inline void __cluster_barrier_wait() { foveal::model::wait_for_cluster_barrier(); }
inline void* __cluster_map_shared_rank(const void* pointer, unsigned rank) {
  return foveal::model::to_generic(foveal::model::in_block_of_rank(foveal::model::to_shared(pointer), rank));
}
