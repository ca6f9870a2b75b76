// The two kernels that are made of an architecture's scorer: one job's scores, and a whole selection.
//
// A scorer is a class `Block`, which every thread makes before the block's first barrier. It has:
//
//   kThreads, kResident      threads in a block, and the most blocks on a multiprocessor
//   Shape                    what the host works out from the problem, with `tile_tokens()`
//   Shared                   its shared memory, with a `schedule` and `kLentBytes` at `lent()`
//   bool score(job, share)   writes a share's scores; true if this thread asks for the careful path
#pragma once

#include "cuda/common/careful_scores.cuh"
#include "cuda/common/round_state.cuh"
#include "cuda/common/row_choice.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {

template <class Block>
FOVEAL_DEVICE void score_share(Block& block, const core::IndexProblem& problem, const ScoreJob& job,
                               const IndexSchedule& schedule, unsigned share) {
  if (__syncthreads_or(block.score(job, share))) redo_nan_scores(problem, job, schedule, share);
}

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResident)
    index_scores_kernel(const __grid_constant__ core::IndexProblem problem,
                        const __grid_constant__ ScoreJob job,
                        const __grid_constant__ typename Block::Shape shape) {
  auto& shared = dynamic_shared<typename Block::Shared>();
  Block block(problem, shape, shared);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  shared.schedule.build(problem, job, shape.tile_tokens());
  score_share(block, problem, job, shared.schedule, blockIdx.x);
}

template <class Block>
struct RoundsShared {
  typename Block::Shared scorer;
  Candidates::Shared candidates;
  RoundState state;
  Query query;
};

template <class Block>
FOVEAL_DEVICE void choose_share(const core::IndexProblem& problem, const Rounds& rounds,
                                RoundsShared<Block>& shared) {
  const ScoreJob& job = shared.state.job();
  const int choosers = min(rounds.choosers, static_cast<int>(gridDim.x));
  const int share = static_cast<int>(shared.state.share());
  if (share >= choosers) return;
  Candidates candidates = candidates_in(rounds.lists, share, shared.candidates, shared.scorer.lent());
  for (int row = share; row < job.tokens.size(); row += choosers) {
    const int token = job.tokens.begin + row;
    if (threadIdx.x == 0) shared.query = query_of(problem, shared.scorer.schedule.request(row), token);
    __syncthreads();
    const core::Range seen = shared.query.keys;
    const ScoreRow scores{
        reinterpret_cast<const uint8_t*>(job.row(row, seen)), DType::kFloat32, seen,
        core::clamp_to_int(job.first_column(seen) + job.scores.row_stride, 0, core::kMaxInt)};
    select_row(problem, rounds.selection, token, shared.query, scores, nullptr, candidates);
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResident)
    select_tokens_kernel(const __grid_constant__ core::IndexProblem problem,
                         const __grid_constant__ Rounds rounds,
                         const __grid_constant__ typename Block::Shape shape) {
  auto& shared = dynamic_shared<RoundsShared<Block>>();
  RoundState& state = shared.state.start();
  Block block(problem, shape, shared.scorer);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  while (true) {
    state.take_task(*rounds.tasks);
    if (state.task_is_in_later_round()) {
      do {
        if (state.job().tokens.end == problem.batch.tokens) return;
        state.plan_next_round(problem, rounds);
      } while (state.task_is_in_later_round());
      shared.scorer.schedule.build(problem, state.job(), shape.tile_tokens());
    }
    state.wait_for_earlier_steps(*rounds.tasks);
    if (warp_uniform(state.task_scores())) {
      score_share(block, problem, state.job(), shared.scorer.schedule, state.share());
    } else {
      choose_share(problem, rounds, shared);
    }
    RoundState::finish_task(*rounds.tasks);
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
                                     problem, job, typename Block::Shape(problem));
}

template <class Block>
void launch_scorer(const core::IndexProblem& problem, const Rounds& rounds, const core::Target& target) {
  launch<select_tokens_kernel<Block>>(resident_grid<Block>(sizeof(RoundsShared<Block>), target), target,
                                      problem, rounds, typename Block::Shape(problem));
}

}  // namespace foveal::cuda
