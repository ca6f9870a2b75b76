// Exact top-k in one pass over a row.
//
//   sample -> threshold -> mark the columns that reach it -> list them in order -> keep the best -> write
//
// The sample only saves time. If the list fills up, the best are kept and the threshold rises; if too few
// columns reach it, the pass is repeated with a lower one. A block takes a row. When rows are few and long, a
// first kernel shares out the marking.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/index_schedule.cuh"
#include "cuda/common/score_row.cuh"
#include "cuda/common/selection.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMarkThreads = 512;
constexpr int kLeastCapacity = 6144;
constexpr int kEntryBytes = 8;
/// One block marks a row of up to this many columns sooner than a second kernel could.
constexpr int kLongRow = 49152;

static_assert(kLeastCapacity >= kMaxSamples);

struct Job {
  core::TopKProblem problem;
  /// With these, row r belongs to token `first_token + r`, whose keys replace `problem.lengths`.
  bool of_tokens = false;
  core::IndexProblem index;
  int first_token = 0;

  int capacity = 0;           ///< Of a block's list of candidates.
  uint32_t* lists = nullptr;  ///< Null if they lie in shared memory.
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

/// A window is the columns that a block marks at a time, a word a thread.
FOVEAL_DEVICE unsigned window_columns() { return kWordColumns * blockDim.x; }
FOVEAL_DEVICE unsigned window_at(unsigned column) { return column / kWordColumns * kWordColumns; }
FOVEAL_DEVICE unsigned own_column(unsigned window) { return window + kWordColumns * threadIdx.x; }

/// The bits of the word from column `first` on that stand for columns before `end`.
FOVEAL_DEVICE uint32_t bits_before(unsigned first, unsigned end) {
  return end > first ? __funnelshift_lc(~0U, 0, end - first) : 0;
}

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

/// Lists the columns that reach `threshold`, or that `marks` names, and keeps the best `count` of them.
/// Returns false if there are too few.
FOVEAL_DEVICE bool collect(const ScoreRow& scores, int count, uint32_t threshold, const uint32_t* marks,
                           Candidates& candidates) {
  const auto end = static_cast<unsigned>(scores.columns.end);
  const auto stored_marks = [&](unsigned first) { return first < end ? marks[first / kWordColumns] : 0; };
  auto cursor = static_cast<unsigned>(scores.columns.begin);
  uint32_t next_marks = marks != nullptr ? stored_marks(own_column(window_at(cursor))) : 0;
  int size = 0;
  int with_keys = 0;
  while (cursor < end) {
    const unsigned first = own_column(window_at(cursor));
    uint32_t word = next_marks;
    if (marks != nullptr) {
      next_marks = stored_marks(first + window_columns());
    } else {
      scores.prefetch(first + window_columns());
      word = scores.mark(first, threshold);
    }
    word &= bits_before(first, end) & ~bits_before(first, cursor);

    const int marked = __popc(word);
    const auto sums = candidates.scan(marked);
    const int room = candidates.capacity - size;
    for (int entry = sums.before + marked - 1; word != 0; --entry) {
      const int bit = 31 - __clz(static_cast<int>(word));
      if (entry < room) (candidates.columns + size)[entry] = first + bit;
      word ^= 1U << bit;
    }
    const bool overflows = sums.total > room;
    size += min(sums.total, room);
    cursor = window_at(cursor) + window_columns();
    // Keys are fetched while their lines are in the caches, but stored marks brought no lines.
    if (marks != nullptr && !overflows && cursor < end) continue;

    __syncthreads();
    if (overflows) cursor = candidates.columns[size - 1] + 1;
    scores.gather_keys(with_keys, size, candidates,
                       [&](unsigned entry) { return candidates.columns[entry]; });
    if (overflows || (cursor >= end && size > count)) {
      threshold = candidates.keep_best(size, count);
      marks = nullptr;
      size = count;
    }
    with_keys = size;
  }
  return size == count;
}

/// Leaves the best `count` of more than `count` columns at the front of `candidates`.
FOVEAL_DEVICE void choose(const ScoreRow& scores, int count, const uint32_t* marks, Candidates& candidates) {
  for (auto wanted = static_cast<float>(count);; wanted *= 3, marks = nullptr) {
    uint32_t threshold = 0;
    if (marks == nullptr && scores.columns.size() > candidates.capacity) {
      scores.prefetch(own_column(window_at(scores.columns.begin)));
      threshold = scores.estimate_threshold(wanted, candidates);
    }
    if (collect(scores, count, threshold, marks, candidates)) return;
  }
}

/// `chosen` is null if every column is.
FOVEAL_DEVICE void write_row(const Job& job, int row, const Query query, const uint32_t* chosen) {
  constexpr int kInFlight = 2;
  const core::Selection& selection = job.problem.selection;
  const core::Batch& batch = job.index.batch;
  int32_t* const out = selection.data + row * selection.row_stride;
  const auto count = static_cast<unsigned>(selection.count);
  const unsigned found = min(count, query.keys.size());
  for (unsigned first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    int columns[kInFlight];
    core::IndexEntry entries[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned place = first + i * blockDim.x;
      columns[i] = -1;
      if (place >= found) continue;
      columns[i] = static_cast<int>(chosen != nullptr ? chosen[place] : query.keys.begin + place);
      if (selection.as_slots) entries[i] = batch.fetch_entry(job.index.k, query.request, columns[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (selection.as_slots && columns[i] >= 0) {
        columns[i] = job.index.k.slot(batch.place(job.index.k, query.request, columns[i], entries[i]));
      }
      if (first + i * blockDim.x < count) out[first + i * blockDim.x] = columns[i];
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads, 1) choose_rows(const __grid_constant__ Job job) {
  auto& shared = dynamic_shared<SharedMemory>();
  uint32_t* const lists =
      job.lists != nullptr ? job.lists + 2 * int64_t{job.capacity} * blockIdx.x : shared.lists();
  Candidates candidates(shared.candidates, lists, job.capacity);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int count = job.problem.selection.count;
  for (unsigned next = blockIdx.x; next < static_cast<unsigned>(job.problem.rows); next += gridDim.x) {
    const int row = static_cast<int>(next);
    shared.find_query(job, row);
    const core::Range columns = shared.query.keys;
    const bool takes_all = columns.size() <= count;
    if (!takes_all) choose(job.scores(row, columns), count, job.marks_of(row, columns), candidates);
    write_row(job, row, shared.query, takes_all ? nullptr : candidates.columns);
    __syncthreads();
  }
}

/// How a call runs. The scratch memory holds the lists, if they are too long for shared memory, and the
/// marks.
struct Layout {
  int capacity;
  bool lists_in_shared;
  int blocks;
  int threads;
  int marked_rows;  ///< The most rows for which a first kernel pays.
  size_t list_bytes;
  size_t mark_bytes;

  Layout(int rows, int columns, int count, const core::Target& target) {
    const auto whole_vectors = [](int64_t entries) {
      return core::clamp_to_int(core::round_up<int64_t>(entries, Candidates::kVector), 0,
                                core::kMaxInt - (Candidates::kVector - 1));
    };
    const int enough = columns > count ? whole_vectors(columns) : 0;
    const int fitting = (target.shared_bytes - static_cast<int>(sizeof(SharedMemory))) / kEntryBytes /
                        Candidates::kVector * Candidates::kVector;
    const int least = std::min(enough, whole_vectors(std::max<int64_t>(kLeastCapacity, 2 * int64_t{count})));
    lists_in_shared = least <= fitting;
    capacity = lists_in_shared
                   ? core::clamp_to_int(whole_vectors(3 * int64_t{count}), least, std::min(enough, fitting))
                   : least;

    blocks = lists_in_shared ? rows : std::min(rows, target.processors);
    threads = blocks <= target.processors ? kMaxThreads : kMaxThreads / 2;
    while (threads > 128 && threads * (blocks <= target.processors ? 2 : 16) >= std::max(columns, count))
      threads /= 2;

    marked_rows = columns > kLongRow ? target.processors / 2 : 0;
    list_bytes = lists_in_shared ? 0 : size_t{kEntryBytes} * capacity * blocks;
    mark_bytes = sizeof(uint32_t) * core::ceil_div<int>(columns, kWordColumns) * std::min(rows, marked_rows);
  }
};

void run(Job job, void* scratch, const core::Target& target) {
  const core::TopKProblem& problem = job.problem;
  if (problem.rows == 0 || problem.selection.count == 0) return;
  const Layout layout(problem.rows, problem.columns, problem.selection.count, target);
  job.capacity = layout.capacity;
  if (!layout.lists_in_shared) job.lists = static_cast<uint32_t*>(scratch);

  if (problem.rows <= layout.marked_rows) {
    job.marks = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(scratch) + layout.list_bytes);
    const int parts = std::min(core::ceil_div<int>(problem.columns, kWordColumns * kMarkThreads),
                               2 * target.processors / problem.rows);
    launch<mark_long_rows>(
        {dim3(parts, problem.rows), kMarkThreads, sizeof(SharedMemory) + sizeof(uint32_t) * kMaxSamples},
        target, job);
  }
  const size_t list_bytes = layout.lists_in_shared ? size_t{kEntryBytes} * layout.capacity : 0;
  launch<choose_rows>({dim3(layout.blocks), layout.threads, sizeof(SharedMemory) + list_bytes}, target, job);
}

}  // namespace

size_t top_keys_scratch_bytes(int rows, int columns, int count, const core::Target& target) {
  const Layout layout(rows, columns, count, target);
  return layout.list_bytes + layout.mark_bytes;
}

void top_keys(const ScoreJob& scored, const core::Selection& selection, void* scratch,
              const core::Target& target) {
  Job job;
  job.problem.rows = scored.tokens.size();
  job.problem.columns = scored.problem.batch.max_keys;
  job.problem.scores.data = reinterpret_cast<uint8_t*>(scored.scores.data);
  job.problem.scores.batch_stride = scored.scores.row_stride * static_cast<int64_t>(sizeof(float));
  job.problem.scores.type = DType::kFloat32;
  job.problem.selection = selection;
  job.of_tokens = true;
  job.index = scored.problem;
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
