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
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = fmaxf(peak_[half], largest(scores, half) * scale);
      outgrown |= peak_[half] > max_[half] + core::kRescaleThreshold;
      rescale[half] = 1;
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) rescale[half] = raise(half, peak_[half]);
    }
    exponentiate(scores, scale);
    return outgrown;
  }

  /// `update` for a kernel that reports no peak, in half the comparisons on Hopper. `rescale` is set only if
  /// it is needed.
  template <int kCount>
  FOVEAL_DEVICE bool update_without_peak(float (&scores)[kCount], float scale, float (&rescale)[2]) {
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Floats from zero up are ordered like integers, of which one instruction compares three.
      int bound = 0;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        bound = __vimax3_s32(bound, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
      outgrown |= __int_as_float(bound) * scale > max_[half] + core::kRescaleThreshold;
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        rescale[half] = raise(half, fmaxf(max_[half], largest(scores, half) * scale));
    }
    exponentiate(scores, scale);
    return outgrown;
  }

  /// Forgets the rows so far and takes the first scores of new ones, without a peak.
  template <int kCount>
  FOVEAL_DEVICE void restart(float (&scores)[kCount], float scale) {
    *this = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) max_[half] = quad_max(largest(scores, half) * scale);
    exponentiate(scores, scale);
  }

  /// Of a whole row. All lanes call it.
  FOVEAL_DEVICE core::SoftmaxState state(int half) const {
    return {max_[half], quad_sum(sum_[half]), quad_max(peak_[half])};
  }

 private:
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

  /// Moves a row's maximum up to the largest of its lanes' `peak`s. Returns the factor for earlier sums.
  FOVEAL_DEVICE float raise(int half, float peak) {
    const float max = quad_max(peak);
    const float factor = core::rescale_factor(max_[half], max);
    sum_[half] *= factor;
    max_[half] = max;
    return factor;
  }

  template <int kCount>
  FOVEAL_DEVICE void exponentiate(float (&scores)[kCount], float scale) {
    const float shift[2] = {core::softmax_shift(max_[0]), core::softmax_shift(max_[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -shift[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
  }

  float max_[2] = {-core::kInfinity, -core::kInfinity};
  // These two cover this lane's columns alone.
  float sum_[2] = {0, 0};
  float peak_[2] = {-core::kInfinity, -core::kInfinity};
};

/// A bit for each of this lane's first 32 columns, set if the column is below `limit`.
FOVEAL_DEVICE uint32_t columns_below(int limit) {
  const int reach = core::greater(limit, fragment_column(0)) - fragment_column(0);
  return __funnelshift_lc(~0U, 0, 2 * (reach >> 3) + core::lesser(reach & 7, 2));
}

/// Gives -inf to the scores of one half's row outside `visible`. Column 0 is key `first_key`.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, int first_key, core::Range visible) {
  static_assert(kCount <= 64);
  const uint32_t seen = columns_below(visible.end - first_key) & ~columns_below(visible.begin - first_key);
#pragma unroll
  for (int column = 0; column < kCount / 2; ++column) {
    if ((seen & 1U << column) == 0) scores[4 * (column / 2) + 2 * half + column % 2] = -core::kInfinity;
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
