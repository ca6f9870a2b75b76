// Weights and values as the operands of an e4m3 product, which runs along 32 keys a step.
//
// Both operands need their keys side by side, in any one order. Of each 16 keys, lane q of a quad has scored
// 2q, 2q + 1, 2q + 8 and 2q + 9, and a transposing load gives it the same four. So those are its word.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/e4m3.cuh"

namespace foveal::cuda::tile {

inline constexpr int kE4m3StepKeys = 32;

/// The weights of keys 32 `step` to 32 `step` + 31: a left operand, or `store_matrices`'s.
template <int kCount>
FOVEAL_DEVICE void pack_e4m3_weights(uint32_t (&fragment)[4], const float (&weights)[kCount], int step) {
  static_assert(2 * kCount % kE4m3StepKeys == 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = 16 * step + 8 * (i / 2) + 2 * (i % 2);
    fragment[i] = ptx::pack_e4m3(weights[first], weights[first + 1], weights[first + 4], weights[first + 5]);
  }
}

/// For `permute_bytes`: of a pair of neighbouring columns, the even or the odd one.
inline constexpr uint32_t kEvenColumn = 0x6420;
inline constexpr uint32_t kOddColumn = 0x7531;

/// `loaded` is what `load_matrices<true>` gives for two tiles of 16 keys x 16 bytes, each as its upper and
/// lower half. Words 0 and 1 of `columns` then hold this lane's keys of the first tile, in its columns
/// 2 (lane / 4) and 2 (lane / 4) + 1; words 2 and 3 those of the second. `first` says which comes first.
FOVEAL_DEVICE void sort_e4m3_columns(uint32_t (&columns)[4], const uint32_t (&loaded)[4],
                                     uint32_t first = kEvenColumn) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    columns[i] = ptx::permute_bytes(loaded[i], loaded[i + 1], first);
    columns[i + 1] = ptx::permute_bytes(loaded[i], loaded[i + 1], first ^ kEvenColumn ^ kOddColumn);
  }
}

}  // namespace foveal::cuda::tile
