// Cuts a call's tokens into jobs for a scorer, and finishes each job's rows.
#include <algorithm>

#include "cuda/common/careful_scores.cuh"
#include "cuda/common/row_output.cuh"
#include "cuda/common/selection.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

/// Scores held at a time. Smaller jobs lose too much between kernels.
constexpr int64_t kScoreBytesPerProcessor = 1 << 20;

constexpr int kHideThreads = 256;
constexpr int kHideColumns = 16384;  // A block's share of a row.

/// Block (x, y) takes token x, and every `gridDim.y`th piece of its row.
template <class Score>
__global__ void __launch_bounds__(kHideThreads)
    hide_unseen_keys(const __grid_constant__ core::IndexProblem problem, const core::ScoreMatrix scores) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int token = static_cast<int>(blockIdx.x);
  core::Range seen = locate_query(problem, token).keys;
  if (problem.from_starts) seen = {0, seen.size()};
  Score* const row = static_cast<Score*>(scores.data) + token * scores.row_stride;
  const auto hide = [&](unsigned begin, unsigned end) {
    for (unsigned column = begin + threadIdx.x; column < end; column += kHideThreads) {
      row[column] = -core::kInfinity;
    }
  };
  const auto columns = static_cast<unsigned>(problem.columns);
  for (unsigned first = blockIdx.y * kHideColumns; first < columns; first += gridDim.y * kHideColumns) {
    const unsigned end = min(first + kHideColumns, columns);
    hide(first, min(end, seen.begin));
    hide(max(first, seen.end), end);
  }
}

/// For a call in which no query can see more keys than are wanted. Block x takes token x.
__global__ void __launch_bounds__(kWarpgroupSize)
    take_all_keys(const __grid_constant__ core::IndexProblem problem,
                  const __grid_constant__ core::Selection selection, const __grid_constant__ SlotMap slots) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Query query = locate_query(problem, block_index());
  RowOutput{selection, slots, block_index(), origin_of(problem.batch, query.request)}.write_all(
      {warp_index(), kWarpgroupSize / kWarpSize, 0}, query.keys);
}

ScoreJob job_for(const core::IndexProblem& problem, const core::ScoreJob& scores) {
  const core::Batch& batch = problem.batch;
  ScoreJob job{scores};
  job.is_usual_decode = batch.seqlens_k.present() && !batch.seqlens_k.is_int64 &&
                        !batch.has_uneven_queries() && !batch.cu_seqlens_k.present() &&
                        !problem.starts.present() && !problem.lengths.present() &&
                        problem.columns >= batch.max_keys && problem.q.batch_tokens.value() == batch.queries;
  constexpr int kMostDecodeTokens = 4;
  if (batch.tokens <= int64_t{kMostDecodeTokens} * batch.requests) job.tile_charge = kDecodeTileCharge;
  return job;
}

/// A schedule adds up its costs and its rows' sizes in 32 bits.
int most_job_tokens(const core::IndexProblem& problem) {
  const int tile_cost = core::ceil_div(problem.batch.max_keys, kScoreRowAlignment) + 1 + kDecodeTileCharge;
  return std::min(kMaxJobTokens, core::kMaxInt / tile_cost);
}

template <class Run>
void for_each_job(int tokens, int job_tokens, const Run& run) {
  for (int first = 0; first < tokens;) {
    const core::Range job{first, first + std::min(job_tokens, tokens - first)};
    run(job);
    first = job.end;
  }
}

/// The scratch memory of `select_tokens`: the scores that it holds at a time, top-k's marks, the progress.
struct SelectionLayout {
  int64_t row_stride = 0;
  int rows;  ///< Of a job.
  /// Whether the card cuts the jobs. A page table's width, or the total of ragged keys, may be far beyond any
  /// row's length, and jobs cut by it would be many and small.
  bool runs_in_rounds = false;
  bool may_shortlist = false;  ///< Only rounds do.
  int64_t scores = 0;
  size_t marks_bytes = 0;

