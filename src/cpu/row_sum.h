// A query row's attention over some of its keys: how two of them join, and how the last becomes the result.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/attention_problem.h"
#include "cpu/fp64_row.h"
#include "cpu/rows.h"

namespace foveal::cpu {

/// The most terms that go into one running sum before it is set aside. Behind one huge weight, fp32 drops
/// each tiny term that is added alone, and thousands of them would add up to an error that shows.
inline constexpr int kTermsInASum = 64;

/// Of a key that a finite bias takes past the end of fp32, such as the least number that stands for "hidden".
inline constexpr float kLeastScore = -core::largest_of(DType::kFloat32);

struct RowSum {
  core::SoftmaxState state;
  float* values;  ///< The weighted sums, against `state.max`.

  void add(const RowSum& other, int width) {
    if (other.state.sum == 0) return;
    if (state.sum == 0) {
      state = other.state;
      std::copy_n(other.values, width, values);
      return;
    }
    const float own_max = state.max;
    state.merge(other.state);
    if (own_max != state.max) {
      const float factor = core::rescale_factor(own_max, state.max);
      for (int i = 0; i < width; ++i) values[i] *= factor;
    }
    add_scaled_row(other.values, core::rescale_factor(other.state.max, state.max), width, values);
  }

  /// Writes the row's output and statistics. A sum that isn't finite may have overflowed, or met a NaN in a
  /// key that only a neighbour sees, so that row starts again. So does one with huge scores or terms.
  void finish(const core::AttentionProblem& problem, const core::Request& request, int kv_head, int row,
              Interruption& interruption) const {
    const core::QueryRow own = problem.query_row(request, kv_head, row);
    if (state.sum != 0 && !(std::isfinite(state.sum) && std::abs(state.max) <= core::kHugeScore &&
                            is_finite(values, problem.value_dim) &&
                            !may_have_cancelled(problem, request, kv_head, own, state.max))) {
      return attend_in_fp64(problem, request, kv_head, row, interruption);
    }
    const core::RowResult result = problem.ending(request, kv_head, own).finish(state);
    uint8_t* const out = problem.out.row(own.token, own.head);
    if (result.factor == 0) {
      std::fill_n(out, problem.value_dim * core::element_bytes(problem.out.type), uint8_t{0});
    } else {
      store_row(values, result.factor, problem.value_dim, problem.out.type, out);
    }
    problem.store_statistics(own, result);
  }
};

/// A row's pieces, added in their order. Whoever adds them, the bits are the same.
struct PieceSums {
  RowSum recent;
  RowSum total;

  /// After the last of the `pieces`, `total` has them all.
  void add(const RowSum& piece, int index, int pieces, int width) {
    recent.add(piece, width);
    if ((index + 1) % kTermsInASum != 0 && index + 1 < pieces) return;
    total.add(recent, width);
    recent.state = {};
  }
};

}  // namespace foveal::cpu
