#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

enum class Major { kK = 0, kMN = 1 };

inline void wgmma_fence() { model::fence_products(); }
inline void wgmma_commit() { model::commit_products(); }

template <int kPending = 0>
void wgmma_wait() {
  model::wait_for_products(kPending);
}

template <int kCount>
void pin(float (&)[kCount]) {}

template <int kRegisters>
void grow_registers() {}

template <int kRegisters>
void shrink_registers() {}

template <DType kType, Major kA = Major::kK, Major kB = Major::kK, int kCount>
void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b, bool accumulate = true) {
  static_assert(kType != DType::kFloat8E4m3 || (kA == Major::kK && kB == Major::kK));
  model::issue_product({kType, false, kA == Major::kMN, kB == Major::kMN, 2 * kCount}, sums, nullptr, a, b,
                       accumulate);
}

template <DType kType, Major kB = Major::kK, int kCount>
void wgmma_from_registers(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b, bool accumulate = true) {
  static_assert(kType != DType::kFloat8E4m3 || kB == Major::kK);
  model::issue_product({kType, true, false, kB == Major::kMN, 2 * kCount}, sums, a, 0, b, accumulate);
}

}  // namespace foveal::cuda::ptx
