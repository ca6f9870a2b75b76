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
  FOVEAL_DEVICE void start(const ScoreJob& first_job, int first_token) {
    if (threadIdx.x != 0) return;
    job_ = first_job;
    job_.progress = nullptr;
    job_.tokens.end = first_token;
    first_task_ = 0 - 2 * gridDim.x;
  }

  FOVEAL_DEVICE void take_task(TaskCounts& counts) {
    if (threadIdx.x == 0) task_ = atomicAdd(&counts.taken, 1U);
    __syncthreads();
  }

  FOVEAL_DEVICE bool task_is_in_later_round() const { return task_ - first_task_ >= 2 * gridDim.x; }
  FOVEAL_DEVICE bool task_scores() const { return task_ - first_task_ < gridDim.x; }
  FOVEAL_DEVICE unsigned share() const { return task_ - first_task_ - (task_scores() ? 0 : gridDim.x); }
  FOVEAL_DEVICE const ScoreJob& job() const { return job_; }

  /// Takes as many of the next tokens as fit. Every block comes to the same number.
  FOVEAL_RARE_DEVICE void plan_next_round(const core::IndexProblem& problem, const Rounds& rounds,
                                          int tile_tokens, IndexSchedule& schedule) {
    const int first = job_.tokens.end;
    __syncthreads();
    if (threadIdx.x == 0) job_.tokens = {first, rounds.first_job.tokens.end};
    __syncthreads();
    schedule.build(problem, job_, tile_tokens);
    if (threadIdx.x == 0) {
      job_.tokens = {first, first + schedule.rows()};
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
  ScoreJob job_;
  unsigned first_task_;  ///< Of the round.
  unsigned task_;
};

}  // namespace foveal::cuda
