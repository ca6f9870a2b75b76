// How the blocks of one kernel work through a whole selection together.
//
// A round is one job: `gridDim.x` tasks that score, and then as many that choose. Blocks take tasks in order,
// and a task waits for the steps before its own. Those have all been taken by running blocks, so the grid
// needn't be resident at once.
//
// Once a shortlist has failed, the tokens from its own on are done again, with whole rows.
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
    has_shortlists_ = false;
    first_task_ = 0 - 2 * gridDim.x;
  }

  FOVEAL_DEVICE void take_task(TaskCounts& counts) {
    if (threadIdx.x == 0) task_ = atomicAdd(&counts.taken, 1U);
    __syncthreads();
  }

  FOVEAL_DEVICE bool task_is_in_later_round() const {
    return warp_uniform(task_ - first_task_) >= 2 * gridDim.x;
  }
  FOVEAL_DEVICE bool task_scores() const { return task_ - first_task_ < gridDim.x; }
  FOVEAL_DEVICE unsigned share() const { return task_ - first_task_ - (task_scores() ? 0 : gridDim.x); }
  FOVEAL_DEVICE bool has_shortlists() const { return has_shortlists_; }
  FOVEAL_DEVICE const ScoreJob& job() const { return job_; }

  /// After the round, if that is the last one planned.
  FOVEAL_DEVICE void check_shortlists(const ScoreJob& first_job) {
    if (!warp_uniform(has_shortlists_)) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      wait_for_tasks(first_job.progress->tasks, first_task_ + 2 * gridDim.x);
      // It may be of a later round.
      const int failed = first_job.tokens.end - atomicAdd(&first_job.progress->tokens_to_redo, 0);
      if (failed < job_.tokens.end) {
        job_.tokens.end = failed;
        job_.shortlist_sizes = nullptr;
      }
    }
    __syncthreads();
  }

  static FOVEAL_DEVICE void fail_shortlist(const ScoreJob& first_job, int token) {
    atomicMax(&first_job.progress->tokens_to_redo, first_job.tokens.end - token);
  }

  /// Takes as many of the next tokens as fit. Every block comes to the same number.
  FOVEAL_RARE_DEVICE void plan_next_round(const core::IndexProblem& problem, const Rounds& rounds,
                                          int tile_tokens, IndexSchedule& schedule) {
    const int first = job_.tokens.end;
    __syncthreads();
    if (threadIdx.x == 0) {
      if (job_.shortlist_sizes != nullptr) job_.shortlist_sizes += first - job_.tokens.begin;
      job_.tokens = {first, rounds.first_job.tokens.end};
    }
    __syncthreads();
    schedule.build(problem, job_, tile_tokens);
    if (threadIdx.x == 0) {
      job_.tokens = {first, first + schedule.rows()};
      first_task_ += 2 * gridDim.x;
      has_shortlists_ = schedule.has_shortlists();
    }
    __syncthreads();
  }

  FOVEAL_DEVICE void wait_for_earlier_steps(TaskCounts& counts) const {
    if (threadIdx.x == 0) wait_for_tasks(counts, task_ - share());
    __syncthreads();
  }

  static FOVEAL_DEVICE void finish_task(TaskCounts& counts) {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&counts.finished, 1U);
    }
    // Else the compiler joins this branch with `take_task`'s, and the scorer loses its uniform registers.
    __syncwarp();
  }

 private:
  static FOVEAL_DEVICE void wait_for_tasks(TaskCounts& counts, unsigned needed) {
    while (static_cast<int>(atomicAdd(&counts.finished, 0U) - needed) < 0) __nanosleep(32);
    __threadfence();
  }

  ScoreJob job_;
  unsigned first_task_;  ///< Of the round.
  unsigned task_;
  bool has_shortlists_;
};

}  // namespace foveal::cuda
