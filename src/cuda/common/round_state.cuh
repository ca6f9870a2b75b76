// How the blocks of one kernel work through a whole selection together.
//
// A round is one job: `gridDim.x` tasks that score, and then as many that choose. Blocks take tasks in order,
// and a task waits for the steps before its own. Those have all been taken by running blocks, so the grid
// needn't be resident at once.
#pragma once

#include "cuda/common/index_schedule.cuh"

namespace foveal::cuda {

/// One block's progress, in shared memory. Every method is called by all its threads.
class RoundState {
 public:
  FOVEAL_DEVICE RoundState& start() {
    if (threadIdx.x == 0) {
      job_.tokens = {};
      first_task_ = 0 - 2 * gridDim.x;
    }
    return *this;
  }

  FOVEAL_DEVICE void take_task(TaskCounts& counts) {
    if (threadIdx.x == 0) task_ = atomicAdd(&counts.taken, 1U);
    __syncthreads();
  }

  FOVEAL_DEVICE bool task_is_in_later_round() const { return task_ - first_task_ >= 2 * gridDim.x; }
  FOVEAL_DEVICE bool task_scores() const { return task_ - first_task_ < gridDim.x; }
  FOVEAL_DEVICE unsigned share() const { return task_ - first_task_ - (task_scores() ? 0 : gridDim.x); }
  FOVEAL_DEVICE const ScoreJob& job() const { return job_; }

  /// Takes as many of the next tokens as fit in rows of one length. Every block comes to the same number.
  FOVEAL_DEVICE void plan_next_round(const core::IndexProblem& problem, const Rounds& rounds) {
    ScoreJob job{{job_.tokens.end, 0}, {rounds.scores, 0}, rounds.selection.count, true};
    const int left = problem.batch.tokens - job.tokens.begin;
    int rows = min(left, rounds.most_tokens);
    for (int row = thread_index(); row < rows; row += static_cast<int>(blockDim.x)) {
      const unsigned columns = job.columns(locate_query(problem, job.tokens.begin + row).keys);
      // Either the job ends before this row, or all its rows are at least as long.
      if (columns > 0) rows = min(rows, max(row, static_cast<int>(rounds.score_capacity / columns)));
    }
    rows = block_minimum(rows);
    // Top-k gives a row to a block, so a job should fill whole waves.
    if (rows < left && rows > static_cast<int>(gridDim.x)) rows -= rows % static_cast<int>(gridDim.x);
    if (threadIdx.x == 0) {
      job.tokens.end = job.tokens.begin + rows;
      job.scores.row_stride = rounds.score_capacity / rows / kScoreRowAlignment * kScoreRowAlignment;
      job_ = job;
      first_task_ += 2 * gridDim.x;
    }
    __syncthreads();
  }

  FOVEAL_DEVICE void wait_for_earlier_steps(TaskCounts& counts) const {
    if (threadIdx.x == 0) {
      const unsigned needed = task_ - share();
      while (static_cast<int>(atomicAdd(&counts.finished, 0U) - needed) < 0) __nanosleep(32);
      __threadfence();
    }
    __syncthreads();
  }

  static FOVEAL_DEVICE void finish_task(TaskCounts& counts) {
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    atomicAdd(&counts.finished, 1U);
  }

 private:
  FOVEAL_DEVICE int block_minimum(int value) {
    value = __reduce_min_sync(kAllLanes, value);
    if (lane_index() == 0) warp_minima_[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return __reduce_min_sync(kAllLanes, warp_minima_[lane_index() % (blockDim.x / kWarpSize)]);
  }

  ScoreJob job_;
  unsigned first_task_;  ///< Of the round.
  unsigned task_;
  int warp_minima_[kWarpSize];
};

}  // namespace foveal::cuda
