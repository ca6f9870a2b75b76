// A row's softmax in fp64, for the rare row whose scores or sums fp32 cannot hold.
#pragma once

#include <cmath>

#include "core/attention_problem.h"

namespace foveal::core {

/// In natural units: `RowScores` folds factors together, which can overflow.
struct Fp64Softmax {
  double max = -kInfinity;
  double sum = 0;

  FOVEAL_HD static double scaled(const ScoreModifier& modifier, const Request& request, int kv_head,
                                 double dot) {
    return dot * modifier.scale * modifier.q_scale(request.index, kv_head) *
           modifier.k_scale(request.index, kv_head);
  }

  FOVEAL_HD static double score(const AttentionProblem& problem, const Request& request, int kv_head,
                                QueryRow row, int key, double dot) {
    const ScoreModifier& modifier = problem.scores;
    const float bias = problem.mask.matrix_row(request, row.query, row.head).bias(key);
    if (bias == -kInfinity) return bias;
    double score = scaled(modifier, request, kv_head, dot);
    if (modifier.softcap != 0)
      score = modifier.softcap * tanhf(static_cast<float>(score * reciprocal(modifier.softcap)));
    const double distance = AttentionProblem::alibi_origin(request, row.query) - key;
    return score + bias - modifier.alibi_slopes(request.index, row.head) * fabs(distance);
  }

  /// Whether fp32's rounding of a score's `terms`, scaled and without their signs, reaches the bound on
  /// `lse`.
  FOVEAL_HD static bool is_mostly_rounding(double score, double terms) {
    constexpr double kMostCancellation = 128;
    return fabs(terms) > kMostCancellation * fmax(1.0, fabs(score));
  }

  /// Only scores and sums need the range of fp64. A weight lies between 0 and 1.
  FOVEAL_HD static double exponential(double x) { return power_of_two(static_cast<float>(x * kLog2E)); }

  /// Takes `peak` for the maximum if it is larger. Returns the factor for earlier sums.
  FOVEAL_HD double raise(double peak) {
    if (!(peak > max)) return 1;
    const double factor = exponential(max - peak);
    sum *= factor;
    max = peak;
    return factor;
  }

  FOVEAL_HD double weight(double score) const { return score == -kInfinity ? 0 : exponential(score - max); }

  FOVEAL_HD double factor(const RowEnding& ending) const {
    return sum == 0 ? 0
                    : static_cast<double>(ending.gain) *
                          reciprocal(static_cast<float>(
                              sum + exponential(static_cast<double>(ending.sink) - ending.bias - max)));
  }

  /// `lse` stays finite, since `merge` takes a part with an infinite one for empty.
  FOVEAL_HD RowResult statistics(const RowEnding& ending) const {
    const double lse = max + logarithm_base_two(static_cast<float>(sum)) * kLn2 + ending.bias;
    const float largest = largest_of(DType::kFloat32);
    const auto narrowed = static_cast<float>(lse);
    return {1, ending.reported(fabs(lse) < kInfinity ? fmaxf(fminf(narrowed, largest), -largest) : narrowed),
            static_cast<float>(sum == sum ? max : sum)};
  }
};

}  // namespace foveal::core
