#include "cpu/band_scorer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/planner.h"

namespace foveal::cpu {
namespace {

using core::Range;

constexpr int kBandRows = 512;

/// Scores may be of any size, so nothing may be flushed.
constexpr Magnitudes kTrusted{kLeastExactFactor, core::kInfinity};

Range piece_of(Range keys, int piece, int pieces) {
  const int64_t size = core::round_up<int64_t>(core::ceil_div(keys.size(), pieces), kLeastPiece);
  return {core::clamp_to_int(keys.begin + piece * size, 0, keys.end),
          core::clamp_to_int(keys.begin + (piece + 1) * size, 0, keys.end)};
}

std::optional<MatrixBlock> matrix_block_for(Scratch& scratch, const core::IndexProblem& problem) {
  const MatrixUnit* const unit = matrix_unit_for(problem.q.type, problem.key_type());
  if (unit == nullptr || problem.heads <= kMaxNarrowRows) return {};
  return std::make_optional<MatrixBlock>(scratch, *unit, problem.dim, 0, kMaxBlockKeys);
}

}  // namespace

int band_queries(const core::IndexProblem& problem) {
  return std::clamp(kBandRows / std::max(problem.heads, 1), 1, kMaxBandQueries);
}

core::Request request_of_token(const core::Batch& batch, int token) {
  if (!batch.is_ragged()) return batch.request(token / batch.queries);
  if (token < batch.cu_seqlens_q(0)) return batch.request(batch.requests + 1);
  return batch.request(
      core::last_where(batch.requests + 1, [&](int index) { return batch.cu_seqlens_q(index) <= token; }));
}

BandScorer::Panels::Panels(Scratch& scratch, const core::IndexProblem& problem, bool for_matrix_unit)
    : cutter(problem.heads, problem.dim, for_matrix_unit),
      memory(scratch.take<float>(int64_t{band_queries(problem)} * cutter.padded_rows() *
                                 padded_stride(problem.dim))),
      list(scratch.take<QueryPanel>(int64_t{band_queries(problem)} * cutter.count())) {}

BandScorer::BandScorer(Scratch& scratch, const core::IndexProblem& problem)
    : problem_(problem),
      matrix_(matrix_block_for(scratch, problem)),
      block_keys_(matrix_ ? kMaxBlockKeys : converted_block_keys(problem.dim)),
      in_fp32_(scratch, problem, false),
      packed_(matrix_ ? Panels(scratch, problem, true) : in_fp32_),
      weight_stride_(core::round_up(problem.heads, kMaxLanes)),
      weights_(scratch.take<float>(int64_t{band_queries(problem)} * weight_stride_)),
      scores_(scratch.take<float>(kBlockScores)),
      prefetcher_(scratch.take<Prefetcher>(1)),
      reader_(scratch, problem.dim, block_keys_) {}

void BandScorer::run(const core::ScoreJob& job, Range tokens, int piece, int pieces,
                     Interruption& interruption) {
  while (!tokens.empty()) {
    const core::Request request = request_of_token(problem_.batch, tokens.begin);
    const Range own = tokens.intersect({request.first_token, request.first_token + request.queries});
    const Range keys = piece_of(choose_queries(job, request, own), piece, pieces);
    if (!keys.empty()) score(request, keys, interruption);
    tokens.begin = own.end;
  }
}

/// Returns the span of the keys that the chosen queries see.
Range BandScorer::choose_queries(const core::ScoreJob& job, const core::Request& request, Range tokens) {
  Range span;
  query_count_ = 0;
  has_queries_in_fp32_ = false;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const Range keys = problem_.keys_of(request, token - request.first_token);
    if (keys.size() <= job.unscored_keys) continue;
    span = span.empty() ? keys : Range{std::min(span.begin, keys.begin), std::max(span.end, keys.end)};
    band_[query_count_++] = {token, keys, job.row(token - job.tokens.begin, keys), matrix_.has_value()};
  }
  return span;
}

void BandScorer::load_weights() {
  std::fill_n(weights_, query_count_ * weight_stride_, 0.0F);
  for (int query = 0; query < query_count_; ++query) {
    for (int head = 0; head < problem_.heads; ++head) {
      weights_[query * weight_stride_ + head] =
          core::load_element(problem_.weights.row(band_[query].token, head), 0, problem_.weights.type);
    }
  }
}

void BandScorer::set_queries() {
  const PanelCutter& cutter = in_fp32_.cutter;
  float* memory = in_fp32_.memory;
  for (int query = 0; query < query_count_; ++query) {
    for (int i = 0; i < cutter.count(); ++i) {
      const QueryPanel panel = in_fp32_.of(query, i) = cutter.start(i, memory);
      const Range heads = cutter.rows(i);
      for (int head = heads.begin; head < heads.end; ++head) {
        cutter.set_row(panel, head - heads.begin, problem_.q.row(band_[query].token, head), problem_.q.type,
                       1);
      }
    }
  }
  has_queries_in_fp32_ = true;
}

