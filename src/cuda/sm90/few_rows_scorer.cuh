// The few-rows kernel's first warpgroup: both products, the softmax and the output.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/few_rows_carry.cuh"
#include "cuda/sm90/few_rows_pipeline.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/row_ending.cuh"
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
      const float scale =
          is_scaled_late() ? problem_.scores.plain_scale(tile.request.index, tile.kv_head) : 1;
      Softmax softmax;
      Sums sums = {};
      bool has_keys = false;
      for (bool is_last = false; !is_last; position_.advance()) {
        shared().keys_ready.wait(position_, "keys_ready");
        // The loaders leave this to us: their fence would wait for their loads.
        ptx::fence_async_proxy();
        const Header& header = shared().header(position_);
        const pipeline::BlockFacts facts = header.facts;
        const uint32_t listed = header.listed_by<Layout, 2>(0);
        if (__any_sync(kAllLanes, header.some_readers() != 0)) {
          has_keys = true;
          Scores scores;
          multiply_keys(scores, shared().queries(index));
          modify(scores, scale, tile, facts, listed);
          update(softmax, scores, scale, sums);
          if constexpr (!S::kIsUsual)
            tile::drop_weights<Layout>(scores, problem_, tile, tile.rows.begin, facts.first_key);
          store_weights(scores);
          multiply_values(sums);
        }
        is_last = __any_sync(kAllLanes, facts.is_last);
        shared().keys_free[position_].arrive_as_warp();
      }
      finish(tile, softmax, scale, has_keys, sums, watch);
    }
    if (ptx::sync_threads_any(kScorers, kWarpgroupSize, watch.needs_repair())) [[unlikely]]
      repair();
  }

 private:
  static constexpr int kPanels = S::kValueDim / tile::kPanelColumns;
  static constexpr int kCount = S::kRows / 2;
  using Layout = tile::TransposedLayout<S::kRows, kScorers, Shared<S>>;
  using Softmax = tile::Softmax<S::kType, Layout>;
  using Scores = float[kCount];
  using Sums = float[kPanels][kCount];

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }

  /// Else `modify` scales the scores.
  FOVEAL_DEVICE bool is_scaled_late() const { return S::kIsUsual || problem_.scores.is_plain(); }

  FOVEAL_DEVICE void multiply_keys(Scores& scores, typename S::Queries queries) const {
    const auto keys = shared().keys(position_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::Keys::kColumnSteps; ++step) {
      ptx::wgmma<S::kType>(scores, keys.column_step(step), queries.column_step(step), step > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(scores);
  }

  FOVEAL_DEVICE void modify(Scores& scores, float scale, const core::Tile& tile, pipeline::BlockFacts facts,
                            uint32_t listed) const {
    if (!is_scaled_late())
      tile::modify_scores<Layout>(scores, problem_, tile, tile.rows.begin, facts.first_key);
    if (facts.is_on_edge)
      tile::mask_scores<Layout, S::kMasking>(scores, problem_, tile, tile.rows.begin, facts.first_key, scale);
#pragma unroll
    for (int own = 0; own < Layout::kOwnRows; ++own) tile::hide<Layout>(scores, own, listed);
  }

  static FOVEAL_DEVICE void update(Softmax& softmax, Scores& scores, float scale, Sums& sums) {
    float rescale[Layout::kOwnRows];
    if (!softmax.update(scores, scale, rescale)) return;
#pragma unroll
    for (auto& panel : sums) tile::scale_rows<Layout>(panel, rescale);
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
    const auto values = shared().values(position_);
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

  FOVEAL_DEVICE void finish(const core::Tile& tile, const Softmax& softmax, float scale, bool has_keys,
                            Sums& sums, tile::ResultWatch<S::kType>& watch) {
    const core::SoftmaxState state = softmax.state();
    if (thread_index() < S::kRows) finish_own_row(tile, state, scale, has_keys);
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

  FOVEAL_DEVICE void finish_own_row(const core::Tile& tile, core::SoftmaxState state, float scale,
                                    bool has_keys) {
    float correction = Softmax::peak_correction(state, scale);
    state.peak *= scale;
    const int row = tile.rows.begin + thread_index();
    tile::note_overflow<S::kMasking>(problem_, tile, row, has_keys, state);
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
    core::Shares shares[Layout::kOwnRows];
    float factors[Layout::kOwnRows];
#pragma unroll
    for (int own = 0; own < Layout::kOwnRows; ++own) {
      shares[own] = shared().shares[Layout::row(own)];
      factors[own] = shared().targets[Layout::row(own)].leg_factor;
    }
    carry_.update(partials_, leg.follows, sums, [&](int i, float carried, float sum) {
      return shares[Layout::own_row_of(i)](carried, sum * factors[Layout::own_row_of(i)]);
    });
  }

  template <class Element, class Convert>
  static FOVEAL_DEVICE void store(const Sums& sums, int columns, const Convert& convert) {
#pragma unroll
    for (int own = 0; own < Layout::kOwnRows; ++own) {
      const RowTarget target = shared().targets[Layout::row(own)];
      Element* const first = ptx::opaque(static_cast<Element*>(target.address) + Layout::key(0));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto pair = convert(sums[panel][Layout::index(own, 0)] * target.factor,
                                  sums[panel][Layout::index(own, 1)] * target.factor);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int offset = panel * tile::kPanelColumns + half * 8;
          if ((target.address != nullptr) & (S::kIsUsual || offset < columns - Layout::key(0)))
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
