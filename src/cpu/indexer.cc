// The lightning indexer. A query's heads are the rows of attention's panels, and a few queries share each
// block of keys. `select_tokens` scores a bounded round of queries, chooses their tokens, and goes on to the
// next.
#include <algorithm>
#include <utility>

#include "core/planner.h"
#include "cpu/backend.h"
#include "cpu/interruption.h"
#include "cpu/key_blocks.h"
#include "cpu/panels.h"
#include "cpu/parallel_for.h"
#include "cpu/top_k.h"

namespace foveal::cpu {
namespace {

using core::Range;

/// The scores of a round of `select_tokens`, unless the threads need more for a query each.
constexpr int64_t kRoundBytes = int64_t{16} << 20;
constexpr int kMaxBandQueries = 32;
constexpr int kBandRows = 512;
/// Keys below which one more thread isn't worth it.
constexpr int kLeastPiece = 4 * kMaxBlockKeys;

/// How many queries share a block of keys.
int band_queries(const core::IndexProblem& problem) {
  return std::clamp(kBandRows / std::max(problem.heads, 1), 1, kMaxBandQueries);
}

core::Request request_of_token(const core::Batch& batch, int token) {
  if (!batch.is_ragged()) return batch.request(token / batch.queries);
  if (token < batch.cu_seqlens_q(0)) return batch.request(batch.requests + 1);
  return batch.request(
      core::last_where(batch.requests + 1, [&](int index) { return batch.cu_seqlens_q(index) <= token; }));
}

/// Where the scores of some tokens go, and which of them need none.
struct ScoreJob {
  Range tokens;
  core::ScoreMatrix matrix;  ///< Row 0 is the first of the tokens.
  int enough_keys;           ///< A query that sees no more keys than this is left out.

  float* row(int token) const { return matrix.data + (token - tokens.begin) * matrix.row_stride; }
};

/// One thread's share of the scores.
class BandScorer {
 public:
  BandScorer(Scratch& scratch, const core::IndexProblem& problem)
      : problem_(problem),
        cutter_(problem.heads, problem.dim),
        rows_(band_queries(problem) * cutter_.padded_rows()),
        block_keys_(converted_block_keys(problem.dim)),
        queries_(scratch.take<float>(int64_t{rows_} * padded_stride(problem.dim))),
        weights_(scratch.take<float>(rows_)),
        panels_(scratch.take<QueryPanel>(int64_t{band_queries(problem)} * cutter_.count())),
        scores_(scratch.take<float>(kBlockScores)),
        prefetcher_(scratch.take<Prefetcher>(1)),
        reader_(scratch, problem.dim, block_keys_) {}

  /// Writes one of `pieces` parts of the scores that `tokens` see.
  void run(const ScoreJob& job, Range tokens, int piece, int pieces, Interruption& interruption) {
    while (!tokens.empty()) {
      const core::Request request = request_of_token(problem_.batch, tokens.begin);
      const Range own = tokens.intersect({request.first_token, request.first_token + request.queries});
      const Range keys = piece_of(choose_queries(job, request, own), piece, pieces);
      if (!keys.empty()) score(request, keys, interruption);
      tokens.begin = own.end;
    }
  }

 private:
  struct Query {
    int token;
    Range keys;
    float* scores;
  };

  static Range piece_of(Range keys, int piece, int pieces) {
    const int64_t size = core::round_up<int64_t>(core::ceil_div(keys.size(), pieces), kLeastPiece);
    return {core::clamp_to_int(keys.begin + piece * size, 0, keys.end),
            core::clamp_to_int(keys.begin + (piece + 1) * size, 0, keys.end)};
  }

  /// Returns the span of the keys that the chosen queries see.
  Range choose_queries(const ScoreJob& job, const core::Request& request, Range tokens) {
    Range span;
    query_count_ = 0;
    for (int token = tokens.begin; token < tokens.end; ++token) {
      const Range keys = problem_.keys_of(request, token - request.first_token);
      if (keys.size() <= job.enough_keys) continue;
      span = span.empty() ? keys : Range{std::min(span.begin, keys.begin), std::max(span.end, keys.end)};
      band_[query_count_++] = {token, keys, job.row(token)};
    }
    return span;
  }

  void start_panels() {
    std::fill_n(weights_, query_count_ * cutter_.padded_rows(), 0.0F);
    float* memory = queries_;
    for (int query = 0; query < query_count_; ++query) {
      const int token = band_[query].token;
      for (int i = 0; i < cutter_.count(); ++i) {
        const QueryPanel panel = panels_[query * cutter_.count() + i] = cutter_.start(i, memory);
        const Range heads = cutter_.rows(i);
        for (int head = heads.begin; head < heads.end; ++head) {
          cutter_.set_row(panel, head - heads.begin, problem_.q.row(token, head), problem_.q.type, 1);
          weights_[query * cutter_.padded_rows() + head] =
              core::load_element(problem_.weights.row(token, head), 0, problem_.weights.type);
        }
      }
    }
  }

