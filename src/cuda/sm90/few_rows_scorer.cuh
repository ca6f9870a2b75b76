// The few-rows kernel's first warpgroup: both products, the softmax and the output.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/few_rows_carry.cuh"
#include "cuda/sm90/few_rows_pipeline.cuh"
#include "cuda/tile/row_ending.cuh"
#include "cuda/tile/row_mask.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90::few_rows {

template <class S>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials) {}

  FOVEAL_DEVICE void run() {
    __builtin_assume(!S::kIsUsual || !problem_.scores.alibi_slopes.is_tensor());
    tile::ResultWatch<S::kType> watch;
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      const float scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
      Softmax softmax(shared().exchange);
      Sums sums = {};
      bool has_keys = false;
      for (bool is_last = false; !is_last; position_.advance()) {
        shared().keys_ready.wait(position_, "keys_ready");
        // The loaders leave this to us: their fence would wait for their loads.
        ptx::fence_async_proxy();
        const Header header = shared().header(position_);
        if (__any_sync(kAllLanes, header.present != 0)) {
          has_keys = true;
          Scores scores;
          multiply_keys(scores, shared().queries(index));
          modify(scores, scale, tile, header);
          update(softmax, scores, sums);
          if (!S::kIsUsual && problem_.dropout.enabled()) drop(scores, tile, header);
          store_weights(scores);
          multiply_values(sums);
        }
        is_last = __any_sync(kAllLanes, header.facts.is_last);
        shared().keys_free[position_].arrive_as_warp();
      }
      finish(tile, softmax, has_keys, sums, watch);
    }
    if (ptx::sync_threads_any(kScorers, kWarpgroupSize, watch.needs_repair())) [[unlikely]]
      repair();
  }

 private:
  static constexpr int kPanels = S::kValueDim / tile::kPanelColumns;
  static constexpr int kCount = S::kRows / 2;
  using Softmax = tile::ColumnSoftmax<S::kType, S::kRows, kScorers>;
  using Scores = float[kCount];
  using Sums = float[kPanels][kCount];

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  /// A key of the block in the scores, and a column of a panel in the sums.
  static FOVEAL_DEVICE int own_row(int half) {
    return tile::kWarpRows * warp_in_group() + tile::fragment_row(half);
  }

  /// Past the tile's end, its last row stands in: such columns are never stored.
  FOVEAL_DEVICE int query_row_of(const core::Tile& tile, int own_column) const {
    return min(tile.rows.begin + tile::column_of_own(own_column), tile.rows.end - 1);
  }

  FOVEAL_DEVICE void multiply_keys(Scores& scores, tile::Swizzled<S::kRows> queries) const {
    const tile::Swizzled<kKeys> keys = shared().keys(position_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::kKeyDim / 16; ++step) {
      ptx::wgmma<S::kType>(scores, keys.column_step(step), queries.column_step(step), step > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(scores);
  }

  /// From dot products to masked base-2 scores.
  FOVEAL_DEVICE void modify(Scores& scores, float scale, const core::Tile& tile, const Header& header) const {
    if ((S::kIsUsual || problem_.scores.is_plain()) && !header.facts.is_on_edge) {
#pragma unroll
      for (float& score : scores) score *= scale;
    } else {
      // One copy of the code: each turn takes the first column's two scores, and rotates them to the end.
#pragma unroll 1
      for (int own = 0; own < Softmax::kOwn; ++own) {
        const int row = query_row_of(tile, own);
        const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, row);
        const core::RowScores modifier = problem_.scores.of_row(tile.request.index, tile.kv_head, query.head);
        const core::Range visible = tile::visible_keys(problem_, tile, row);
        float modified[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int key = header.facts.first_key + own_row(half);
          const auto distance = static_cast<float>(problem_.alibi_origin(tile.request, query.query) - key);
          const float score = S::kIsUsual ? scores[2 * half] * scale : modifier(scores[2 * half], distance);
          modified[half] = visible.contains(key) ? score : -core::kInfinity;
        }
        tile::rotate_columns(scores, modified);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((header.present >> own_row(tile::half_of(i)) & 1) == 0) scores[i] = -core::kInfinity;
    }
  }

  static FOVEAL_DEVICE void update(Softmax& softmax, Scores& scores, Sums& sums) {
    float rescale[Softmax::kOwn];
    if (!softmax.update(scores, rescale)) return;
#pragma unroll
    for (auto& panel : sums) tile::scale_columns(panel, rescale);
  }

  FOVEAL_DEVICE void drop(Scores& weights, const core::Tile& tile, const Header& header) const {
#pragma unroll 1
    for (int own = 0; own < Softmax::kOwn; ++own) {
      const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, query_row_of(tile, own));
      float kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = header.facts.first_key + own_row(half);
        kept[half] =
            problem_.dropout.keeps(tile.request.index, query.head, query.query, key) ? weights[2 * half] : 0;
      }
      tile::rotate_columns(weights, kept);
    }
  }

  /// Transposed back, so that a query's weights form one line.
  static FOVEAL_DEVICE void store_weights(const Scores& weights) {
#pragma unroll
    for (int step = 0; step < S::kRows / 16; ++step) {
      uint32_t fragment[4];
      tile::pack_fragment<S::kType>(fragment, weights, step);
      const int query = 16 * step + lane_index() / 16 * 8 + lane_index() % 8;
      ptx::store_matrices<true>(shared().weights().chunk(query, 2 * warp_in_group() + lane_index() / 8 % 2),
                                fragment);
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorers, kWarpgroupSize);
  }

  FOVEAL_DEVICE void multiply_values(Sums& sums) const {
    const tile::Swizzled<kKeys> values = shared().values(position_);
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::wgmma<S::kType, ptx::Major::kMN>(sums[panel], values.row_step(step, panel),
                                              shared().weights().column_step(step));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
  }

  FOVEAL_DEVICE void finish(const core::Tile& tile, const Softmax& softmax, bool has_keys, Sums& sums,
                            tile::ResultWatch<S::kType>& watch) {
    const tile::ColumnTotals totals = softmax.finish();
    if (thread_index() < S::kRows) finish_own_row(tile, totals, has_keys);
    ptx::sync_threads(kScorers, kWarpgroupSize);
    if (__any_sync(kAllLanes, tile.leg.is_folded())) [[unlikely]] {
      fold(tile.leg, sums);
      if (__any_sync(kAllLanes, tile.leg.is_followed)) return;
    }
    if (tile.result_row == core::kWhole) {
      store<uint16_t>(sums, problem_.value_dim, [&](float upper, float lower) {
        const uint32_t pair = watch(ptx::pack<S::kType>(upper, lower));
        return uint2{pair, pair >> 16};
      });
    } else {
      store<float>(sums, partials_.stride, [](float upper, float lower) { return float2{upper, lower}; });
    }
  }

  FOVEAL_DEVICE void finish_own_row(const core::Tile& tile, const tile::ColumnTotals& totals, bool has_keys) {
    core::SoftmaxState state = totals.state();
    const int row = tile.rows.begin + thread_index();
    tile::note_overflow(problem_, tile, row, has_keys, state);
    float correction = totals.rounding_correction();
    if (tile.leg.is_folded()) [[unlikely]] {
      if (!tile.leg.follows) folded_state_ = {};
      shared().shares[thread_index()] = folded_state_.merge(state);
      shared().targets[thread_index()].leg_factor = correction;
      state = folded_state_;
      correction = 1;
      if (tile.leg.is_followed) return;
    }
    RowTarget target{
        nullptr, correction * tile::finish_row(problem_, partials_, tile, tile.result_row, row, state, true)};
    if (row < tile.rows.end) {
      target.address = tile.result_row == core::kWhole
                           ? static_cast<void*>(tile::output_row(problem_, tile, row))
                           : partials_.row(tile.result_row + thread_index());
    }
    shared().targets[thread_index()].address = target.address;
    shared().targets[thread_index()].factor = target.factor;
  }

  FOVEAL_DEVICE void fold(core::Leg leg, Sums& sums) {
    core::Shares shares[Softmax::kOwn];
    float factors[Softmax::kOwn];
#pragma unroll
    for (int own = 0; own < Softmax::kOwn; ++own) {
      shares[own] = shared().shares[tile::column_of_own(own)];
      factors[own] = shared().targets[tile::column_of_own(own)].leg_factor;
    }
    carry_.update(partials_, leg.follows, sums, [&](int i, float carried, float sum) {
      return shares[tile::own_column_of(i)](carried, sum * factors[tile::own_column_of(i)]);
    });
  }

  template <class Element, class Convert>
  static FOVEAL_DEVICE void store(const Sums& sums, int columns, const Convert& convert) {
#pragma unroll
    for (int own = 0; own < Softmax::kOwn; ++own) {
      const RowTarget target = shared().targets[tile::column_of_own(own)];
      Element* const first = ptx::opaque(static_cast<Element*>(target.address) + own_row(0));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto pair = convert(sums[panel][tile::sum_of(own, 0)] * target.factor,
                                  sums[panel][tile::sum_of(own, 1)] * target.factor);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int offset = panel * tile::kPanelColumns + half * 8;
          if ((target.address != nullptr) & (S::kIsUsual || offset < columns - own_row(0)))
            first[offset] = static_cast<Element>(half == 0 ? pair.x : pair.y);
        }
      }
    }
  }

  FOVEAL_DEVICE void repair() const {
    constexpr int kWarpRows = S::kRows / (kWarpgroupSize / kWarpSize);
#pragma unroll 1
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      const int first_row = tile.rows.begin + kWarpRows * warp_in_group();
      tile::repair_tile(problem_, tile, {first_row, first_row + kWarpRows}, {0, S::kValueDim});
    }
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  Carry<kPanels, kCount> carry_;
  core::SoftmaxState folded_state_;  ///< Of this thread's row, over the run's legs so far.
  typename Shared<S>::Position position_;
};

}  // namespace foveal::cuda::sm90::few_rows
