// Cuts a call's tokens into jobs for a scorer, and finishes each job's rows.
#include <algorithm>

#include "cuda/common/row_choice.cuh"
#include "cuda/common/selection.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

/// Scores held at a time. Smaller jobs lose too much between kernels.
constexpr int64_t kScoreBytesPerProcessor = 1 << 20;
/// With fewer requests, a batch's total is a fair guess at the length of a row.
constexpr int kManyRequests = 8;

constexpr int kHideThreads = 256;
constexpr int kHideColumns = 16384;  // A block's share of a row.

/// Block (x, y) takes token x, and every `gridDim.y`th piece of its row.
__global__ void __launch_bounds__(kHideThreads)
    hide_unseen_keys(const __grid_constant__ core::IndexProblem problem, const core::ScoreMatrix scores) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int token = static_cast<int>(blockIdx.x);
  const core::Range seen = locate_query(problem, token).keys;
  float* const row = scores.data + token * scores.row_stride;
  const auto hide = [&](unsigned begin, unsigned end) {
    for (unsigned column = begin + threadIdx.x; column < end; column += kHideThreads) {
      row[column] = -core::kInfinity;
    }
  };
  const auto columns = static_cast<unsigned>(problem.batch.max_keys);
  for (unsigned first = blockIdx.y * kHideColumns; first < columns; first += gridDim.y * kHideColumns) {
    const unsigned end = min(first + kHideColumns, columns);
    hide(first, min(end, seen.begin));
    hide(max(first, seen.end), end);
  }
}

__global__ void clear_tasks(TaskCounts* tasks) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  *tasks = {};
}

/// A schedule adds up its costs in 32 bits.
int most_job_tokens(const core::IndexProblem& problem) {
  const int tile_cost = core::ceil_div(problem.batch.max_keys, kKeyBlock) + kTileCharge;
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

/// The scores that `select_tokens` holds at a time. They lead its scratch memory.
struct ScoreBuffer {
  int64_t row_stride;
  int rows;

  ScoreBuffer(const core::IndexProblem& problem, int count, const core::Target& target) {
    const int keys = problem.batch.max_keys;
    row_stride = keys > count ? core::round_up<int64_t>(keys, kScoreRowAlignment) : 0;
    if (row_stride == 0) {
      rows = problem.batch.tokens;
      return;
    }
    const int64_t budget = kScoreBytesPerProcessor * target.processors / sizeof(float);
    rows = core::clamp_to_int(budget / row_stride, 1, most_job_tokens(problem));
    // Top-k gives a row to a block, so a job should fill whole waves.
    if (rows > target.processors) rows -= rows % target.processors;
    rows = std::min(rows, problem.batch.tokens);
  }

  size_t bytes() const { return rows * row_stride * sizeof(float); }
};

/// Where requests' keys lie end to end, the shapes bound a row only by their total, and jobs cut by that
/// would grow in number as the square of the batch.
bool needs_rounds(const core::IndexProblem& problem, const ScoreBuffer& buffer, const core::Target& target) {
  const core::Batch& batch = problem.batch;
  if (buffer.rows == batch.tokens) return false;
  if (batch.cu_seqlens_k.present() && batch.requests >= kManyRequests)
    return buffer.rows < 3 * target.processors;
  // `starts` may part one request's keys into many, but more often its rows are really that long.
  return problem.starts.present() && buffer.rows < target.processors;
}

/// The scratch memory of `Rounds`: the scores, the lists if they are too long for shared memory, the counts.
struct RoundsLayout {
  ListShape list;
  int choosers;
  size_t lists_offset;
  size_t tasks_offset;

  RoundsLayout(const core::IndexProblem& problem, int count, const ScoreBuffer& buffer,
               const core::Target& target)
      : list(problem.batch.max_keys, count, kLentBytes),
        choosers(std::min(problem.batch.tokens, list.is_in_shared ? kMaxJobTokens : target.processors)),
        lists_offset(buffer.bytes()),
        tasks_offset(lists_offset + list.scratch_bytes(choosers)) {}

  size_t bytes() const { return tasks_offset + sizeof(TaskCounts); }
};

void select_in_rounds(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                      const ScoreBuffer& buffer, uint8_t* scratch, const core::Target& target) {
  const RoundsLayout layout(problem, selection.count, buffer, target);
  const Rounds rounds{.selection = selection,
                      .scores = reinterpret_cast<float*>(scratch),
                      .score_capacity = static_cast<unsigned>(buffer.bytes() / sizeof(float)),
                      .most_tokens = most_job_tokens(problem),
                      .lists = layout.list.lists(scratch + layout.lists_offset),
                      .choosers = layout.choosers,
                      .tasks = reinterpret_cast<TaskCounts*>(scratch + layout.tasks_offset)};
  launch<clear_tasks>({dim3(1), 1}, target, rounds.tasks);
  scorer.select(problem, rounds, target);
}

}  // namespace

void index_scores(Scorer scorer, const core::IndexProblem& problem, const core::ScoreMatrix& scores,
                  const core::Target& target) {
  const core::Batch& batch = problem.batch;
  if (batch.tokens == 0 || batch.max_keys == 0) return;
  for_each_job(batch.tokens, most_job_tokens(problem), [&](core::Range tokens) {
    scorer.score(problem, {tokens, {scores.data + tokens.begin * scores.row_stride, scores.row_stride}},
                 target);
  });
  const int pieces = std::min(core::ceil_div(batch.max_keys, kHideColumns),
                              core::ceil_div(4 * target.processors, batch.tokens));
  launch<hide_unseen_keys>({dim3(batch.tokens, pieces), kHideThreads}, target, problem, scores);
}

size_t select_scratch_bytes(const core::IndexProblem& problem, int count, const core::Target& target) {
  const ScoreBuffer buffer(problem, count, target);
  if (needs_rounds(problem, buffer, target)) return RoundsLayout(problem, count, buffer, target).bytes();
  return buffer.bytes() + top_keys_scratch_bytes(buffer.rows, problem.batch.max_keys, count, target);
}

void select_tokens(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                   void* scratch, const core::Target& target) {
  if (selection.count == 0) return;
  const ScoreBuffer buffer(problem, selection.count, target);
  if (needs_rounds(problem, buffer, target))
    return select_in_rounds(scorer, problem, selection, buffer, static_cast<uint8_t*>(scratch), target);
  for_each_job(problem.batch.tokens, buffer.rows, [&](core::Range tokens) {
    const ScoreJob job{tokens, {static_cast<float*>(scratch), buffer.row_stride}, selection.count};
    if (buffer.row_stride > 0) scorer.score(problem, job, target);
    core::Selection rows = selection;
    rows.data += tokens.begin * selection.row_stride;
    top_keys(problem, job, rows, static_cast<uint8_t*>(scratch) + buffer.bytes(), target);
  });
}

}  // namespace foveal::cuda
