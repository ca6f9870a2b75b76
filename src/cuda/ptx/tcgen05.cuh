// Blackwell's matrix product, whose sums lie in tensor memory: sums[M, N] += a[M, K] * b[K, N], with K 32
// bytes. One thread issues each of these, even for a pair of blocks. They finish in any order, except that a
// product follows earlier copies, and earlier products of its own shape and sums.
#pragma once

#include "cuda/ptx/tcgen05_descriptors.cuh"
#include "cuda/ptx/tensor_memory.cuh"

namespace foveal::cuda::ptx {

#define FOVEAL_TENSOR_MMA(form, kind, a_operand, bound_a)                                    \
  asm volatile(                                                                              \
      "{ .reg .pred keep; setp.ne.b32 keep, %4, 0;\n"                                        \
      "tcgen05.mma" form ".kind::" kind " [%0], " a_operand ", %2, %3, keep; }" ::"r"(sums), \
      bound_a, "l"(b), "n"(kProduct.descriptor()), "r"(int{accumulate})                      \
      : "memory")

#define FOVEAL_TENSOR_MMA_OF_TYPE(form, ...)           \
  if constexpr (kProduct.type == DType::kFloat8E4m3) { \
    FOVEAL_TENSOR_MMA(form, "f8f6f4", __VA_ARGS__);    \
  } else {                                             \
    FOVEAL_TENSOR_MMA(form, "f16", __VA_ARGS__);       \
  }

#define FOVEAL_TENSOR_MMA_OF_FORM(...)                          \
  if constexpr (kProduct.form == ProductForm::kPair) {          \
    FOVEAL_TENSOR_MMA_OF_TYPE(".cta_group::2", __VA_ARGS__)     \
  } else if constexpr (kProduct.form == ProductForm::kFolded) { \
    FOVEAL_TENSOR_MMA_OF_TYPE(".ws.cta_group::1", __VA_ARGS__)  \
  } else {                                                      \
    FOVEAL_TENSOR_MMA_OF_TYPE(".cta_group::1", __VA_ARGS__)     \
  }

/// Both operands by descriptor. In a pair each block supplies half of a's rows and half of b's columns.
template <TensorProduct kProduct>
FOVEAL_DEVICE void tensor_mma(TensorAddress sums, uint64_t a, uint64_t b, bool accumulate) {
  FOVEAL_TENSOR_MMA_OF_FORM("%1", "l"(a))
}

/// Each lane of the sums takes its row of `a` from 8 columns of that same lane.
template <TensorProduct kProduct>
FOVEAL_DEVICE void tensor_mma_from_lanes(TensorAddress sums, TensorAddress a, uint64_t b, bool accumulate) {
  FOVEAL_TENSOR_MMA_OF_FORM("[%1]", "r"(a))
}

#undef FOVEAL_TENSOR_MMA_OF_FORM
#undef FOVEAL_TENSOR_MMA_OF_TYPE
#undef FOVEAL_TENSOR_MMA

/// 32 bytes of each of 128 K-major rows, into 8 columns. In a pair each block copies its own.
template <int kBlocks>
FOVEAL_DEVICE void copy_to_lanes(TensorAddress target, uint64_t source) {
  asm volatile("tcgen05.cp.cta_group::%2.128x256b [%0], %1;" ::"r"(target), "l"(source), "n"(kBlocks)
               : "memory");
}

/// Arrives once this thread's earlier products and copies have finished. With `kBlocks` = 2 the cluster is
/// one pair, and both its blocks get the arrival.
template <int kBlocks>
FOVEAL_DEVICE void commit_tensor_work(SharedAddress barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;" ::"r"(barrier),
        "h"(uint16_t{0b11})
        : "memory");
  }
}

}  // namespace foveal::cuda::ptx
