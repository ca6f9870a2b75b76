// Blackwell's tensor memory: 128 lanes of 512 columns of 32 bits in each block. Warp w loads and stores only
// the 32 lanes from 32 (w % 4) on.
//
// Nothing here is ordered by barriers alone. A warp hands cells over by `wait_for_tensor_*`,
// `fence_before_sync` and an arrival; whoever has waited for that calls `fence_after_sync`.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// The lane stands above bit 16, and the column below.
using TensorAddress = uint32_t;

/// By a whole warp; with `kBlocks` = 2, by one in each block of a pair. A kernel keeps to one `kBlocks`.
/// `columns` is a power of two from 32 to 512. The address arrives at `result`.
template <int kBlocks>
FOVEAL_DEVICE void allocate_tensor_memory(SharedAddress result, int columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result),
               "r"(columns), "n"(kBlocks)
               : "memory");
}

/// Promises that the block allocates no more.
template <int kBlocks>
FOVEAL_DEVICE void stop_allocating() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kBlocks) : "memory");
}

/// Before the block exits, and after all accesses, its peer's too.
template <int kBlocks>
FOVEAL_DEVICE void free_tensor_memory(TensorAddress address, int columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns),
               "n"(kBlocks)
               : "memory");
}

FOVEAL_DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
FOVEAL_DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

/// The rest are by a converged warp, with one address.
FOVEAL_DEVICE void wait_for_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
FOVEAL_DEVICE void wait_for_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// clang-format off
#define FOVEAL_CELLS                                                             \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
  "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define FOVEAL_EIGHT(as, i)                                          \
  as(cells[i]), as(cells[i + 1]), as(cells[i + 2]), as(cells[i + 3]), \
  as(cells[i + 4]), as(cells[i + 5]), as(cells[i + 6]), as(cells[i + 7])
#define FOVEAL_ALL(as) FOVEAL_EIGHT(as, 0), FOVEAL_EIGHT(as, 8), FOVEAL_EIGHT(as, 16), FOVEAL_EIGHT(as, 24)
// clang-format on

/// Thread t gets 32 columns of the t-th lane from `address` on.
FOVEAL_DEVICE void load_lanes(float (&cells)[32], TensorAddress address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 " FOVEAL_CELLS ", [%32];"
               : FOVEAL_ALL("=f")
               : "r"(address)
               : "memory");
}

FOVEAL_DEVICE void store_lanes(TensorAddress address, const float (&cells)[32]) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], " FOVEAL_CELLS ";" ::FOVEAL_ALL("f"),
               "r"(address)
               : "memory");
}

/// 64 columns of 16 lanes, spread over the warp as tile/fragment.cuh says.
FOVEAL_DEVICE void load_fragments(float (&cells)[32], TensorAddress address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x8.b32 " FOVEAL_CELLS ", [%32];"
               : FOVEAL_ALL("=f")
               : "r"(address)
               : "memory");
}

#undef FOVEAL_ALL
#undef FOVEAL_EIGHT
#undef FOVEAL_CELLS

}  // namespace foveal::cuda::ptx
