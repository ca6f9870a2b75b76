// The running softmax of a transposed block of scores: a warpgroup's 64 rows are keys, and its columns are
// queries.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::tile {

/// A lane holds two keys of `kColumns / 4` columns; this is the one that a sum belongs to.
__host__ __device__ constexpr int own_column_of(int sum) { return sum / 4 * 2 + sum % 2; }
__host__ __device__ constexpr int sum_of(int own, int half) { return own / 2 * 4 + 2 * half + own % 2; }
FOVEAL_DEVICE int column_of_own(int own) { return fragment_column(sum_of(own, 0)); }

/// Drops the lane's first column and appends `last`: a loop can then visit all columns without being
/// unrolled.
template <int kCount>
FOVEAL_DEVICE void rotate_columns(float (&sums)[kCount], const float (&last)[2]) {
#pragma unroll
  for (int own = 0; own < kCount / 2; ++own) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sums[sum_of(own, half)] = own + 1 < kCount / 2 ? sums[sum_of(own + 1, half)] : last[half];
  }
}

template <int kCount>
FOVEAL_DEVICE void scale_columns(float (&sums)[kCount], const float (&factors)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[own_column_of(i)];
}

/// What is known of a column.
struct alignas(16) ColumnTotals {
  float max;
  float peak;
  float sum;
  float rounded_sum;  ///< Of the weights as the product sees them. Dividing by it cancels their rounding.

  FOVEAL_DEVICE core::SoftmaxState state() const { return {max, sum, peak}; }
  FOVEAL_DEVICE float rounding_correction() const {
    return rounded_sum != 0 ? sum * core::reciprocal(rounded_sum) : 1;
  }
};

template <int kColumns>
struct ColumnExchange {
  ColumnTotals of_warp[kWarpgroupSize / kWarpSize][kColumns];
};

/// All four warps call every function, and meet at the named barrier `kBarrier`.
template <DType kType, int kColumns, int kBarrier>
class ColumnSoftmax {
 public:
  static constexpr int kOwn = kColumns / 4;
  using Scores = float[kColumns / 2];

  FOVEAL_DEVICE explicit ColumnSoftmax(ColumnExchange<kColumns>& exchange) : exchange_(exchange) {
#pragma unroll
    for (ColumnTotals& column : own_) column = {-core::kInfinity, -core::kInfinity, 0, 0};
  }

  /// Turns base-2 scores into weights that `kType` holds exactly. Returns whether sums of earlier weights
  /// must be multiplied by `rescale`; only then do the warps exchange their maxima.
  FOVEAL_DEVICE bool update(Scores& scores, float (&rescale)[kOwn]) {
    bool outgrown = false;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float larger_score = fmaxf(scores[sum_of(own, 0)], scores[sum_of(own, 1)]);
      own_[own].peak = fmaxf(own_[own].peak, larger_score);
      outgrown |= Weights::outgrows(larger_score, own_[own].max);
    }
    outgrown = ptx::sync_threads_any(kBarrier, kWarpgroupSize, outgrown);
    if (outgrown) raise_maxima(rescale);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      ColumnTotals& column = own_[own];
      float& upper = scores[sum_of(own, 0)];
      float& lower = scores[sum_of(own, 1)];
      const float2 weights = {core::power_of_two(upper - core::softmax_shift(column.max)),
                              core::power_of_two(lower - core::softmax_shift(column.max))};
      const float2 rounded = ptx::unpack<kType>(ptx::pack<kType>(weights.x, weights.y));
      column.sum += weights.x + weights.y;
      column.rounded_sum += rounded.x + rounded.y;
      upper = rounded.x;
      lower = rounded.y;
    }
    return outgrown;
  }

  /// Thread t gets the totals of column t % kColumns.
  FOVEAL_DEVICE ColumnTotals finish() const {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const auto add = [](float a, float b) { return a + b; };
      const ColumnTotals totals{own_[own].max, over_warp(own_[own].peak, larger),
                                over_warp(own_[own].sum, add), over_warp(own_[own].rounded_sum, add)};
      if (lane_index() < 4) exchange_.of_warp[warp_in_group()][column_of_own(own)] = totals;
    }
    ptx::sync_threads(kBarrier, kWarpgroupSize);
    ColumnTotals totals{0, -core::kInfinity, 0, 0};
#pragma unroll
    for (const auto& of_warp : exchange_.of_warp) {
      const ColumnTotals part = of_warp[threadIdx.x % kColumns];
      totals = {part.max, fmaxf(totals.peak, part.peak), totals.sum + part.sum,
                totals.rounded_sum + part.rounded_sum};
    }
    return totals;
  }

 private:
  using Weights = WeightRange<kType>;

  static FOVEAL_DEVICE float larger(float a, float b) { return fmaxf(a, b); }

  template <class Combine>
  static FOVEAL_DEVICE float over_warp(float value, const Combine& combine) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  FOVEAL_DEVICE void raise_maxima(float (&rescale)[kOwn]) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float peak = over_warp(own_[own].peak, larger);
      if (lane_index() < 4) exchange_.of_warp[warp_in_group()][column_of_own(own)].peak = peak;
    }
    ptx::sync_threads(kBarrier, kWarpgroupSize);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      ColumnTotals& column = own_[own];
      float peak = -core::kInfinity;
#pragma unroll
      for (const auto& of_warp : exchange_.of_warp) peak = fmaxf(peak, of_warp[column_of_own(own)].peak);
      const float max = fmaxf(column.max, Weights::maximum_for(peak));
      rescale[own] = core::rescale_factor(column.max, max);
      column = {max, column.peak, column.sum * rescale[own], column.rounded_sum * rescale[own]};
    }
  }

  ColumnExchange<kColumns>& exchange_;
  ColumnTotals own_[kOwn];  ///< All but `max` cover this lane's keys alone.
};

}  // namespace foveal::cuda::tile
