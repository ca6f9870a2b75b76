// A softmax in progress: how two of them merge and how a row finishes. Scores are in base 2 inside.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace foveal::core {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

/// 2 ** x. On a GPU it is one instruction, which flushes subnormal results.
FOVEAL_HD float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

/// On a GPU these two take no branch, and are good to about 2 ** -22.
FOVEAL_HD float logarithm_base_two(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);
#else
  return std::log2(x);
#endif
}

FOVEAL_HD float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

/// Of two natural logarithms. A NaN stays.
FOVEAL_HD float log_sum_exp(float a, float b) {
  const float distance = a == b ? 0 : fabsf(a - b);
  return fmaf(logarithm_base_two(1 + power_of_two(-distance * kLog2E)), kLn2, fmaxf(a, b));
}

/// What to subtract from scores whose maximum is `max`: a row that has seen nothing must not give inf - inf.
FOVEAL_HD float softmax_shift(float max) { return max == -kInfinity ? 0.0F : max; }

/// What a sum taken against `old_max` is multiplied by to stand against `new_max`.
FOVEAL_HD float rescale_factor(float old_max, float new_max) {
  return power_of_two(old_max - softmax_shift(new_max));
}

/// What two weighted sums are multiplied by as they join.
struct Shares {
  float own;
  float other;

  FOVEAL_HD float operator()(float own_sum, float other_sum) const {
    return fmaf(other_sum, other, own_sum * own);
  }
};

struct RowResult {
  float factor;  ///< Turns the weighted sum of values into the output.
  float lse;
  float max_logit;
};

/// Beyond this, the rounding of a base-2 score in fp32 decides the weights, so its row is worked out in fp64.
inline constexpr float kHugeScore = 0x1p20F;

/// With more keys, the best of a row's large scores is all but never near 0.
inline constexpr int kFewKeys = 16;

struct alignas(16) SoftmaxState {
  float max = -kInfinity;   ///< What the weights stand against: a number near the largest score.
  float sum = 0;            ///< Of 2 ** (score - max).
  float peak = -kInfinity;  ///< The true largest score.

  FOVEAL_HD Shares merge(const SoftmaxState& other) {
    const float joint = fmaxf(max, other.max);
    const Shares shares{rescale_factor(max, joint), rescale_factor(other.max, joint)};
    *this = {joint, shares(sum, other.sum), fmaxf(peak, other.peak)};
    return shares;
  }

  /// `sink` is a natural-log logit with no value; -inf is none.
  FOVEAL_HD RowResult finish(float sink) const {
    const RowResult result{reciprocal(sum + power_of_two(fmaf(sink, kLog2E, -max))),
                           (max + logarithm_base_two(sum)) * kLn2, peak * kLn2};
    return sum == 0 ? RowResult{0, -kInfinity, -kInfinity} : result;
  }
};

}  // namespace foveal::core
