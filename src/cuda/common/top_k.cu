// Top-k's kernels. A block takes a row. When rows are few and long, a first kernel shares out the marking.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/row_choice.cuh"
#include "cuda/common/selection.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMarkThreads = 512;
/// One block marks a row of up to this many columns sooner than a second kernel could.
constexpr int kLongRow = 49152;

struct Job {
  core::TopKProblem problem;
  /// With these, row r belongs to token `first_token + r`, whose keys replace `problem.lengths`.
  bool of_tokens = false;
  core::IndexProblem index;
  int first_token = 0;

  CandidateLists lists;
  uint32_t* marks = nullptr;  ///< Of the long rows, if a first kernel makes them.

  FOVEAL_DEVICE Query query(int row) const {
    return of_tokens ? locate_query(index, first_token + row) : Query{{}, {0, problem.length(row)}};
  }
  FOVEAL_DEVICE ScoreRow scores(int row, core::Range columns) const {
    return {problem.scores.row(row, 0), problem.scores.type, columns, problem.columns};
  }
  /// Null unless the first kernel marks this row.
  FOVEAL_DEVICE uint32_t* marks_of(int row, core::Range columns) const {
    if (marks == nullptr || columns.size() <= max(kLongRow, problem.selection.count)) return nullptr;
    return marks + int64_t{row} * core::ceil_div<int>(problem.columns, kWordColumns);
  }
};

struct SharedMemory {
  Candidates::Shared candidates;
  Query query;

  /// By the whole block. One thread does the work, which is long and the same for all.
  FOVEAL_DEVICE void find_query(const Job& job, int row) {
    if (threadIdx.x == 0) query = job.query(row);
    __syncthreads();
  }
  FOVEAL_DEVICE uint32_t* lists() { return reinterpret_cast<uint32_t*>(this + 1); }
};

/// Block (x, y) marks every `gridDim.x`th window of row y.
__global__ void __launch_bounds__(kMarkThreads) mark_long_rows(const __grid_constant__ Job job) {
  auto& shared = dynamic_shared<SharedMemory>();
  Candidates candidates(shared.candidates, shared.lists(), kMaxSamples);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int row = static_cast<int>(blockIdx.y);
  shared.find_query(job, row);
  const ScoreRow scores = job.scores(row, shared.query.keys);
  uint32_t* const marks = job.marks_of(row, scores.columns);
  const auto end = static_cast<unsigned>(scores.columns.end);
  unsigned window = window_at(scores.columns.begin) + blockIdx.x * window_columns();
  if (marks == nullptr || window >= end) return;

  scores.prefetch(own_column(window));
  const uint32_t threshold =
      scores.estimate_threshold(static_cast<float>(job.problem.selection.count), candidates);
  for (; window < end; window += gridDim.x * window_columns()) {
    const uint32_t word = scores.mark(own_column(window), threshold);
    if (own_column(window) < end) marks[own_column(window) / kWordColumns] = word;
  }
}

__global__ void __launch_bounds__(kMaxThreads, 1) choose_rows(const __grid_constant__ Job job) {
  auto& shared = dynamic_shared<SharedMemory>();
  Candidates candidates = candidates_in(job.lists, blockIdx.x, shared.candidates, shared.lists());
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  for (unsigned next = blockIdx.x; next < static_cast<unsigned>(job.problem.rows); next += gridDim.x) {
    const int row = static_cast<int>(next);
    shared.find_query(job, row);
    const core::Range columns = shared.query.keys;
    select_row(job.index, job.problem.selection, row, shared.query, job.scores(row, columns),
               job.marks_of(row, columns), candidates);
  }
}

/// How a call runs. The scratch memory holds the lists, if they are too long for shared memory, and the
/// marks.
struct Layout {
  ListShape list;
  int blocks;
  int threads;
  int marked_rows;  ///< The most rows for which a first kernel pays.
  size_t list_bytes;
  size_t mark_bytes;

  Layout(int rows, int columns, int count, const core::Target& target)
      : list(columns, count, target.shared_bytes - static_cast<int>(sizeof(SharedMemory))) {
    blocks = list.is_in_shared ? rows : std::min(rows, target.processors);
    threads = blocks <= target.processors ? kMaxThreads : kMaxThreads / 2;
    while (threads > 128 && threads * (blocks <= target.processors ? 2 : 16) >= std::max(columns, count))
      threads /= 2;

    marked_rows = columns > kLongRow ? target.processors / 2 : 0;
    list_bytes = list.scratch_bytes(blocks);
    mark_bytes = sizeof(uint32_t) * core::ceil_div<int>(columns, kWordColumns) * std::min(rows, marked_rows);
  }
};

void run(Job job, void* scratch, const core::Target& target) {
  const core::TopKProblem& problem = job.problem;
  if (problem.rows == 0 || problem.selection.count == 0) return;
  const Layout layout(problem.rows, problem.columns, problem.selection.count, target);
  job.lists = layout.list.lists(scratch);

  if (problem.rows <= layout.marked_rows) {
    job.marks = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(scratch) + layout.list_bytes);
    const int parts = std::min(core::ceil_div<int>(problem.columns, kWordColumns * kMarkThreads),
                               2 * target.processors / problem.rows);
    launch<mark_long_rows>(
        {dim3(parts, problem.rows), kMarkThreads, sizeof(SharedMemory) + sizeof(uint32_t) * kMaxSamples},
        target, job);
  }
  launch<choose_rows>(
      {dim3(layout.blocks), layout.threads, sizeof(SharedMemory) + layout.list.shared_bytes()}, target, job);
}

}  // namespace

size_t top_keys_scratch_bytes(int rows, int columns, int count, const core::Target& target) {
  const Layout layout(rows, columns, count, target);
  return layout.list_bytes + layout.mark_bytes;
}

void top_keys(const core::IndexProblem& problem, const ScoreJob& scored, const core::Selection& selection,
              void* scratch, const core::Target& target) {
  Job job;
  job.problem.rows = scored.tokens.size();
  job.problem.columns = problem.batch.max_keys;
  job.problem.scores.data = reinterpret_cast<uint8_t*>(scored.scores.data);
  job.problem.scores.batch_stride = scored.scores.row_stride * static_cast<int64_t>(sizeof(float));
  job.problem.scores.type = DType::kFloat32;
  job.problem.selection = selection;
  job.of_tokens = true;
  job.index = problem;
  job.first_token = scored.tokens.begin;
  run(job, scratch, target);
}

size_t top_k_scratch_bytes(const core::TopKProblem& problem, const core::Target& target) {
  return top_keys_scratch_bytes(problem.rows, problem.columns, problem.selection.count, target);
}

void top_k(const core::TopKProblem& problem, void* scratch, const core::Target& target) {
  Job job;
  job.problem = problem;
  run(job, scratch, target);
}

}  // namespace foveal::cuda
