// One row of the public `merge`: what each part weighs, and how the row ends.
#pragma once

#include "core/softmax.h"
#include "core/utility_problems.h"

namespace foveal::core {

/// Call `add` for each part in order, then `finish`.
class MergedRow {
 public:
  /// `parts` are the problem's, in memory that the caller can read.
  FOVEAL_HD MergedRow(const MergeProblem& problem, const MergePart* parts, int token, int head)
      : problem_(problem), token_(token), head_(head) {
    for (int i = 0; i < problem.part_count; ++i) top_ = fmaxf(top_, read(parts[i]).max);
    top_ = softmax_shift(top_);
    state_.max = 0;
    for (int i = 0; i < problem.part_count; ++i) state_.sum += weight_of(parts[i]);
    // A power of two, so that it rounds nothing.
    shrink_ =
        bit_cast<float>(0x7E800000U - lesser(bit_cast<uint32_t>(state_.sum) & 0x7F800000U, 0x7E000000U));
  }

  /// The weight of the part's `out`. If that is 0, `out` may hold anything. All add up to less than 1, so a
  /// sum of the type's largest values doesn't overflow.
  FOVEAL_HD float add(const MergePart& part) const { return weight_of(part) * shrink_; }

  /// Its `lse` is in the problem's base.
  FOVEAL_HD RowResult finish() const {
    RowResult result = state_.finish(problem_.sink(head_) - top_ * (problem_.base_two ? kLn2 : 1));
    result.factor /= shrink_;
    result.lse = top_ + result.lse * (problem_.base_two ? kLog2E : 1);
    return result;
  }

 private:
  FOVEAL_HD float weight_of(const MergePart& part) const {
    const SoftmaxState own = read(part);
    return own.sum * power_of_two((own.max - top_) * (problem_.base_two ? 1 : kLog2E));
  }

  /// In the problem's base.
  FOVEAL_HD SoftmaxState read(const MergePart& part) const {
    const float max = load_statistic(part.lse);
    const float sum = part.sum.data != nullptr ? load_statistic(part.sum) : 1;
    if (fabsf(max) == kInfinity || sum == 0) return {};
    return {max, sum};
  }

  FOVEAL_HD float load_statistic(const TokenRows& rows) const {
    const uint8_t* const address = rows.row(token_, head_);
    if (reinterpret_cast<uintptr_t>(address) % sizeof(float) != 0) return load_unaligned<float>(address);
    return *reinterpret_cast<const float*>(address);
  }

  const MergeProblem& problem_;
  int token_;
  int head_;
  /// The largest maximum. It is subtracted before the base changes, so that large ones lose no precision.
  float top_ = -kInfinity;
  SoftmaxState state_;
  float shrink_;
};

}  // namespace foveal::core
