// The lightning indexer's calls. `select_tokens` scores a bounded round of queries, chooses their tokens, and
// goes on to the next.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/band_scorer.h"
#include "cpu/parallel_for.h"
#include "cpu/top_k.h"

namespace foveal::cpu {
namespace {

using core::Range;
using core::ScoreJob;

/// The scores of a round of `select_tokens`, unless the threads need more for a query each.
constexpr int64_t kRoundBytes = int64_t{16} << 20;

/// Writes the scores of the keys that each query sees, at most `widest`. Few queries share out their keys.
void run_job(const core::IndexProblem& problem, const ScoreJob& job, int widest, void* memory,
             const core::Target& target) {
  constexpr int kTasksPerThread = 8;
  const int band = band_queries(problem);
  const int bands = core::ceil_div(job.tokens.size(), band);
  const int wanted = target.processors > 1 ? kTasksPerThread * target.processors : 1;
  const int pieces =
      std::min(core::ceil_div(wanted, std::max(bands, 1)), core::ceil_div(widest, kLeastPiece));
  const size_t share = scratch_bytes_of<BandScorer>(problem);
  Interruption& interruption = Interruption::current();
  parallel_for(target.processors, int64_t{bands} * pieces, 1, [&](int64_t task, int thread) {
    Scratch scratch(memory, share * static_cast<size_t>(thread));
    const int first = job.tokens.begin + static_cast<int>(task / pieces) * band;
    BandScorer(scratch, problem)
        .run(job, {first, first + std::min(band, job.tokens.end - first)}, static_cast<int>(task % pieces),
             pieces, interruption);
  });
}

const char* refusal(const core::IndexProblem& /*problem*/, const core::Target& /*target*/) { return nullptr; }

size_t scores_scratch_bytes(const core::IndexProblem& problem, const core::Target& target) {
  return scratch_bytes_of<BandScorer>(problem) * static_cast<size_t>(target.processors);
}

void scores(const core::IndexProblem& problem, const core::ScoreMatrix& matrix, void* memory,
            const core::Target& target) {
  constexpr int kScoresWorthAThread = 1 << 16;
  const core::Batch& batch = problem.batch;
  const ScoreJob job{{0, batch.tokens}, matrix, 0, problem.from_starts ? 1 : 0};
  const int grain = kScoresWorthAThread / std::max(problem.columns, 1);
  parallel_for(target.processors, batch.tokens, grain, [&](int64_t token, int /*thread*/) {
    std::fill_n(job.row(static_cast<int>(token), {}), problem.columns, -core::kInfinity);
  });
  run_job(problem, job, std::min(batch.max_keys, problem.columns), memory, target);
}

/// The scores of a round come first in the scratch memory. Scoring and choosing take turns with the rest.
class Round {
 public:
  Round(Scratch& scratch, const core::IndexProblem& problem, const core::Target& target) {
    const auto longest = core::round_up<int64_t>(problem.batch.max_keys, core::kScoreRowAlignment);
    const int64_t budget = std::max(kRoundBytes / int64_t{sizeof(float)}, longest * target.processors);
    capacity_ = std::min(budget, longest * problem.batch.tokens);
    scores_ = scratch.take<float>(capacity_);
  }

  /// As many tokens from `first` on as fit in rows of one length. The shapes would be a poor guide: for
  /// ragged keys they give the batch's total.
  ScoreJob job_from(int first, const core::IndexProblem& problem, int count) const {
    ScoreJob job{{first, first}, {scores_, 0}, count, core::kScoreRowAlignment};
    for (int& token = job.tokens.end; token < problem.batch.tokens; ++token) {
      const core::Request request = request_of_token(problem.batch, token);
      const int64_t stride = std::max<int64_t>(
          job.scores.row_stride, job.columns(problem.keys_of(request, token - request.first_token)));
      if (stride * (job.tokens.size() + 1) > capacity_) break;
      job.scores.row_stride = stride;
    }
    return job;
  }

 private:
  int64_t capacity_;
  float* scores_;
};

size_t select_scratch_bytes(const core::IndexProblem& problem, int /*count*/, const core::Target& target) {
  const size_t choosing =
      scratch_bytes_of<RowSelector>(problem.batch.max_keys) * static_cast<size_t>(target.processors);
  return scratch_bytes_of<Round>(problem, target) + std::max(scores_scratch_bytes(problem, target), choosing);
}

void choose_tokens(const core::IndexProblem& problem, const core::Selection& selection, int token,
                   const ScoreJob& job, Scratch scratch) {
  const core::Request request = request_of_token(problem.batch, token);
  const Range seen = problem.keys_of(request, token - request.first_token);
  const float* const scores = job.row(token - job.tokens.begin, seen);
  int32_t* const chosen = selection.data + token * selection.row_stride;
  RowSelector(scratch, problem.batch.max_keys)
      .select(reinterpret_cast<const uint8_t*>(scores), DType::kFloat32, seen, selection.count, chosen);
  if (!selection.as_slots) return;
  for (int i = 0; i < selection.count && chosen[i] >= 0; ++i) {
    chosen[i] = problem.k.slot(problem.batch.place(problem.k, request, chosen[i]));
  }
}

void select(const core::IndexProblem& problem, const core::Selection& selection, void* memory,
            const core::Target& target) {
  if (selection.count == 0) return;
  Scratch scratch(memory);
  const Round round(scratch, problem, target);
  void* const rest = scratch.take<uint8_t>(0);
  const size_t share = scratch_bytes_of<RowSelector>(problem.batch.max_keys);
  for (int first = 0; first < problem.batch.tokens;) {
    const ScoreJob job = round.job_from(first, problem, selection.count);
    run_job(problem, job, core::clamp_to_int(job.scores.row_stride, 0, core::kMaxInt), rest, target);
    parallel_for(target.processors, job.tokens.size(), 1, [&](int64_t index, int thread) {
      choose_tokens(problem, selection, first + static_cast<int>(index), job,
                    Scratch(rest, share * static_cast<size_t>(thread)));
    });
    first = job.tokens.end;
  }
}

}  // namespace

const core::IndexKernel kIndexer = {
    .info = {"cpu/indexer", "Every indexer call, in fp32, bf16, fp16 or e4m3", DeviceKind::kCpu, 0, 0},
    .refusal = refusal,
    .scores_scratch_bytes = scores_scratch_bytes,
    .scores = scores,
    .select_scratch_bytes = select_scratch_bytes,
    .select = select};

}  // namespace foveal::cpu
