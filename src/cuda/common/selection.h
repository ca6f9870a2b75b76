// The steps of choosing tokens that every architecture shares. An architecture brings only its scorer.
#pragma once

#include "core/kernel.h"

namespace foveal::cuda {

using core::kScoreRowAlignment;
using core::ScoreJob;

/// The most query tokens in one job of a scorer: its schedule lies in shared memory.
inline constexpr int kMaxJobTokens = 1056;
/// Scorers share out keys in blocks of this many.
inline constexpr int kKeyBlock = 128;
/// What loading a tile's queries costs, in key blocks.
inline constexpr int kTileCharge = 2;
/// Every scorer has this much shared memory to lend to top-k between its jobs.
inline constexpr int kLentBytes = 48 << 10;

/// Where the blocks of top-k keep their candidates.
struct CandidateLists {
  int capacity = 0;          ///< Of each list.
  uint32_t* data = nullptr;  ///< Null if they lie in shared memory.
};

/// Counts a kernel's tasks. Both numbers may wrap around.
struct TaskCounts {
  unsigned taken;
  unsigned finished;
};

/// A whole `select_tokens`, which one kernel cuts into jobs by the lengths that it finds.
struct Rounds {
  core::Selection selection;
  float* scores;
  unsigned score_capacity;  ///< At least the longest row that the shapes allow.
  int most_tokens;          ///< In a job.
  CandidateLists lists;
  int choosers;  ///< The most blocks that run top-k at a time.
  TaskCounts* tasks;
};

/// The launches that an architecture brings.
struct Scorer {
  void (*score)(const core::IndexProblem&, const ScoreJob&, const core::Target&);
  void (*select)(const core::IndexProblem&, const Rounds&, const core::Target&);
};

void index_scores(Scorer scorer, const core::IndexProblem& problem, const core::ScoreMatrix& scores,
                  const core::Target& target);

size_t select_scratch_bytes(const core::IndexProblem& problem, int count, const core::Target& target);
void select_tokens(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                   void* scratch, const core::Target& target);

/// The best of the keys that each of the job's tokens sees. Row 0 of `selection` belongs to the first token.
/// The scratch memory serves every job of up to `rows` tokens.
size_t top_keys_scratch_bytes(int rows, int columns, int count, const core::Target& target);
void top_keys(const core::IndexProblem& problem, const ScoreJob& job, const core::Selection& selection,
              void* scratch, const core::Target& target);

/// A row of the kernel table, from a scorer.
template <const Scorer& kScorer>
constexpr core::IndexKernel index_kernel(const core::KernelInfo& info,
                                         decltype(core::IndexKernel::refusal) refusal) {
  return {info,
          refusal,
          [](const core::IndexProblem&, const core::Target&) { return size_t{0}; },
          [](const core::IndexProblem& problem, const core::ScoreMatrix& scores, void*,
             const core::Target& target) { index_scores(kScorer, problem, scores, target); },
          select_scratch_bytes,
          [](const core::IndexProblem& problem, const core::Selection& selection, void* scratch,
             const core::Target& target) { select_tokens(kScorer, problem, selection, scratch, target); }};
}

}  // namespace foveal::cuda