void BandScorer::pack_queries() {
  float* memory = packed_.memory;
  for (int query = 0; query < query_count_; ++query) {
    for (int i = 0; i < packed_.cutter.count(); ++i) {
      const Range heads = packed_.cutter.rows(i);
      const uint8_t* rows[kMaxPitch];
      for (int row = 0; row < heads.size(); ++row)
        rows[row] = problem_.q.row(band_[query].token, heads.begin + row);
      uint32_t outliers = 0;
      packed_.of(query, i) =
          matrix_->pack_queries(rows, heads.size(), problem_.q.type, kTrusted, memory, outliers);
      if (outliers != 0) band_[query].suits_matrix_unit = false;
    }
  }
}

void BandScorer::score(const core::Request& request, Range keys, Interruption& interruption) {
  load_weights();
  if (matrix_) pack_queries();
  const int cost = query_count_ * packed_.cutter.padded_rows() + (matrix_ ? kPackingCost : 0);
  const auto place_of = [&](int key) { return problem_.batch.place(problem_.k, request, key); };
  KeyBlock blocks[2];
  KeyBlock* current = &blocks[0];
  KeyBlock* next = &blocks[1];
  int blocks_done = 0;
  for (current->gather(keys, block_keys_, false, place_of); current->count > 0; std::swap(current, next)) {
    if (blocks_done++ % kBlocksBetweenPolls == 0) {
      if (interruption.requested()) return;
      if (matrix_) matrix_->claim();
    }
    next->gather(keys, block_keys_, false, place_of);
    prefetcher_->clear();
    next->prefetch(problem_.k, {0, 1}, *prefetcher_);
    prefetcher_->spread_over(int64_t{current->count} * cost * problem_.dim);
    score_block(*current);
  }
}

/// `product` gives a panel's dot products with `keys` keys.
template <class Product>
void BandScorer::add_heads(const Panels& panels, int query, int keys, float* totals,
                           const Product& product) const {
  std::fill_n(totals, kMaxBlockKeys, 0.0F);
  for (int i = 0; i < panels.cutter.count(); ++i) {
    const QueryPanel& panel = panels.of(query, i);
    const Range heads = panels.cutter.rows(i);
    routines_.add_rectified(product(panel), keys, heads.size(), panel.pitch,
                            weights_ + query * weight_stride_ + heads.begin, totals);
  }
}

/// For a score that fp32's range may have spoilt.
float BandScorer::careful_score(Query& query, core::Place place) const {
  if (!query.holds_nan) {
    int head = 0;
    while (head < problem_.heads && !problem_.head_holds_nan(query.token, head)) ++head;
    query.holds_nan = head < problem_.heads;
  }
  if (*query.holds_nan || problem_.key_holds_nan(place)) return core::not_a_number();
  double sum = 0;
  for (int head = 0; head < problem_.heads; ++head)
    sum += problem_.weighted_product(query.token, head, place);
  return static_cast<float>(problem_.key_scale<double>(place) * sum);
}

void BandScorer::score_block(const KeyBlock& block) {
  // A packed row's scale is part of `key_scale`, so only its codes are read.
  core::KvCache codes = problem_.k;
  codes.type = problem_.key_type();
  codes.format = KvFormat::kPlain;
  if (matrix_) matrix_->read_keys(codes, block, 0, *prefetcher_);
  const bool keys_suit = matrix_ && (codes.is_e4m3() || matrix_->keys_are_within(block.count, kTrusted));
  std::optional<BlockRows> rows;
  float scales[kMaxBlockKeys];
  for (int key = 0; key < block.count; ++key) scales[key] = problem_.key_scale(block.places[key]);

  for (int query = 0; query < query_count_; ++query) {
    Query& own = band_[query];
    const Range part = block.part(block.keys().intersect(own.keys));
    if (part.empty()) continue;
    float totals[kMaxBlockKeys];
    if (own.suits_matrix_unit) {
      add_heads(packed_, query, part.size(), totals, [&](const QueryPanel& panel) {
        return matrix_->dot_products(panel, part, scores_, *prefetcher_);
      });
    }
    if (!own.suits_matrix_unit || !keys_suit) {
      if (!has_queries_in_fp32_) set_queries();
      if (!rows) {
        reader_.open(codes, block, in_fp32_.cutter.is_wide());
        rows = reader_.read(0, DType::kFloat32);
      }
      float unflushed[kMaxBlockKeys];
      add_heads(in_fp32_, query, part.size(), own.suits_matrix_unit ? unflushed : totals,
                [&](const QueryPanel& panel) {
                  routines_.dot_products(panel, rows->part(part), scores_, *prefetcher_);
                  return scores_;
                });
      for (int key = 0; own.suits_matrix_unit && key < part.size(); ++key) {
        if (!matrix_->key_is_within(part.begin + key, kTrusted)) totals[key] = unflushed[key];
      }
    }
    float* const scores = own.scores + block.first_key + part.begin;
    int strays = 0;
    for (int key = 0; key < part.size(); ++key) {
      scores[key] = totals[key] * 0.5F * scales[part.begin + key];
      strays += static_cast<int>(!std::isfinite(scores[key]));
    }
    for (int key = 0; strays > 0 && key < part.size(); ++key) {
      if (!std::isfinite(scores[key])) scores[key] = careful_score(own, block.places[part.begin + key]);
    }
  }
}

}  // namespace foveal::cpu