  void score(const core::Request& request, Range keys, Interruption& interruption) {
    start_panels();
    const auto place_of = [&](int key) { return problem_.batch.place(problem_.k, request, key); };
    KeyBlock blocks[2];
    KeyBlock* current = &blocks[0];
    KeyBlock* next = &blocks[1];
    int blocks_done = 0;
    for (current->gather(keys, block_keys_, false, place_of); current->count > 0; std::swap(current, next)) {
      if (++blocks_done % kBlocksBetweenPolls == 0 && interruption.requested()) return;
      next->gather(keys, block_keys_, false, place_of);
      prefetcher_->clear();
      next->prefetch(problem_.k, {0, 1}, *prefetcher_);
      prefetcher_->spread_over(int64_t{current->count} * query_count_ * cutter_.padded_rows() * problem_.dim);
      score_block(*current);
    }
  }

  void score_block(const KeyBlock& block) {
    // A packed row's scale is part of `key_scale`, so only its codes are read.
    core::KvCache codes = problem_.k;
    codes.type = problem_.key_type();
    codes.format = KvFormat::kPlain;
    reader_.open(codes, block, cutter_.is_wide());
    const BlockRows rows = reader_.read(0, DType::kFloat32);
    float scales[kMaxBlockKeys];
    for (int key = 0; key < block.count; ++key) scales[key] = problem_.key_scale(block.places[key]);

    for (int query = 0; query < query_count_; ++query) {
      const Range keys = block.keys().intersect(band_[query].keys);
      if (keys.empty()) continue;
      const Range part{keys.begin - block.first_key, keys.end - block.first_key};
      float totals[kMaxBlockKeys] = {};
      const float* weights = weights_ + int64_t{query} * cutter_.padded_rows();
      for (int i = 0; i < cutter_.count(); ++i) {
        const QueryPanel& panel = panels_[query * cutter_.count() + i];
        routines().dot_products(panel, rows.part(part), scores_, *prefetcher_);
        routines().add_rectified(scores_, keys.size(), cutter_.rows(i).size(), panel.pitch, weights, totals);
        weights += panel.pitch;
      }
      float* const scores = band_[query].scores + keys.begin;
      for (int key = 0; key < keys.size(); ++key) scores[key] = totals[key] * scales[part.begin + key];
    }
  }

  const core::IndexProblem& problem_;
  PanelCutter cutter_;
  int rows_;
  int block_keys_;
  float* queries_;
  float* weights_;
  QueryPanel* panels_;
  float* scores_;
  Prefetcher* prefetcher_;
  BlockReader reader_;
  int query_count_ = 0;
  Query band_[kMaxBandQueries];
};

/// Writes the scores of the keys that each query sees. Few queries share out their keys.
void run_job(const core::IndexProblem& problem, const ScoreJob& job, void* memory,
             const core::Target& target) {
  constexpr int kTasksPerThread = 8;
  const int band = band_queries(problem);
  const int bands = core::ceil_div(job.tokens.size(), band);
  const int wanted = target.processors > 1 ? kTasksPerThread * target.processors : 1;
  const int pieces = std::min(core::ceil_div(wanted, std::max(bands, 1)),
                              core::ceil_div(problem.batch.max_keys, kLeastPiece));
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
  const ScoreJob job{{0, batch.tokens}, matrix, 0};
  const int grain = kScoresWorthAThread / std::max(batch.max_keys, 1);
  parallel_for(target.processors, batch.tokens, grain, [&](int64_t token, int /*thread*/) {
    std::fill_n(job.row(static_cast<int>(token)), batch.max_keys, -core::kInfinity);
  });
  run_job(problem, job, memory, target);
}

/// The scores of a round come first in the scratch memory. Scoring and choosing take turns with the rest.
struct Round {
  int tokens;
  core::ScoreMatrix matrix;

  Round(Scratch& scratch, const core::IndexProblem& problem, const core::Target& target) {
    matrix.row_stride = core::round_up<int64_t>(std::max(problem.batch.max_keys, 1), kMaxLanes);
    const int64_t fitting = kRoundBytes / (matrix.row_stride * int64_t{sizeof(float)});
    tokens = core::clamp_to_int(std::max<int64_t>(fitting, target.processors), 0, problem.batch.tokens);
    matrix.data = scratch.take<float>(tokens * matrix.row_stride);
  }
};

size_t select_scratch_bytes(const core::IndexProblem& problem, int /*count*/, const core::Target& target) {
  const size_t choosing =
      scratch_bytes_of<RowSelector>(problem.batch.max_keys) * static_cast<size_t>(target.processors);
  return scratch_bytes_of<Round>(problem, target) + std::max(scores_scratch_bytes(problem, target), choosing);
}

void choose_tokens(const core::IndexProblem& problem, const core::Selection& selection, int token,
                   const float* scores, Scratch scratch) {
  const core::Request request = request_of_token(problem.batch, token);
  int32_t* const chosen = selection.data + token * selection.row_stride;
  RowSelector(scratch, problem.batch.max_keys)
      .select(reinterpret_cast<const uint8_t*>(scores), DType::kFloat32,
              problem.keys_of(request, token - request.first_token), selection.count, chosen);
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
  for (Range left{0, problem.batch.tokens}; !left.empty();) {
    const Range tokens{left.begin, left.begin + std::min(round.tokens, left.size())};
    const ScoreJob job{tokens, round.matrix, selection.count};
    run_job(problem, job, rest, target);
    parallel_for(target.processors, tokens.size(), 1, [&](int64_t index, int thread) {
      const int token = tokens.begin + static_cast<int>(index);
      choose_tokens(problem, selection, token, job.row(token),
                    Scratch(rest, share * static_cast<size_t>(thread)));
    });
    left.begin = tokens.end;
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
