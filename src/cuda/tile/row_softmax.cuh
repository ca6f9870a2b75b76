// The running softmax of the two rows that a lane holds part of, and the masks and modifiers before it.
#pragma once

#include "core/plan.h"
#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

class RowSoftmax {
 public:
  /// Turns `scores * scale` into weights, in place; `scale` is positive. Returns, alike for the whole warp,
  /// whether sums of earlier weights must be multiplied by `rescale`. That is rare: a maximum may go stale.
  template <int kCount>
  FOVEAL_DEVICE bool update(float (&scores)[kCount], float scale, float (&rescale)[2]) {
    float largest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < kCount; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores[i]);
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = fmaxf(peak_[half], largest[half] * scale);
      outgrown |= peak_[half] > max_[half] + core::kRescaleThreshold;
      rescale[half] = 1;
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float max = quad_max(peak_[half]);
        rescale[half] = core::rescale_factor(max_[half], max);
        sum_[half] *= rescale[half];
        max_[half] = max;
      }
    }
    const float shift[2] = {core::softmax_shift(max_[0]), core::softmax_shift(max_[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -shift[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
    return outgrown;
  }

  /// Of a whole row. All lanes call it.
  FOVEAL_DEVICE core::SoftmaxState state(int half) const {
    return {max_[half], quad_sum(sum_[half]), quad_max(peak_[half])};
  }

 private:
  float max_[2] = {-core::kInfinity, -core::kInfinity};
  // These two cover this lane's columns alone.
  float sum_[2] = {0, 0};
  float peak_[2] = {-core::kInfinity, -core::kInfinity};
};

/// Gives -inf to the scores of one half's row outside `visible`. Column 0 is key `first_key`.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, int first_key, core::Range visible) {
  const int offset = first_key + fragment_column(0) - visible.begin;
  const auto size = static_cast<uint32_t>(visible.size());
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool hidden = static_cast<uint32_t>(offset + 8 * (i / 4) + i % 2) >= size;
    if (half_of(i) == half && hidden) scores[i] = -core::kInfinity;
  }
}

/// The keys of `tile` that its `row` sees.
FOVEAL_DEVICE core::Range visible_keys(const core::AttentionProblem& problem, const core::Tile& tile,
                                       int row) {
  return problem.visibility.keys_of(tile.request, problem.group.quotient(row)).intersect(tile.keys);
}

/// Stores a row's statistics, final or partial, if `writes`. Returns what its weighted sum is multiplied by.
FOVEAL_DEVICE float finish_row(const core::AttentionProblem& problem, const core::Partials& partials,
                               const core::Tile& tile, int row, const core::SoftmaxState& state,
                               bool writes) {
  if (row >= tile.rows.end) return 0;
  if (!tile.is_whole()) {
    if (writes) partials.states[tile.partial_row + (row - tile.rows.begin)] = state;
    return 1;
  }
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
  const core::RowResult result = problem.finish(state, tile.request.index, tile.kv_head, query.head);
  if (writes) problem.store_statistics(query, result);
  return result.factor;
}

/// `finish_row` for the warp's 16 rows from `first_row` on. Even lanes take the upper rows, odd ones the
/// lower.
FOVEAL_DEVICE void finish_rows(const core::AttentionProblem& problem, const core::Partials& partials,
                               const core::Tile& tile, int first_row, const RowSoftmax& softmax,
                               float (&factors)[2]) {
  const int half = lane_index() % 2;
  core::SoftmaxState state = softmax.state(0);
  const core::SoftmaxState lower = softmax.state(1);
  if (half == 1) state = lower;
  const float own =
      finish_row(problem, partials, tile, first_row + fragment_row(half), state, lane_index() % 4 < 2);
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  factors[0] = half == 0 ? own : other;
  factors[1] = half == 0 ? other : own;
}

}  // namespace foveal::cuda::tile
