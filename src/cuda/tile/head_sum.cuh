// The indexer's sum over heads, on the sums of a matrix product whose rows are keys and whose columns are
// heads. Whatever leaves fp32's range here ends as an infinite or NaN total.
#pragma once

#include "core/selection_problem.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

/// For products of `kType`.
template <DType kType>
struct HeadSum {
  /// A sum of bf16 products can overflow to -inf, which a maximum would hide. `x + |x|`, twice the ReLU,
  /// turns it into NaN, but is slower.
  static constexpr bool kDoubles = kType == DType::kBFloat16;

  /// `factor` times a head's weight, for `add`. An extreme one reads as NaN; with the others, no sum over
  /// e4m3 or fp16 products can overflow.
  static FOVEAL_DEVICE float weight(const core::IndexProblem& problem, int token, int head,
                                    float factor = 1) {
    const DType type = problem.weights.type;
    const float stored = float_of_bits(load_bits(problem.weights.row(token, head), 0, type), type);
    const float scaled = stored * factor * (kDoubles ? 0.5F : 1);
    const bool is_ordinary = fabsf(scaled) >= 0x1p-100F && fabsf(scaled) <= 0x1p70F;
    return is_ordinary || stored == 0 || factor == 0 ? scaled : core::not_a_number();
  }

  /// Adds weight times ReLU of this lane's columns to its two rows' `totals`.
  template <int kCount>
  static FOVEAL_DEVICE void add(float (&totals)[2], const float (&sums)[kCount],
                                const float (&weights)[kCount / 2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float rectified = kDoubles ? sums[i] + fabsf(sums[i]) : ptx::relu(sums[i]);
      totals[half_of(i)] = fmaf(weights[i / 4 * 2 + i % 2], rectified, totals[half_of(i)]);
    }
  }
};

}  // namespace foveal::cuda::tile
