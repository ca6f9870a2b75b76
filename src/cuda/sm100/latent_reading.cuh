// How the latent kernel reads each list's cache. The host works it out, so one kernel serves every format.
#pragma once

#include <bit>
#include <numeric>

#include "core/attention_problem.h"
#include "cuda/sm100/gather_map.cuh"

namespace foveal::cuda::sm100::latent {

struct Reading {
  CUtensorMap panels{};
  CUtensorMap tails{};
  bool gathers = false;  ///< Whether gather4 can address the rows. Else the movers copy or expand them.
  // From a page, a row and a head to a `Step`'s row.
  int page_rows;
  int row_rows = 1;
  int head_rows = 0;
  /// A 16-bit row is all tail, and an e4m3 row has no scales.
  core::PackedLayout layout;
  int group_bits;

  Reading(const core::KvCache& cache, int heads)
      : page_rows(cache.page_size.value()),
        layout(cache.is_packed() ? cache.packing
                                 : core::PackedLayout{cache.width, cache.is_e4m3() ? cache.width : 0, 8, 1}),
        group_bits(std::countr_zero(static_cast<unsigned>(layout.group))) {
    if (layout.codes == 0) try_to_map(cache, heads);
  }

 private:
  /// gather4 sees one matrix, so every stride must be a whole number of its rows.
  void try_to_map(const core::KvCache& cache, int heads) {
    const int sizes[] = {cache.pages, cache.page_size.value(), heads};
    const int64_t strides[] = {cache.page_stride, cache.row_stride, cache.head_stride};
    int64_t pitch = 0;
    int64_t last_row = 0;
    for (int axis = 0; axis < 3; ++axis) {
      if (sizes[axis] <= 0 || (sizes[axis] > 1 && strides[axis] < 0)) return;
      pitch = sizes[axis] > 1 ? std::gcd(pitch, strides[axis]) : pitch;
      last_row += (sizes[axis] - 1) * strides[axis];
    }
    if (pitch == 0) pitch = 2 * cache.width;
    const auto wide = map_for_gathers(cache.data, cache.width, last_row / pitch + 1, pitch, 128);
    const auto narrow = map_for_gathers(cache.data, cache.width, last_row / pitch + 1, pitch, 64);
    if (!wide || !narrow) return;
    const auto rows_of = [&](int axis) {
      return sizes[axis] > 1 ? static_cast<int>(strides[axis] / pitch) : 0;
    };
    panels = *wide;
    tails = *narrow;
    gathers = true;
    page_rows = rows_of(0);
    row_rows = rows_of(1);
    head_rows = rows_of(2);
  }
};

/// In the order of `pipeline::Gathers`.
struct Readings {
  Reading of_list[2];

  explicit Readings(const core::AttentionProblem& problem)
      : of_list{{problem.k, problem.kv_heads},
                {problem.has_extra_cache() ? problem.extra : core::KvCache{}, 1}} {}
};

}  // namespace foveal::cuda::sm100::latent
