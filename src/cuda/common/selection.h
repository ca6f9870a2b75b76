// The steps of choosing tokens that every architecture shares. An architecture brings only its scorer.
#pragma once

#include "core/kernel.h"

namespace foveal::cuda {

/// The most query tokens in one launch of a scorer: its schedule lies in shared memory.
inline constexpr int kMaxJobTokens = 1056;
/// Scorers share out keys in blocks of this many.
inline constexpr int kKeyBlock = 128;
/// What loading a tile's queries costs, in key blocks.
inline constexpr int kTileCharge = 2;

/// The scores of some of a call's tokens. Columns that a query doesn't see are left as they are.
struct ScoreJob {
  core::IndexProblem problem;
  core::Range tokens;
  core::ScoreMatrix scores;  ///< Row 0 belongs to the first of `tokens`.
  int unscored_keys = 0;     ///< A query that sees no more keys than this gets no scores.
};

using Scorer = void (*)(const ScoreJob&, const core::Target&);

void index_scores(Scorer scorer, const core::IndexProblem& problem, const core::ScoreMatrix& scores,
                  const core::Target& target);

size_t select_scratch_bytes(const core::IndexProblem& problem, int count, const core::Target& target);
void select_tokens(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                   void* scratch, const core::Target& target);

/// The best of the keys that each of the job's tokens sees. Row 0 of `selection` belongs to the first token.
/// The scratch memory serves every job of up to `rows` tokens.
size_t top_keys_scratch_bytes(int rows, int columns, int count, const core::Target& target);
void top_keys(const ScoreJob& job, const core::Selection& selection, void* scratch,
              const core::Target& target);

/// A row of the kernel table, from a scorer.
template <Scorer kScorer>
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
