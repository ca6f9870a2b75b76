// The running softmax of the two rows that a lane holds part of.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::tile {

/// Scores come unscaled, with a positive `scale` that joins the subtraction of the maximum.
template <DType kType>
class RowSoftmax {
 public:
  /// Turns scores into weights, in place. Returns, alike for the whole warp, whether sums of earlier weights
  /// must be multiplied by `rescale`. That is rare: a maximum may go stale.
  template <int kCount>
  FOVEAL_DEVICE bool update(float (&scores)[kCount], float scale, float (&rescale)[2]) {
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = fmaxf(peak_[half], largest(scores, half));
      outgrown |= is_outgrown(half, scale);
      rescale[half] = 1;
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) raise(scale, rescale);
    exponentiate<0, kCount>(scores, scale);
    return outgrown;
  }

  /// The part of `update` before `exponentiate`, in half the comparisons on Hopper: floats from zero up are
  /// ordered like integers, of which one instruction compares three. `rescale` is set only if it is needed.
  template <int kCount>
  FOVEAL_DEVICE bool prepare(const float (&scores)[kCount], float scale, float (&rescale)[2]) {
    const float earlier[2] = {peak_[0], peak_[1]};
    bool needs_care = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int bits = __float_as_int(earlier[half]);
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        bits = __vimax3_s32(bits, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
      peak_[half] = __int_as_float(bits);
      needs_care |= bits >= limit_[half];
    }
    bool outgrown = __any_sync(kAllLanes, needs_care);
    if (outgrown) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Negative floats are in the opposite order.
        int bits = __float_as_int(earlier[half]);
#pragma unroll
        for (int i = 2 * half; i < kCount; i += 4)
          bits = __vimin3_s32(bits, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
        if (__float_as_int(peak_[half]) < 0) peak_[half] = __int_as_float(bits);
      }
      outgrown = __any_sync(kAllLanes, is_outgrown(0, scale) | is_outgrown(1, scale));
      if (outgrown) raise(scale, rescale);
      set_limits(scale);
    }
    return outgrown;
  }

  /// Forgets the rows so far, and prepares the first scores of new ones.
  template <int kCount>
  FOVEAL_DEVICE void restart(const float (&scores)[kCount], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = quad_max(largest(scores, half));
      max_[half] = Weights::maximum_for(peak_[half] * scale);
      sum_[half] = 0;
    }
    set_limits(scale);
  }

  /// Turns scores `kBegin` to `kEnd` - 1 into weights.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_DEVICE void exponentiate(float (&scores)[kCount], float scale) {
    const float shift[2] = {fmaxf(max_[0], kLowest), fmaxf(max_[1], kLowest)};
    float block_sum[2];  // One by one, small weights would be lost beside a large sum.
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -shift[half_of(i)]));
      block_sum[half_of(i)] = i < kBegin + 4 && i % 2 == 0 ? scores[i] : block_sum[half_of(i)] + scores[i];
    }
    static_assert(kBegin % 4 == 0 && kEnd % 4 == 0);
    if constexpr (kBegin < kEnd) {
      sum_[0] += block_sum[0];
      sum_[1] += block_sum[1];
    }
  }

  /// Of the whole upper row in even lanes, and of the lower in odd ones. Its peak is not yet scaled. All
  /// lanes call it.
  FOVEAL_DEVICE core::SoftmaxState state() const {
    const bool is_lower = lane_index() % 2 != 0;
    const auto over_row = [&](const float(&parts)[2], const auto& combine) {
      const float other = __shfl_xor_sync(kAllLanes, is_lower ? parts[0] : parts[1], 1);
      const float pair = combine(is_lower ? parts[1] : parts[0], other);
      return combine(pair, __shfl_xor_sync(kAllLanes, pair, 2));
    };
    return {is_lower ? max_[1] : max_[0], over_row(sum_, [](float a, float b) { return a + b; }),
            over_row(peak_, [](float a, float b) { return fmaxf(a, b); })};
  }

  /// Against a stale maximum, the peak's weight is no power of two, so the product sees it rounded. In a row
  /// that it dominates, that error would reach the output whole. This factor cancels it.
  static FOVEAL_DEVICE float peak_correction(const core::SoftmaxState& state, float scale) {
    const float weight = core::power_of_two(fmaf(state.peak, scale, -state.max));
    const float excess = ptx::unpack<kType>(ptx::pack<kType>(weight, 0)).x - weight;
    return state.sum > 0 ? 1 - excess * core::reciprocal(state.sum + excess) : 1;
  }

 private:
  using Weights = WeightRange<kType>;
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  template <int kCount>
  static FOVEAL_DEVICE float largest(const float (&scores)[kCount], int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
#pragma unroll
    for (int i = 4 + 2 * half; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  FOVEAL_DEVICE bool is_outgrown(int half, float scale) const {
    return Weights::outgrows(peak_[half] * scale, max_[half]);
  }

  FOVEAL_DEVICE void set_limits(float scale) {
    constexpr float kShortOfOne = 1 - 0x1p-20F;  // More than any rounding here or in `is_outgrown`.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float limit = __fdividef(max_[half] + Weights::kCeiling, scale) * kShortOfOne;
      limit_[half] = __float_as_int(peak_[half]) >= 0 && limit > 0 ? __float_as_int(limit)
                                                                   : std::numeric_limits<int>::min();
    }
  }

  /// Moves the maximum of each row whose peak has outgrown it, and gives the factors for earlier sums. No
  /// other row moves, so a row's peak was always weighed against its present maximum.
  FOVEAL_DEVICE void raise(float scale, float (&rescale)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = quad_max(peak_[half]);
      const float max = is_outgrown(half, scale) ? Weights::maximum_for(peak_[half] * scale) : max_[half];
      rescale[half] = core::rescale_factor(max_[half], max);
      sum_[half] *= rescale[half];
      max_[half] = max;
    }
  }

  float max_[2] = {-core::kInfinity, -core::kInfinity};
  // These two may cover this lane's columns alone.
  float sum_[2] = {0, 0};
  float peak_[2] = {-core::kInfinity, -core::kInfinity};
  int limit_[2] = {};  ///< For `prepare`, after `restart`: a peak of lower bits needs no care.
};

}  // namespace foveal::cuda::tile
