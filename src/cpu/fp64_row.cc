#include "cpu/fp64_row.h"

#include <algorithm>
#include <cmath>

#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

constexpr int kKeysBetweenPolls = 4096;

class Fp64Row {
 public:
  Fp64Row(const core::AttentionProblem& problem, const core::Request& request, int kv_head, int row)
      : problem_(problem),
        request_(request),
        kv_head_(kv_head),
        own_(problem.query_row(request, kv_head, row)) {
    load_row(problem.q.row(own_.token, own_.head), problem.q.type, problem.key_dim, query_);
    std::fill_n(sums_, problem.value_dim, 0.0);
  }

  core::Range keys() const { return problem_.visibility.keys_of(request_, own_.query); }
  /// No further key can then change the result.
  bool is_nan() const { return std::isnan(total_); }

  void add(int key) {
    const core::Place place = problem_.place(request_, key);
    if (!place.exists()) return;
    float row[kMaxRowWidth];
    load_cache_row(problem_.is_extra(request_, key) ? problem_.extra : problem_.k, place, kv_head_,
                   problem_.q.type, row);
    const double score = score_of(key, row);
    if (score == -core::kInfinity) return;
    if (score > max_) raise_max(score);
    const double weight = std::exp(score - max_);
    total_ += weight;
    const core::Dropout& dropout = problem_.dropout;
    if (dropout.enabled() && !dropout.keeps(request_.index, own_.head, own_.query, key)) return;
    if (!problem_.is_latent) load_cache_row(problem_.v, place, kv_head_, problem_.q.type, row);
    for (int i = 0; i < problem_.value_dim; ++i) sums_[i] += weight * row[i];
  }

  void finish() const {
    const core::RowEnding ending = problem_.ending(request_, kv_head_, own_);
    const double factor =
        total_ == 0 ? 0 : ending.gain / (total_ + std::exp(ending.sink - ending.bias - max_));
    float values[kMaxRowWidth];
    for (int i = 0; i < problem_.value_dim; ++i) values[i] = static_cast<float>(sums_[i] * factor);
    store_row(values, 1, problem_.value_dim, problem_.out.type, problem_.out.row(own_.token, own_.head));
    problem_.store_statistics(own_, {.factor = 1,
                                     .lse = static_cast<float>(max_ + std::log(total_) + ending.bias),
                                     .max_logit = static_cast<float>(is_nan() ? total_ : max_)});
  }

 private:
  /// In natural units: `core::RowScores` folds factors together, which can overflow.
  double score_of(int key, const float* row) const {
    const core::ScoreModifier& modifier = problem_.scores;
    double dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int i = 0; i < problem_.key_dim; ++i) dot += double{query_[i]} * row[i];
    double score = dot * modifier.scale * modifier.k_scale(request_.index, kv_head_);
    if (modifier.softcap != 0) score = modifier.softcap * std::tanh(score / modifier.softcap);
    const auto distance =
        static_cast<double>(core::AttentionProblem::alibi_origin(request_, own_.query) - key);
    return score - modifier.alibi_slopes(request_.index, own_.head) * std::abs(distance);
  }

  void raise_max(double score) {
    const double factor = std::exp(max_ - score);
    for (int i = 0; i < problem_.value_dim; ++i) sums_[i] *= factor;
    total_ *= factor;
    max_ = score;
  }

  const core::AttentionProblem& problem_;
  const core::Request& request_;
  int kv_head_;
  core::QueryRow own_;
  double max_ = -core::kInfinity;
  double total_ = 0;
  float query_[kMaxRowWidth];
  double sums_[kMaxRowWidth];
};

}  // namespace

void attend_in_fp64(const core::AttentionProblem& problem, const core::Request& request, int kv_head, int row,
                    Interruption& interruption) {
  Fp64Row sum(problem, request, kv_head, row);
  const core::Range keys = sum.keys();
  for (int key = keys.begin; key < keys.end && !sum.is_nan(); ++key) {
    if ((key - keys.begin) % kKeysBetweenPolls == 0 && interruption.requested()) return;
    sum.add(key);
  }
  sum.finish();
}

}  // namespace foveal::cpu
