// The two kernels that are made of an architecture's scorer: one job's scores, and a whole selection.
//
// A scorer is a class `Block`, which every thread makes before the block's first barrier. It has:
//
//   kThreads, kResident      threads in a block, and the most blocks on a multiprocessor
//   Score                    the type of its rows of scores
//   Shape                    what the host works out from the problem, with `tile_tokens()`
//   Shared                   its shared memory, with a `schedule` and `kLentBytes` at `lent()` for top-k
//   bool score(job, share)   writes a share's scores; true if this thread asks for the careful path
//   bool shortlist(job, share)   optional: lists the scores instead; true fails the round's lists
#pragma once

#include "cuda/common/careful_scores.cuh"
#include "cuda/common/round_choice.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {

/// `share()` is asked twice, so that no register need hold it.
template <class Block, class Share>
FOVEAL_DEVICE void score_share(Block& block, const core::IndexProblem& problem, const ScoreJob& job,
                               const IndexSchedule& schedule, const Share& share) {
  if (__syncthreads_or(block.score(job, share())))
    redo_nan_scores<typename Block::Score>(problem, job, schedule, share());
}

/// A decode waits for each 64 bytes of the arguments that it reads, and in this order those are fewest.
template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResident)
    index_scores_kernel(const __grid_constant__ typename Block::Shape shape,
                        const __grid_constant__ ScoreJob job,
                        const __grid_constant__ core::IndexProblem problem) {
  auto& shared = dynamic_shared<typename Block::Shared>();
  Block block(problem, shape, shared);
  if (!job.follows_own_kernel) ptx::wait_for_previous_kernel();
  shared.schedule.build(problem, job, shape.tile_tokens());
  ptx::wait_for_previous_kernel();
  score_share(block, problem, job, shared.schedule, [] { return blockIdx.x; });
  ptx::allow_next_kernel();
  if (job.progress != nullptr && blockIdx.x == 0) shared.schedule.report(job, *job.progress);
}

template <class Block>
struct RoundsShared {
  typename Block::Shared scorer;
  RoundState state;
};

template <class Block>
concept MakesShortlists = requires(Block block, ScoreJob job) {
  block.shortlist(job, 0U);
};

template <bool kShortlists, class Block>
FOVEAL_DEVICE void run_task(Block& block, const core::IndexProblem& problem, const Rounds& rounds,
                            RoundsShared<Block>& shared) {
  const RoundState& state = shared.state;
  if (!warp_uniform(state.task_scores())) {
    static_assert(Block::Shared::kLentBytes >= kLeastCrewBytes<kShortlists>);
    choose_share<kShortlists>(rounds, state, shared.scorer.schedule, shared_address(shared.scorer.lent()),
                              Block::Shared::kLentBytes);
  } else if constexpr (kShortlists) {
    if (block.shortlist(state.job(), warp_uniform(state.share())))
      RoundState::fail_shortlist(rounds.first_job, state.job().tokens.begin);
  } else {
    score_share(block, problem, state.job(), shared.scorer.schedule,
                [&] { return warp_uniform(state.share()); });
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResident)
    select_tokens_kernel(const __grid_constant__ core::IndexProblem problem,
                         const __grid_constant__ Rounds rounds,
                         const __grid_constant__ typename Block::Shape shape) {
  auto& shared = dynamic_shared<RoundsShared<Block>>();
  Progress& progress = *rounds.first_job.progress;
  // The first job's scorer wrote this, and its top-k has waited for that.
  const int first_token = rounds.first_job.tokens.begin + progress.rows;
  RoundState& state = shared.state;
  state.start(rounds.first_job, first_token);
  Block block(problem, shape, shared.scorer);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp_uniform(first_token) == rounds.first_job.tokens.end) return;
  while (true) {
    state.take_task(progress.tasks);
    if (state.task_is_in_later_round()) {
      do {
        if constexpr (MakesShortlists<Block>) state.check_shortlists(rounds.first_job);
        if (warp_uniform(state.job().tokens.end) == rounds.first_job.tokens.end) return;
        state.plan_next_round(problem, rounds, shape.tile_tokens(), shared.scorer.schedule);
      } while (state.task_is_in_later_round());
    }
    state.wait_for_earlier_steps(progress.tasks);
    if (MakesShortlists<Block> && warp_uniform(state.has_shortlists())) {
      if constexpr (MakesShortlists<Block>) run_task<true>(block, problem, rounds, shared);
    } else {
      run_task<false>(block, problem, rounds, shared);
    }
    RoundState::finish_task(progress.tasks);
  }
}

template <class Block>
LaunchShape resident_grid(size_t shared_bytes, const core::Target& target) {
  const int resident = core::clamp_to_int(target.shared_bytes / shared_bytes, 1, Block::kResident);
  return {dim3(resident * target.processors), Block::kThreads, shared_bytes};
}

template <class Block>
void launch_scorer(const core::IndexProblem& problem, const ScoreJob& job, const core::Target& target) {
  launch<index_scores_kernel<Block>>(resident_grid<Block>(sizeof(typename Block::Shared), target), target,
                                     typename Block::Shape(problem), job, problem);
}

template <class Block>
void launch_scorer(const core::IndexProblem& problem, const Rounds& rounds, const core::Target& target) {
  launch<select_tokens_kernel<Block>>(resident_grid<Block>(sizeof(RoundsShared<Block>), target), target,
                                      problem, rounds, typename Block::Shape(problem));
}

}  // namespace foveal::cuda
