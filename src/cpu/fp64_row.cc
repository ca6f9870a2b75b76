#include "cpu/fp64_row.h"

#include <algorithm>
#include <cmath>

#include "core/fp64_softmax.h"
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
        own_(problem.query_row(request, kv_head, row)),
        matrix_(problem.mask.matrix_row(request, own_.query, own_.head)) {
    load_row(problem.q.row(own_.token, own_.head), problem.q.type, problem.key_dim, query_);
    std::fill_n(sums_, problem.value_dim, 0.0);
  }

  core::Range keys() const { return problem_.mask.keys_of(request_, own_.query); }
  /// No further key can then change the result.
  bool is_nan() const { return std::isnan(softmax_.sum); }

  void add(int key) {
    const core::Place place = problem_.place(request_, key);
    if (!place.exists() || matrix_.bias(key) == -core::kInfinity) return;
    float row[kMaxRowWidth];
    load_cache_row(problem_.is_extra(request_, key) ? problem_.extra : problem_.k, place, kv_head_,
                   problem_.q.type, row);
    const double score = core::Fp64Softmax::score(problem_, request_, kv_head_, own_, key, dot_product(row));
    if (const double factor = softmax_.raise(score); factor != 1) {
      for (int i = 0; i < problem_.value_dim; ++i) sums_[i] *= factor;
    }
    const double weight = softmax_.weight(score);
    softmax_.sum += weight;
    const core::Dropout& dropout = problem_.dropout;
    if (dropout.enabled() && !dropout.keeps(request_.index, own_.head, own_.query, key)) return;
    if (!problem_.is_latent) load_cache_row(problem_.v, place, kv_head_, problem_.q.type, row);
    for (int i = 0; i < problem_.value_dim; ++i) sums_[i] += weight * row[i];
  }

  void finish() const {
    const core::RowEnding ending = problem_.ending(request_, kv_head_, own_);
    const double factor = softmax_.factor(ending);
    const double largest = core::largest_of(DType::kFloat32);
    float values[kMaxRowWidth];
    for (int i = 0; i < problem_.value_dim; ++i) {
      const double value = sums_[i] * factor;  // The factor's rounding must not make it infinite.
      values[i] = static_cast<float>(
          std::abs(value) < largest * (1 + 0x1p-20) ? std::clamp(value, -largest, largest) : value);
    }
    store_row(values, 1, problem_.value_dim, problem_.out.type, problem_.out.row(own_.token, own_.head));
    problem_.store_statistics(own_, softmax_.statistics(ending));
  }

 private:
  double dot_product(const float* row) const {
    double dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int i = 0; i < problem_.key_dim; ++i) dot += double{query_[i]} * row[i];
    return dot;
  }

  const core::AttentionProblem& problem_;
  const core::Request& request_;
  int kv_head_;
  core::QueryRow own_;
  core::MatrixRow matrix_;
  core::Fp64Softmax softmax_;
  float query_[kMaxRowWidth];
  double sums_[kMaxRowWidth];
};

}  // namespace

bool may_have_cancelled(const core::AttentionProblem& problem, const core::Request& request, int kv_head,
                        core::QueryRow row, float best_score) {
  const core::Range keys = problem.few_keys(request, row.query);
  if (keys.empty()) return false;
  const core::MatrixRow matrix = problem.mask.matrix_row(request, row.query, row.head);
  for (int key = keys.begin; key < keys.end; ++key) {
    const core::Place place = problem.place(request, key);
    if (!place.exists() || matrix.bias(key) == -core::kInfinity) continue;
    float query[kMaxRowWidth];
    float first_key[kMaxRowWidth];
    load_row(problem.q.row(row.token, row.head), problem.q.type, problem.key_dim, query);
    load_cache_row(problem.is_extra(request, key) ? problem.extra : problem.k, place, kv_head, problem.q.type,
                   first_key);
    float terms = 0;
#pragma omp simd reduction(+ : terms)
    for (int i = 0; i < problem.key_dim; ++i) terms += std::abs(query[i] * first_key[i]);
    return core::Fp64Softmax::is_mostly_rounding(
               best_score * double{core::kLn2},
               core::Fp64Softmax::scaled(problem.scores, request, kv_head, terms)) &&
           (!problem.is_sparse || problem.lists_few_keys(request));
  }
  return false;
}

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
