// The few-rows kernel's first warpgroup: both products, the softmax and the output.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/few_rows_pipeline.cuh"
#include "cuda/tile/row_softmax.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90::few_rows {

template <class S>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::AttentionProblem& problem, const core::Partials& partials, bool quantised)
      : problem_(problem), partials_(partials), quantised_(quantised) {}

  FOVEAL_DEVICE void run() {
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      const float scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
      Softmax softmax(shared().exchange);
      Sums sums = {};
      for (bool is_last = false; !is_last; position_.advance()) {
        shared().keys_ready.wait(position_, "keys_ready");
        // The loaders leave this to us: their fence would wait for their loads.
        if (quantised_) ptx::fence_async_proxy();
        const Header header = shared().header(position_);
        if (__any_sync(kAllLanes, header.present != 0)) {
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
      finish(tile, softmax, sums);
    }
  }

 private:
  static constexpr int kPanels = S::kValueDim / tile::kPanelColumns;
  static constexpr int kCount = S::kRows / 2;
  using Softmax = tile::ColumnSoftmax<S::kRows, kScorers>;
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
          const auto distance = static_cast<float>(tile.request.q_offset + query.query - key);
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
    if (!softmax.template update<S::kType>(scores, rescale)) return;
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

  FOVEAL_DEVICE void finish(const core::Tile& tile, const Softmax& softmax, Sums& sums) const {
    const tile::ColumnTotals totals = softmax.finish();
    if (thread_index() < S::kRows) {
      const int row = tile.rows.begin + thread_index();
      RowTarget target{nullptr, tile::finish_row(problem_, partials_, tile, row, totals.state(), true)};
      target.factor *= totals.rounding_correction();
      if (row < tile.rows.end) {
        target.address = tile.is_whole() ? static_cast<void*>(tile::output_row(problem_, tile, row))
                                         : partials_.row(tile.partial_row + thread_index());
      }
      shared().targets[thread_index()] = target;
    }
    ptx::sync_threads(kScorers, kWarpgroupSize);
    if (tile.is_whole()) {
      store<uint16_t>(sums, problem_.value_dim, [](float value) { return ptx::pack<S::kType>(value, 0); });
    } else {
      store<float>(sums, partials_.stride, [](float value) { return value; });
    }
  }

  template <class Element, class Convert>
  static FOVEAL_DEVICE void store(const Sums& sums, int columns, const Convert& convert) {
#pragma unroll
    for (int own = 0; own < Softmax::kOwn; ++own) {
      const RowTarget target = shared().targets[tile::column_of_own(own)];
      Element* const first = ptx::opaque(static_cast<Element*>(target.address) + own_row(0));
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const int offset = i / 2 * tile::kPanelColumns + i % 2 * 8;
        const float sum = sums[i / 2][tile::sum_of(own, i % 2)];
        if ((target.address != nullptr) & (S::kIsUsual || offset < columns - own_row(0)))
          first[offset] = static_cast<Element>(convert(sum * target.factor));
      }
    }
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  bool quantised_;
  typename Shared<S>::Position position_;
};

}  // namespace foveal::cuda::sm90::few_rows
