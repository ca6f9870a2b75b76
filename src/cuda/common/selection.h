// The steps of choosing tokens that every architecture shares. An architecture brings only its scorer.
#pragma once

#include "core/kernel.h"

namespace foveal::cuda {

using core::kScoreRowAlignment;

/// The most query tokens in one job of a scorer: its schedule lies in shared memory.
inline constexpr int kMaxJobTokens = 1056;
/// Scorers share out keys in blocks of this many.
inline constexpr int kKeyBlock = 128;
/// What loading a tile's queries costs, in key blocks. A decode's blocks take less time.
inline constexpr int kTileCharge = 2;
inline constexpr int kDecodeTileCharge = 4;
/// Top-k keeps a bit for each column: for so many in shared memory, and for more in scratch memory.
inline constexpr int kSharedMarkColumns = 131072;

/// Prompts whose rows have so many keys on average get shortlists, if they want no more than so many.
inline constexpr int kLeastShortlistKeys = 56 << 10;
inline constexpr int kMostShortlistCount = 2048;
/// For each multiprocessor. With fewer, so many blocks share a row that their samples cost too much.
inline constexpr int kLeastShortlistTokensEach = 4;

struct alignas(8) ShortlistSize {
  unsigned entries;
  unsigned blanks;  ///< Among them.
};

/// Counts a kernel's tasks. Both numbers may wrap around.
struct TaskCounts {
  unsigned taken;
  unsigned finished;
};

/// What a scorer's kernel tells top-k of a row.
struct alignas(16) RowRecord {
  static constexpr unsigned kLeftOut = ~0U;

  core::Range keys;  ///< That its query sees.
  int origin;        ///< The request's index, or with ragged keys its first key.
  unsigned offset;   ///< Of the row among the job's scores, or `kLeftOut`.
};

/// How far a job got. It lies in scratch memory.
struct Progress {
  TaskCounts tasks;
  int rows;
  int tokens_to_redo;  ///< From the first whose shortlist failed to the job's last.
  RowRecord records[kMaxJobTokens];
  ShortlistSize shortlist_sizes[kMaxJobTokens];
};

struct ScoreJob : core::ScoreJob {
  /// If it `trims_rows`, rows lie end to end, and the job ends before the first that would pass so many
  /// scores.
  unsigned capacity = 0;
  Progress* progress = nullptr;              ///< To be written, unless null.
  ShortlistSize* shortlist_sizes = nullptr;  ///< Of the job's tokens; null if they may have no shortlists.
  /// Whether the kernel before is this call's own, which has waited for the inputs.
  bool follows_own_kernel = false;
  /// Whether requests have equally many queries, which see their keys by the causal rule and int32
  /// `seqlens_k`.
  bool is_usual_decode = false;
  int tile_charge = kTileCharge;
};

/// `Batch::place` and `KvCache::slot` in few bytes and without branches. By default a column stays itself.
struct SlotMap {
  core::IndexArray page_table;
  core::Divisor page_size;
  unsigned pages = 0;
  int origin_slots = 0;  ///< Without a table, the slots from one `RowRecord::origin` to the next.

  SlotMap() = default;
  SlotMap(const core::IndexProblem& problem, const core::Selection& selection) {
    if (!selection.as_slots) return;
    page_table = problem.batch.page_table;
    page_size = problem.k.page_size;
    pages = problem.k.pages;
    if (!page_table.present()) origin_slots = problem.batch.cu_seqlens_k.present() ? 1 : page_size.value();
  }
};

/// The tokens that a job left out, which one kernel cuts into jobs by the lengths that it finds.
struct Rounds {
  ScoreJob first_job;  ///< Which is done, as far as its rows fitted.
  core::Selection selection;
  SlotMap slots;
  uint32_t* marks;  ///< A bit for each score.
};

/// The launches that an architecture brings.
struct Scorer {
  void (*score)(const core::IndexProblem&, const ScoreJob&, const core::Target&);
  void (*select)(const core::IndexProblem&, const Rounds&, const core::Target&);
  bool (*makes_shortlists)(const core::IndexProblem&) = [](const core::IndexProblem&) { return false; };
  bool (*writes_bf16)(const core::IndexProblem&) = [](const core::IndexProblem&) { return false; };
};

void index_scores(Scorer scorer, const core::IndexProblem& problem, const core::ScoreMatrix& scores,
                  const core::Target& target);

/// Whether every token's row is about as long as the shapes allow.
inline bool shapes_tell_lengths(const core::IndexProblem& problem) {
  const core::Batch& batch = problem.batch;
  return !batch.seqlens_k.present() && !batch.cu_seqlens_k.present() && !batch.page_table.present() &&
         !problem.starts.present() && !problem.lengths.present();
}

size_t select_scratch_bytes(Scorer scorer, const core::IndexProblem& problem, int count,
                            const core::Target& target);
void select_tokens(Scorer scorer, const core::IndexProblem& problem, const core::Selection& selection,
                   void* scratch, const core::Target& target);

/// The best of the keys that each of the job's tokens sees, right after its scorer.
/// `marks` has a bit for each score, if a row may be longer than `kSharedMarkColumns`.
void top_keys(const core::IndexProblem& problem, const ScoreJob& job, const core::Selection& selection,
              uint32_t* marks, const core::Target& target);

/// A row of the kernel table, from a scorer.
template <const Scorer& kScorer>
constexpr core::IndexKernel index_kernel(const core::KernelInfo& info,
                                         decltype(core::IndexKernel::refusal) refusal) {
  return {info,
          refusal,
          [](const core::IndexProblem&, const core::Target&) { return size_t{0}; },
          [](const core::IndexProblem& problem, const core::ScoreMatrix& scores, void*,
             const core::Target& target) { index_scores(kScorer, problem, scores, target); },
          [](const core::IndexProblem& problem, int count, const core::Target& target) {
            return select_scratch_bytes(kScorer, problem, count, target);
          },
          [](const core::IndexProblem& problem, const core::Selection& selection, void* scratch,
             const core::Target& target) { select_tokens(kScorer, problem, selection, scratch, target); },
          kScorer.writes_bf16};
}

}  // namespace foveal::cuda