  SelectionLayout(Scorer scorer, const core::IndexProblem& problem, int count, const core::Target& target)
      : rows(problem.batch.tokens) {
    const int keys = problem.batch.max_keys;
    if (keys <= count) return;
    row_stride = core::round_up<int64_t>(keys, kScoreRowAlignment);
    const bool has_marks = keys > kSharedMarkColumns;
    int64_t budget = kScoreBytesPerProcessor * target.processors / sizeof(float);
    if (has_marks) budget -= budget / 33;
    budget = std::max(budget / kScoreRowAlignment * kScoreRowAlignment, row_stride);

    rows = std::min(rows, most_job_tokens(problem));
    may_shortlist = budget / row_stride < rows && keys >= kLeastShortlistKeys &&
                    count <= kMostShortlistCount && rows >= kLeastShortlistTokensEach * target.processors &&
                    scorer.makes_shortlists(problem);
    runs_in_rounds = budget / row_stride < rows && (may_shortlist || !shapes_tell_lengths(problem));
    if (!runs_in_rounds && budget / row_stride < rows) {
      rows = static_cast<int>(budget / row_stride);
      // Top-k deals whole rows, so a job should fill whole waves.
      if (rows > target.processors) rows -= rows % target.processors;
    }
    scores = runs_in_rounds ? budget : rows * row_stride;
    marks_bytes = has_marks ? core::round_up<size_t>(scores / 8, alignof(Progress)) : 0;
  }

  size_t marks_offset() const { return scores * sizeof(float); }
  size_t progress_offset() const { return marks_offset() + marks_bytes; }
  size_t bytes() const { return progress_offset() + (scores > 0 ? sizeof(Progress) : 0); }
};

}  // namespace

void index_scores(Scorer scorer, const core::IndexProblem& problem, const core::ScoreMatrix& scores,
                  const core::Target& target) {
  const core::Batch& batch = problem.batch;
  if (batch.tokens == 0 || batch.max_keys == 0) return;
  for_each_job(batch.tokens, most_job_tokens(problem), [&](core::Range tokens) {
    scorer.score(problem,
                 job_for(problem, {tokens, scores.from_row(tokens.begin), 0, problem.from_starts ? 1 : 0}),
                 target);
  });
  const int pieces = std::min(core::ceil_div(problem.columns, kHideColumns),
                              core::ceil_div(4 * target.processors, batch.tokens));
  const LaunchShape grid{dim3(batch.tokens, pieces), kHideThreads};
  scores.type == DType::kFloat32 ? launch<hide_unseen_keys<float>>(grid, target, problem, scores)
                                 : launch<hide_unseen_keys<Bf16Score>>(grid, target, problem, scores);
}

size_t select_scratch_bytes(Scorer scorer, const core::IndexProblem& problem, int count,
                            const core::Target& target) {
  return SelectionLayout(scorer, problem, count, target).bytes();
}

void select_tokens(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                   void* scratch, const core::Target& target) {
  if (selection.count == 0) return;
  const SelectionLayout layout(scorer, problem, selection.count, target);
  const SlotMap slots(problem, selection);
  if (layout.scores == 0)
    return launch<take_all_keys>({dim3(problem.batch.tokens), kWarpgroupSize}, target, problem, selection,
                                 slots);

  auto* const bytes = static_cast<uint8_t*>(scratch);
  auto* const marks = reinterpret_cast<uint32_t*>(bytes + layout.marks_offset());
  const core::ScoreMatrix scores{scratch, layout.runs_in_rounds ? 0 : layout.row_stride};
  ScoreJob job =
      job_for(problem, {{}, scores, selection.count, layout.runs_in_rounds ? kScoreRowAlignment : 0});
  job.capacity = static_cast<unsigned>(layout.scores);
  job.progress = reinterpret_cast<Progress*>(bytes + layout.progress_offset());
  if (layout.may_shortlist) job.shortlist_sizes = job.progress->shortlist_sizes;
  for_each_job(problem.batch.tokens, layout.rows, [&](core::Range tokens) {
    job.tokens = tokens;
    job.follows_own_kernel = tokens.begin > 0;
    scorer.score(problem, job, target);
    top_keys(problem, job, selection, marks, target);
    if (layout.runs_in_rounds) scorer.select(problem, {job, selection, slots, marks}, target);
  });
}

}  // namespace foveal::cuda
