// Finds the rows of few keys whose best score may be mostly the rounding of its terms.
#pragma once

#include "cuda/tile/repair.cuh"

namespace foveal::cuda::sm80 {

struct DotProduct {
  float sum = 0;
  float terms = 0;  ///< Added up without their signs.
};

/// Of each lane's `query` and one key. By a whole warp.
template <DType kType>
FOVEAL_DEVICE DotProduct dot_product(const core::AttentionProblem& problem, const uint16_t* query,
                                     const core::KvCache& cache, core::Place place, int kv_head) {
  constexpr int kAtOnce = sizeof(uint4) / sizeof(*query);
  DotProduct product;
  float of_key = 0;
#pragma unroll 1
  for (int first = 0; first < problem.key_dim; first += kAtOnce) {
    if (const int own = first + lane_index(); first % kWarpSize == 0)
      of_key = own < problem.key_dim ? tile::cache_element(cache, kType, place, kv_head, own) : 0;
    uint16_t elements[kAtOnce] = {};
    if (first + kAtOnce <= problem.key_dim) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(query + first);
      memcpy(elements, &chunk, sizeof(chunk));
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) elements[i] = first + i < problem.key_dim ? query[first + i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float term =
          ptx::unpack<kType>(elements[i]).x * __shfl_sync(kAllLanes, of_key, first % kWarpSize + i);
      product = {product.sum + term, product.terms + fabsf(term)};
    }
  }
  return product;
}

/// Of each lane's `row`, counted like `tile.rows`. By a whole warp. Most rows are cleared by their first key.
template <DType kType>
FOVEAL_DEVICE bool may_have_cancelled(const core::AttentionProblem& problem, const core::Tile& tile,
                                      int row) {
  const core::Request& request = tile.request;
  const core::QueryRow own = problem.query_row(request, tile.kv_head, min(row, tile.rows.end - 1));
  const auto* const query = reinterpret_cast<const uint16_t*>(problem.q.row(own.token, own.head));
  core::Range keys = problem.few_keys(request, own.query);
  double terms = 0;  // Of the first key.
  double best = -core::kInfinity;
  while (__any_sync(kAllLanes, !keys.empty())) {
    const int key = __reduce_min_sync(kAllLanes, keys.empty() ? core::kMaxInt : keys.begin);
    const bool is_own = keys.contains(key);
    keys.begin += is_own ? 1 : 0;
    const core::Place place = problem.place(request, key);
    if (!__all_sync(kAllLanes, place.exists())) continue;
    const DotProduct product = dot_product<kType>(
        problem, query, problem.is_extra(request, key) ? problem.extra : problem.k, place, tile.kv_head);
    const double score = core::Fp64Softmax::score(problem, request, tile.kv_head, own, key, product.sum);
    if (!is_own || score == -core::kInfinity) continue;
    if (best == -core::kInfinity)
      terms = core::Fp64Softmax::scaled(problem.scores, request, tile.kv_head, product.terms);
    best = fmax(best, score);
    if (!core::Fp64Softmax::is_mostly_rounding(fmax(best, 0.0), terms)) keys = {};
  }
  return core::Fp64Softmax::is_mostly_rounding(best, terms) &&
         (!problem.is_sparse || problem.lists_few_keys(request));
}

}  // namespace foveal::cuda::sm80
