// A soft cap in a few instructions a score. The card's own tanh has 11 bits, which is far too few.
#pragma once

#include "core/score_modifier.h"
#include "cuda/ptx/reciprocal.cuh"

namespace foveal::cuda::tile {

/// With y = 2 log2(e) x, tanh(x) is 1 - 2 / (2^y + 1). Scores come out in units of `scale()`, so that the
/// softmax can go on as for plain ones.
class SoftCap {
 public:
  /// That form errs by up to 3e-7 of the cap, however small the score. Up to here `lse` can bear it.
  static constexpr float kLargest = 64;

  /// What turns a dot product into y.
  static FOVEAL_DEVICE float factor(const core::RowScores& scores) { return scores.scale * kUnits; }
  /// What turns a result into a base-2 score.
  static FOVEAL_DEVICE float scale(const core::RowScores& scores) { return scores.cap * (1 / kUnits); }

  /// Two special functions a score, of which the card does few at a time.
  template <int kCount>
  static FOVEAL_DEVICE void apply(float (&scores)[kCount], float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = of_any(scores[i] * factor);
  }

  /// None, if `may_vary` and the warp's scores are all below 0.69 caps. A score's last bits then depend on
  /// its neighbours. By the whole warp.
  template <int kCount>
  static FOVEAL_DEVICE void apply_sparingly(float (&scores)[kCount], float factor, bool may_vary) {
    constexpr uint32_t kTwoOrMore = 1U << 30;
    uint32_t bits = may_vary ? 0 : kTwoOrMore;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= __float_as_uint(scores[i] *= factor);
    if (__any_sync(kAllLanes, (bits & kTwoOrMore) != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = of_any(scores[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = of_small(scores[i]);
    }
  }

 private:
  static constexpr float kUnits = 2 * core::kLog2E;

  static FOVEAL_DEVICE float of_any(float y) {
    return fmaf(ptx::reciprocal(core::power_of_two(y) + 1), -2 * kUnits, kUnits);
  }

  /// The odd polynomial of least relative error (3e-7) for |y| <= 2.
  static FOVEAL_DEVICE float of_small(float y) {
    const float square = y * y;
    float sum = fmaf(square, 2.92501891e-6F, -8.85688184e-5F);
    sum = fmaf(square, sum, 1.91736462e-3F);
    sum = fmaf(square, sum, -4.00352339e-2F);
    return y * fmaf(square, sum, 1);
  }
};

}  // namespace foveal::cuda::tile
