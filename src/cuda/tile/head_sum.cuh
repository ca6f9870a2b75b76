// The indexer's sum over heads, on the sums of a matrix product whose rows are keys and whose columns are
// heads. Whatever leaves fp32's range here ends as an infinite or NaN total.
#pragma once

#include "core/selection_problem.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

/// Half of `factor` times a head's weight, for `add_heads`. An extreme one reads as NaN; with the others, no
/// sum over e4m3 or fp16 products can overflow.
FOVEAL_DEVICE float load_weight(const core::IndexProblem& problem, int token, int head, float factor = 1) {
  const DType type = problem.weights.type;
  const float weight = float_of_bits(load_bits(problem.weights.row(token, head), 0, type), type);
  if (weight == 0 || factor == 0) return weight * factor;
  const float half = weight * factor * 0.5F;
  return fabsf(half) >= 0x1p-100F && fabsf(half) <= 0x1p70F ? half : core::not_a_number();
}

/// Adds weight times ReLU of this lane's columns to its two rows' `totals`. `x + |x|` is twice the ReLU, and
/// unlike a maximum it doesn't hide a sum that overflowed to -inf.
template <int kCount>
FOVEAL_DEVICE void add_heads(float (&totals)[2], const float (&sums)[kCount],
                             const float (&weights)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    totals[half_of(i)] = fmaf(weights[i / 4 * 2 + i % 2], sums[i] + fabsf(sums[i]), totals[half_of(i)]);
  }
}

}  // namespace foveal::cuda::tile
