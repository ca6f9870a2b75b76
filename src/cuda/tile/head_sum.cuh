// The indexer's sum over heads, on the sums of a matrix product whose rows are keys and whose columns are
// heads.
#pragma once

#include "core/selection_problem.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

FOVEAL_DEVICE float load_weight(const core::IndexProblem& problem, int token, int head) {
  const DType type = problem.weights.type;
  return float_of_bits(load_bits(problem.weights.row(token, head), 0, type), type);
}

/// Adds weight times ReLU of this lane's columns to its two rows' `totals`.
template <int kCount>
FOVEAL_DEVICE void add_heads(float (&totals)[2], const float (&sums)[kCount],
                             const float (&weights)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    totals[half_of(i)] = fmaf(weights[i / 4 * 2 + i % 2], ptx::relu(sums[i]), totals[half_of(i)]);
  }
}

}  // namespace foveal::cuda::tile
