// Soft cap, ALiBi and dropout, for calls without `has_plain_scores`:
//
//   modify_scores, mask_scores, Softmax::update with scale 1, drop_weights
//
// `first_row` and `first_key` are as in mask.cuh. Nothing is kept from block to block: registers are scarcer
// than the instructions that this costs.
#pragma once

#include <type_traits>

#include "cuda/tile/mask.cuh"

namespace foveal::cuda::tile {

/// Turns dot products into base-2 scores.
template <class Layout, int kCount>
FOVEAL_DEVICE void modify_scores(float (&scores)[kCount], const core::AttentionProblem& problem,
                                 const core::Tile& tile, int first_row, int first_key) {
  constexpr int kOwnKeys = kCount / Layout::kOwnRows;
  core::RowScores modifier = problem.scores.of_kv_head(tile.request.index, tile.kv_head);
  if (problem.scores.softcap != 0) {
#pragma unroll
    for (float& score : scores) score = modifier.capped(score);
  } else {
#pragma unroll
    for (float& score : scores) score *= modifier.scale;
  }
  if (!problem.scores.alibi_slopes.is_tensor()) return;
  for_each_own_row<Layout>(scores, [&](int own_row, float(&own)[kOwnKeys]) {
    const core::QueryRow row = nearest_row(problem, tile, first_row + own_row);
    modifier.slope = problem.scores.slope(tile.request.index, row.head);
    const auto distance =
        static_cast<float>(problem.alibi_origin(tile.request, row.query) - first_key - Layout::key(0));
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key)
      own[key] = modifier.biased(own[key], distance - static_cast<float>(Layout::key(key) - Layout::key(0)));
  });
}

/// Bit i says whether dropout keeps weight i of the lane's first `count`, at most 32. By the whole warp.
///
/// Two neighbouring lanes hold four keys of two rows, so each draws one row's block for both.
FOVEAL_DEVICE uint32_t kept_weights(const core::AttentionProblem& problem, const core::Tile& tile,
                                    int first_row, int first_key, int count) {
  const int own_half = lane_index() % 2;
  const core::QueryRow row =
      problem.query_row(tile.request, tile.kv_head, first_row + fragment_row(own_half));
  const int shift = first_key & 3;
  const int first_quad = (first_key >> 2) + lane_index() % 4 / 2;
  uint32_t drawn = 0;  // Four bits for each eight columns.
#pragma unroll 1
  for (int octet = 0; octet < count / 4; ++octet) {
    uint32_t bits = 0;
#pragma unroll 1
    for (int next = 0; next <= (shift != 0 ? 1 : 0); ++next) {
      bits |=
          problem.dropout.kept_quad(tile.request.index, row.head, row.query, first_quad + 2 * octet + next)
          << 4 * next;
    }
    drawn |= (bits >> shift & 0xF) << 4 * octet;
  }
  const uint32_t other = __shfl_xor_sync(kAllLanes, drawn, 1);
  return own_half == 0 ? (drawn & 0x33333333) | (other & 0x33333333) << 2
                       : (other & 0xCCCCCCCC) >> 2 | (drawn & 0xCCCCCCCC);
}

/// Zeroes the dropped weights, if there is dropout. By the whole warp.
template <class Layout, int kCount>
FOVEAL_DEVICE void drop_weights(float (&weights)[kCount], const core::AttentionProblem& problem,
                                const core::Tile& tile, int first_row, int first_key) {
  if (!problem.dropout.enabled()) return;
  if constexpr (std::is_same_v<Layout, QuadLayout>) {
    constexpr int kAtOnce = 32;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      const int count = kCount - first < kAtOnce ? kCount - first : kAtOnce;
      const uint32_t kept = kept_weights(problem, tile, first_row, first_key + 2 * first, count);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if ((kept >> i & 1) == 0) weights[first + i] = 0;
      }
    }
  } else {
    constexpr int kOwnKeys = kCount / Layout::kOwnRows;
    for_each_own_row<Layout>(weights, [&](int own_row, float(&own)[kOwnKeys]) {
      const core::QueryRow row = nearest_row(problem, tile, first_row + own_row);
#pragma unroll
      for (int key = 0; key < kOwnKeys; ++key) {
        if (!problem.dropout.keeps(tile.request.index, row.head, row.query, first_key + Layout::key(key)))
          own[key] = 0;
      }
    });
  }
}

}  // namespace foveal::cuda::tile
