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
      peak_[half] = fmaxf(peak_[half], largest(scores, half));
      outgrown |= outgrows(half, peak_[half] * scale);
      rescale[half] = 1;
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) rescale[half] = raise(half, peak_[half] * scale);
    }
    exponentiate<0, kCount>(scores, scale);
    return outgrown;
  }

  /// The part of `update` before `exponentiate`, for a kernel that reports no peak. It takes half the
  /// comparisons on Hopper: a peak below 0 counts as 0. `rescale` is set only if it is needed.
  template <int kCount>
  FOVEAL_DEVICE bool raise_without_peak(const float (&scores)[kCount], float scale, float (&rescale)[2]) {
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Floats from zero up are ordered like integers, of which one instruction compares three.
      int bound = __float_as_int(peak_[half]);
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        bound = __vimax3_s32(bound, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
      peak_[half] = __int_as_float(bound);
      outgrown |= outgrows(half, peak_[half] * scale);
    }
    outgrown = __any_sync(kAllLanes, outgrown);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) rescale[half] = raise(half, largest(scores, half) * scale);
    }
    return outgrown;
  }

  /// Forgets the rows so far and takes the first scores of new ones, for `raise_without_peak`.
  template <int kCount>
  FOVEAL_DEVICE void restart(const float (&scores)[kCount], float scale) {
    *this = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = largest(scores, half);
      max_[half] = quad_max(peak * scale);
      peak_[half] = peak > 0 ? peak : 0;
    }
  }

  /// Turns scores `kBegin` to `kEnd` - 1 into weights.
  template <int kBegin, int kEnd, int kCount>
  FOVEAL_DEVICE void exponentiate(float (&scores)[kCount], float scale) {
    const float shift[2] = {core::softmax_shift(max_[0]), core::softmax_shift(max_[1])};
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -shift[half_of(i)]));
      sum_[half_of(i)] += scores[i];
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

  FOVEAL_DEVICE bool outgrows(int half, float peak) const {
    return peak > max_[half] + core::kRescaleThreshold;
  }

  /// Moves a row's maximum up to the largest of its lanes' `peak`s, if that has outgrown it. Returns the
  /// factor for earlier sums. No other row moves, so a row's peak was always weighed against its present
  /// maximum.
  FOVEAL_DEVICE float raise(int half, float peak) {
    peak = quad_max(peak);
    const float max = outgrows(half, peak) ? peak : max_[half];
    const float factor = core::rescale_factor(max_[half], max);
    sum_[half] *= factor;
    max_[half] = max;
    return factor;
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

FOVEAL_DEVICE uint32_t columns_in(core::Range range) {
  return columns_below(range.end) & ~columns_below(range.begin);
}

/// Gives -inf to the scores of one half's row whose bit in `seen` is clear.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, uint32_t seen) {
  static_assert(kCount <= 64);
#pragma unroll
  for (int column = 0; column < kCount / 2; ++column) {
    if ((seen & 1U << column) == 0) scores[4 * (column / 2) + 2 * half + column % 2] = -core::kInfinity;
  }
}

/// The same for the keys outside `visible`. Column 0 is key `first_key`.
template <int kCount>
FOVEAL_DEVICE void mask_row(float (&scores)[kCount], int half, int first_key, core::Range visible) {
  mask_row(scores, half, columns_in({visible.begin - first_key, visible.end - first_key}));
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
  const bool exists = row < tile.rows.end;
  if (!tile.is_whole()) {
    if (writes & exists) partials.states[tile.partial_row + (row - tile.rows.begin)] = state;
    return exists ? 1 : 0;
  }
  // Without further branches, the chains of arithmetic overlap.
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
  const core::RowResult result = problem.ending(tile.request.index, tile.kv_head, query.head).finish(state);
  if (writes & exists) problem.store_statistics(query, result);
  return exists ? result.factor : 0;
}

/// Against a stale maximum, the peak's weight is not 1, so the product sees it rounded. In a row that it
/// dominates, that error would reach the output whole. This factor cancels it.
template <DType kType>
FOVEAL_DEVICE float peak_correction(const core::SoftmaxState& unscaled, float scale) {
  const float weight = core::power_of_two(fmaf(unscaled.peak, scale, -core::softmax_shift(unscaled.max)));
  const float excess = ptx::unpack<kType>(ptx::pack<kType>(weight, 0)).x - weight;
  const float correction = 1 - excess * core::reciprocal(unscaled.sum + excess);
  return (unscaled.peak != 0) & (unscaled.sum > 0) ? correction : 1;
}

/// `finish_row` for the warp's 16 rows from `first_row` on. `state` is a `RowSoftmax`'s.
template <DType kType>
FOVEAL_DEVICE void finish_rows(const core::AttentionProblem& problem, const core::Partials& partials,
                               const core::Tile& tile, int first_row, core::SoftmaxState state, float scale,
                               float (&factors)[2]) {
  const int half = lane_index() % 2;
  const float correction = peak_correction<kType>(state, scale);
  state.peak *= scale;
  const float own = correction * finish_row(problem, partials, tile, first_row + row_of_lane(), state,
                                            lane_index() % 4 < 2);
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  factors[0] = half == 0 ? own : other;
  factors[1] = half == 0 ? other : own;
}

}  // namespace foveal::cuda::tile
