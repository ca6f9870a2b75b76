// Exact top-k of one row by one block, in one pass.
//
//   sample -> threshold -> mark the columns that reach it -> list them in order -> keep the best -> write
//
// The sample only saves time. If the list fills up, the best are kept and the threshold rises; if too few
// columns reach it, the pass is repeated with a lower one.
#pragma once

#include <algorithm>

#include "cuda/common/index_schedule.cuh"
#include "cuda/common/score_row.cuh"

namespace foveal::cuda {

/// How long a block's list of candidates is, and where it lies.
struct ListShape {
  static constexpr int kEntryBytes = 8;
  static constexpr int kLeastCapacity = 6144;
  static_assert(kLeastCapacity >= kMaxSamples);

  int capacity;
  bool is_in_shared;

  ListShape(int columns, int count, int shared_bytes) {
    const auto whole_vectors = [](int64_t entries) {
      return core::clamp_to_int(core::round_up<int64_t>(entries, Candidates::kVector), 0,
                                core::kMaxInt - (Candidates::kVector - 1));
    };
    const int enough = columns > count ? whole_vectors(columns) : 0;
    const int fitting = shared_bytes / kEntryBytes / Candidates::kVector * Candidates::kVector;
    const int least = std::min(enough, whole_vectors(std::max<int64_t>(kLeastCapacity, 2 * int64_t{count})));
    is_in_shared = least <= fitting;
    capacity = is_in_shared
                   ? core::clamp_to_int(whole_vectors(3 * int64_t{count}), least, std::min(enough, fitting))
                   : least;
  }

  size_t shared_bytes() const { return is_in_shared ? size_t{kEntryBytes} * capacity : 0; }
  size_t scratch_bytes(int lists) const { return is_in_shared ? 0 : size_t{kEntryBytes} * capacity * lists; }
  CandidateLists lists(void* scratch) const {
    return {capacity, is_in_shared ? nullptr : static_cast<uint32_t*>(scratch)};
  }
};

/// List `index`, or the one at `in_shared`.
FOVEAL_DEVICE Candidates candidates_in(CandidateLists lists, unsigned index, Candidates::Shared& shared,
                                       uint32_t* in_shared) {
  return {shared, lists.data != nullptr ? lists.data + 2 * int64_t{lists.capacity} * index : in_shared,
          lists.capacity};
}

/// A window is the columns that a block marks at a time, a word a thread.
FOVEAL_DEVICE unsigned window_columns() { return kWordColumns * blockDim.x; }
FOVEAL_DEVICE unsigned window_at(unsigned column) { return column / kWordColumns * kWordColumns; }
FOVEAL_DEVICE unsigned own_column(unsigned window) { return window + kWordColumns * threadIdx.x; }

/// The bits of the word from column `first` on that stand for columns before `end`.
FOVEAL_DEVICE uint32_t bits_before(unsigned first, unsigned end) {
  return end > first ? __funnelshift_lc(~0U, 0, end - first) : 0;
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
FOVEAL_DEVICE void write_row(const core::IndexProblem& problem, const core::Selection& selection, int row,
                             const Query query, const uint32_t* chosen) {
  constexpr int kInFlight = 2;
  const core::Batch& batch = problem.batch;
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
      if (selection.as_slots) entries[i] = batch.fetch_entry(problem.k, query.request, columns[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (selection.as_slots && columns[i] >= 0) {
        columns[i] = problem.k.slot(batch.place(problem.k, query.request, columns[i], entries[i]));
      }
      if (first + i * blockDim.x < count) out[first + i * blockDim.x] = columns[i];
    }
  }
}

/// Fills a row of `selection` with the best of the keys that `query` sees, and ends with a barrier. `marks`
/// is null, or names the columns that reach a sampled threshold.
FOVEAL_DEVICE void select_row(const core::IndexProblem& problem, const core::Selection& selection, int row,
                              const Query& query, const ScoreRow& scores, const uint32_t* marks,
                              Candidates& candidates) {
  const bool takes_all = scores.columns.size() <= selection.count;
  if (!takes_all) choose(scores, selection.count, marks, candidates);
  write_row(problem, selection, row, query, takes_all ? nullptr : candidates.columns);
  __syncthreads();
}

}  // namespace foveal::cuda
