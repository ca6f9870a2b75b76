// Hides keys from the rows that a lane holds part of. A row's mask is a bit for each of the lane's keys.
//
// `first_row` is the layout's row 0, counted like `tile.rows`, and the block starts at key `first_key`.
#pragma once

#include "core/plan.h"
#include "cuda/tile/layout.cuh"

namespace foveal::cuda::tile {

/// `keys` count from the start of the block.
template <class Layout>
FOVEAL_DEVICE uint32_t keys_in(core::Range keys) {
  return Layout::keys_below(keys.end) & ~Layout::keys_below(keys.begin);
}

/// Gives -inf to an own row's scores whose bit in `seen` is clear.
template <class Layout, int kCount>
FOVEAL_DEVICE void hide(float (&scores)[kCount], int own_row, uint32_t seen) {
  static_assert(kCount / Layout::kOwnRows <= 32);
#pragma unroll
  for (int key = 0; key < kCount / Layout::kOwnRows; ++key) {
    if ((seen & 1U << key) == 0) scores[Layout::index(own_row, key)] = -core::kInfinity;
  }
}

/// Past the tile's end its last row stands in.
FOVEAL_DEVICE core::QueryRow nearest_row(const core::AttentionProblem& problem, const core::Tile& tile,
                                         int row) {
  return problem.query_row(tile.request, tile.kv_head, min(row, tile.rows.end - 1));
}

/// The keys of `tile` that its `row` sees, unless the matrix hides them.
template <core::Masking kMasking = core::Masking::kAll>
FOVEAL_DEVICE core::Range visible_keys(const core::AttentionProblem& problem, const core::Tile& tile,
                                       int row) {
  return problem.mask.keys_of<kMasking>(tile.request, problem.group.quotient(row)).intersect(tile.keys);
}

/// Of a matrix's elements, unless a kernel is short of registers.
template <int kOwnKeys>
inline constexpr int kLoadsAtOnce = kOwnKeys >= 16 ? 8 : 2;

/// Those of the lane's keys `among` that a matrix of booleans keeps for a row.
template <class Layout, int kOwnKeys, int kAtOnce = kLoadsAtOnce<kOwnKeys>>
FOVEAL_DEVICE uint32_t keys_kept(const core::AttentionProblem& problem, const core::Tile& tile, int row,
                                 int first_key, uint32_t among) {
  const core::QueryRow query = nearest_row(problem, tile, row);
  const core::MatrixRow matrix = problem.mask.matrix_row(tile.request, query.query, query.head);
  const uint8_t* const first = matrix.of_key_zero + first_key * matrix.stride;
  // A tree covers few of a block's keys.
  uint32_t left = among & ~Layout::keys_below(matrix.keys.begin - first_key) & ~0U >> (32 - kOwnKeys);
#pragma unroll 1
  while (left != 0) {
    const int from = (__ffs(static_cast<int>(left)) - 1) & -kAtOnce;
    const uint8_t* const elements = first + Layout::key(from) * matrix.stride;
    uint32_t hidden = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      uint8_t is_kept = 1;
      if ((left >> from >> i & 1) != 0) is_kept = elements[(Layout::key(i) - Layout::key(0)) * matrix.stride];
      hidden |= is_kept == 0 ? 1U << i : 0;
    }
    among &= ~(hidden << from);
    left &= ~(((1U << kAtOnce) - 1) << from);
  }
  return among;
}

/// The lane's keys that a row sees by the whole of `problem.mask`, but for a matrix of floats.
template <class Layout, int kOwnKeys, core::Masking kMasking, int kAtOnce = kLoadsAtOnce<kOwnKeys>>
FOVEAL_DEVICE uint32_t keys_seen_among(core::Range visible, const core::AttentionProblem& problem,
                                       const core::Tile& tile, int row, int first_key) {
  const uint32_t seen = keys_in<Layout>({visible.begin - first_key, visible.end - first_key});
  if (problem.mask.has_matrix<kMasking>() && !problem.mask.has_biases<kMasking>()) [[unlikely]]
    return keys_kept<Layout, kOwnKeys, kAtOnce>(problem, tile, row, first_key, seen);
  return seen;
}

template <class Layout, int kOwnKeys, core::Masking kMasking>
FOVEAL_DEVICE uint32_t keys_seen(const core::AttentionProblem& problem, const core::Tile& tile, int row,
                                 int first_key) {
  return keys_seen_among<Layout, kOwnKeys, kMasking>(visible_keys<kMasking>(problem, tile, row), problem,
                                                     tile, row, first_key);
}

/// A few keys at a time, which are rotated to the end, so that the code stays short.
template <class Layout, int kMostAtOnce = 4, int kOwnKeys>
FOVEAL_DEVICE void add_biases(float (&scores)[kOwnKeys], const core::MatrixRow& matrix, int first_key,
                              float weight) {
  constexpr int kAtOnce = core::lesser(kOwnKeys, kMostAtOnce);
  static_assert(kOwnKeys % kAtOnce == 0);
#pragma unroll 1
  for (int first = 0; first < kOwnKeys; first += kAtOnce) {
    float biased[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float bias = matrix.float_bias(first_key + Layout::key(first + i));
      biased[i] = bias == -core::kInfinity ? bias : bias == 0 ? scores[i] : fmaf(bias, weight, scores[i]);
    }
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i)
      scores[i] = i + kAtOnce < kOwnKeys ? scores[i + kAtOnce] : biased[i % kAtOnce];
  }
}

/// For a matrix of floats. The scores will be multiplied by `scale`.
template <class Layout, int kOwnKeys>
FOVEAL_DEVICE void bias_row(float (&scores)[kOwnKeys], const core::AttentionProblem& problem,
                            const core::Tile& tile, int row, int first_key, float scale) {
  const core::QueryRow query = nearest_row(problem, tile, row);
  add_biases<Layout>(scores, problem.mask.matrix_row(tile.request, query.query, query.head), first_key,
                     core::kLog2E * core::reciprocal(scale));
}

/// The whole of `problem.mask`, for a block on its edge.
template <class Layout, int kCount>
FOVEAL_DEVICE void mask_scores(float (&scores)[kCount], const core::AttentionProblem& problem,
                               const core::Tile& tile, int first_row, int first_key, float scale) {
  constexpr int kOwnKeys = kCount / Layout::kOwnRows;
  for_each_own_row<Layout>(scores, [&](int own_row, float(&own)[kOwnKeys]) {
    if (problem.mask.has_biases()) [[unlikely]]
      bias_row<Layout>(own, problem, tile, first_row + own_row, first_key, scale);
    const uint32_t seen =
        keys_seen<Layout, kOwnKeys, core::Masking::kAll>(problem, tile, first_row + own_row, first_key);
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key) {
      if ((seen & 1U << key) == 0) own[key] = -core::kInfinity;
    }
  });
}

}  // namespace foveal::cuda::tile
