// The scorers' slow path. Where padding, a missing page or the range of fp32 may have spoilt a score, a
// scorer writes NaN and says so. Its block then works the NaNs of its share out again, in fp64.
#pragma once

#include "cuda/common/index_schedule.cuh"
#include "cuda/ptx/convert.cuh"

namespace foveal::cuda {

/// Stands in for a float in a row of scores.
struct Bf16Score {
  uint16_t bits;

  FOVEAL_DEVICE void operator=(float score) { bits = ptx::pack<DType::kBFloat16>(score, 0); }
  FOVEAL_DEVICE explicit operator float() const { return ptx::unpack<DType::kBFloat16>(bits).x; }
};

/// NaN unless `score` is finite.
FOVEAL_DEVICE float finite_or_nan(float score) { return fmaf(score, 0, score); }

/// By a whole warp, like the two below.
FOVEAL_DEVICE bool query_holds_nan(const core::IndexProblem& problem, int token) {
  bool found = false;
  for (int head = lane_index(); head < problem.heads && !found; head += kWarpSize)
    found = problem.head_holds_nan(token, head);
  return __any_sync(kAllLanes, found);
}

FOVEAL_DEVICE float careful_score(const core::IndexProblem& problem, int token, core::Place place) {
  double sum = 0;
  for (int head = lane_index(); head < problem.heads; head += kWarpSize)
    sum += problem.weighted_product(token, head, place);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return static_cast<float>(problem.key_scale<double>(place) * sum);
}

/// The block's warps share out `keys`.
template <class Score>
FOVEAL_DEVICE void redo_row(const core::IndexProblem& problem, const core::Request& request, int token,
                            core::Range keys, Score* scores) {
  const auto end = static_cast<unsigned>(keys.end);
  enum { kUnread, kNumbers, kNan } query = kUnread;
  for (unsigned first = keys.begin + warp_index() * kWarpSize; first < end; first += blockDim.x) {
    const unsigned key = first + lane_index();
    core::Place place;
    if (key < end && core::is_nan(static_cast<float>(scores[key]))) {
      place = problem.batch.place(problem.k, request, static_cast<int>(key));
      if (!place.exists()) scores[key] = -core::kInfinity;
    }
    const bool is_open = place.exists() && query != kNan && !problem.key_holds_nan(place);
    unsigned open = __ballot_sync(kAllLanes, is_open);
    if (open != 0 && query == kUnread) query = query_holds_nan(problem, token) ? kNan : kNumbers;
    for (; open != 0 && query == kNumbers; open &= open - 1) {
      const int lane = __ffs(static_cast<int>(open)) - 1;
      const float score =
          careful_score(problem, token,
                        {__shfl_sync(kAllLanes, place.page, lane), __shfl_sync(kAllLanes, place.row, lane)});
      if (lane == lane_index()) scores[key] = score;
    }
  }
}

/// By the whole block, after a barrier.
template <class Score>
FOVEAL_RARE_DEVICE void redo_nan_scores(const core::IndexProblem& problem, const ScoreJob& job,
                                        const IndexSchedule& schedule, unsigned share) {
  schedule.for_each_segment(share, [&](const Segment& segment) {
    for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      const core::Range seen = schedule.keys(row);
      redo_row(problem, segment.request, job.tokens.begin + row, seen.intersect(segment.keys()),
               schedule.scores<Score>(job, row));
    }
  });
}

}  // namespace foveal::cuda
