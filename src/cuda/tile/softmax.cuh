// The running softmax of the rows that a lane holds part of.
#pragma once

#include "cuda/tile/layout.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::tile {

/// Scores come unscaled, with a positive `scale` that joins the subtraction of the maximum. Weights will be
/// rounded to `kType`.
template <DType kType, class Layout = QuadLayout>
class Softmax {
 public:
  static constexpr int kRows = Layout::kOwnRows;

  FOVEAL_DEVICE Softmax() {
    fill(max_, -core::kInfinity);
    fill(sum_, 0);
    fill(peak_, -core::kInfinity);
  }

  /// Turns scores into weights, in place. Returns, alike for all lanes, whether sums of earlier weights must
  /// be multiplied by `rescale`. That is rare: a maximum may go stale.
  template <int kCount>
  FOVEAL_DEVICE bool update(float (&scores)[kCount], float scale, float (&rescale)[kRows]) {
    bool outgrown = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      peak_[row] = fmaxf(peak_[row], largest(scores, row));
      outgrown |= is_outgrown(row, scale);
      rescale[row] = 1;
    }
    outgrown = Layout::any(outgrown);
    if (outgrown) raise(scale, rescale);
    exponentiate<0, kCount>(scores, scale);
    return outgrown;
  }

  /// The end of `update`, for scores `kBegin` to `kEnd` - 1. They must be the same keys of every row.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_DEVICE void exponentiate(float (&scores)[kCount], float scale) {
    static_assert(kBegin % kRows == 0 && kEnd % kRows == 0);
    float block_sum[kRows];  // One by one, small weights would be lost beside a large sum.
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      const int row = Layout::own_row_of(i);
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -fmaxf(max_[row], kLowest)));
      block_sum[row] =
          Layout::own_key_of(i) == Layout::own_key_of(kBegin) ? scores[i] : block_sum[row] + scores[i];
    }
#pragma unroll
    for (int row = 0; row < kRows && kBegin < kEnd; ++row) sum_[row] += block_sum[row];
  }

  /// Of the whole row that this lane finishes. Its peak is not yet scaled. All lanes call it.
  FOVEAL_DEVICE core::SoftmaxState state() const { return Layout::total(max_, sum_, peak_); }

  /// Against a stale maximum, the peak's weight is no power of two, so the product sees it rounded. In a row
  /// that it dominates, that error would reach the output whole. This factor cancels it.
  static FOVEAL_DEVICE float peak_correction(const core::SoftmaxState& state, float scale) {
    const float weight = core::power_of_two(fmaf(state.peak, scale, -state.max));
    const float excess = ptx::unpack<kType>(ptx::pack<kType>(weight, 0)).x - weight;
    return state.sum > 0 ? 1 - excess * core::reciprocal(state.sum + excess) : 1;
  }

 protected:
  template <int kCount>
  static FOVEAL_DEVICE float largest(const float (&scores)[kCount], int row) {
    float even = scores[Layout::index(row, 0)];
    float odd = scores[Layout::index(row, 1)];
#pragma unroll
    for (int key = 2; key < kCount / kRows; key += 2) {
      even = fmaxf(even, scores[Layout::index(row, key)]);
      odd = fmaxf(odd, scores[Layout::index(row, key + 1)]);
    }
    return fmaxf(even, odd);
  }

  FOVEAL_DEVICE bool is_outgrown(int row, float scale) const {
    return Weights::outgrows(peak_[row] * scale, max_[row]);
  }

  /// Moves the maximum of each row whose peak has outgrown it, and gives the factors for earlier sums. No
  /// other row moves, so a row's peak was always weighed against its present maximum.
  FOVEAL_DEVICE void raise(float scale, float (&rescale)[kRows]) {
    Layout::spread_maxima(peak_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float max = is_outgrown(row, scale) ? Weights::maximum_for(peak_[row] * scale) : max_[row];
      rescale[row] = core::rescale_factor(max_[row], max);
      sum_[row] *= rescale[row];
      max_[row] = max;
    }
  }

  float max_[kRows];
  // These two may cover this lane's keys alone.
  float sum_[kRows];
  float peak_[kRows];

 private:
  using Weights = WeightRange<kType>;
  static constexpr float kLowest = std::numeric_limits<float>::lowest();
};

}  // namespace foveal::cuda::tile
