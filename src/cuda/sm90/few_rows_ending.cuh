// How a planned tile of the few-rows kernel ends: its leg is folded, and its results or partial results are
// stored.
#pragma once

#include "cuda/sm90/few_rows_scorer.cuh"
#include "cuda/tile/leg_fold.cuh"

namespace foveal::cuda::sm90::few_rows {

/// By the scorer's four warps.
template <class S>
class Ending {
 public:
  /// The legs of an invariant list are only a few blocks each, so their sums wait in registers if there are
  /// enough. Else each leg is stored, and folded in memory.
  static constexpr bool kCarries = sizeof(typename S::Sums) <= 64 * sizeof(float);

  FOVEAL_DEVICE Ending(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials), pack_(problem) {}

  FOVEAL_DEVICE void finish(const core::Tile& tile, const RowTotal& total, typename S::Sums& sums) {
    const int target_row = kCarries ? tile.result_row : tile.partial_row;
    if (thread_index() < S::kRows) finish_own_row(tile, target_row, total);
    ptx::sync_threads(kScorers, kWarpgroupSize);
    const bool is_folded = __any_sync(kAllLanes, tile.leg.is_folded());
    if constexpr (kCarries) {
      if (is_folded) [[unlikely]] {
        fold_in_registers(tile.leg, sums);
        if (__any_sync(kAllLanes, tile.leg.is_followed)) return;
      }
    }
    float factors[kOwnRows];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) factors[own] = shared<S>().targets[Layout<S>::row(own)].factor;
#pragma unroll
    for (auto& panel : sums) {
      tile::scale_rows<Layout<S>>(panel, factors);
      ptx::pin(panel);  // Or each branch would get its own multiplications.
    }
    if (__all_sync(kAllLanes, target_row == core::kWhole)) {
      store<uint16_t>(sums, problem_.value_dim, [&](float upper, float lower) {
        const uint32_t pair = pack_(upper, lower);
        return uint2{pair, pair >> 16};
      });
    } else {
      store<float>(sums, partials_.stride, [](float upper, float lower) { return float2{upper, lower}; });
    }
    if constexpr (!kCarries) {
      if (is_folded) [[unlikely]]
        fold_in_memory(tile);
    }
  }

  /// After a round's last tile.
  FOVEAL_DEVICE void repair_round() {
    if (!ptx::sync_threads_any(kScorers, kWarpgroupSize, pack_.needs_repair() | has_spoilt_fold_)) [[likely]]
      return;
    repair_tiles(problem_);
    pack_ = ResultPacker<S>(problem_);
    has_spoilt_fold_ = false;
  }

 private:
  static constexpr int kOwnRows = Layout<S>::kOwnRows;

  static FOVEAL_RARE_DEVICE void repair_tiles(const core::AttentionProblem& problem) {
    constexpr int kWarpRows = S::kRows / (kWarpgroupSize / kWarpSize);
#pragma unroll 1
    for (int index = 0; index < warp_uniform(shared<S>().tiles.size()); ++index) {
      const core::Tile& tile = shared<S>().tiles[index];
      const int first_row = tile.rows.begin + kWarpRows * warp_in_group();
      tile::repair_tile(problem, tile, {first_row, first_row + kWarpRows}, {0, S::kValueDim});
    }
  }

  FOVEAL_DEVICE void finish_own_row(const core::Tile& tile, int target_row, RowTotal total) {
    RowTarget& target = shared<S>().targets[thread_index()];
    if (kCarries && tile.leg.is_folded()) [[unlikely]] {
      if (!tile.leg.follows) carried_state_ = {};
      shared<S>().shares[thread_index()] = carried_state_.merge(total.state);
      target.leg_factor = total.correction;
      total = {carried_state_, 1};
      if (tile.leg.is_followed) return;
    }
    const int row = tile.rows.begin + thread_index();
    const float factor = tile::finish_row(problem_, partials_, tile, target_row, row, total.state, true);
    void* const address = target_row == core::kWhole
                              ? static_cast<void*>(tile::output_row(problem_, tile, row))
                              : partials_.row(target_row + thread_index());
    target.address = row < tile.rows.end ? address : nullptr;
    target.factor = total.correction * factor;
  }

  FOVEAL_DEVICE void fold_in_registers(core::Leg leg, typename S::Sums& sums) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const core::Shares shares = shared<S>().shares[Layout<S>::row(own)];
      const float factor = shared<S>().targets[Layout<S>::row(own)].leg_factor;
#pragma unroll
      for (int i = 0; i < 2 * S::kValuePanels; ++i) {
        float& carried = carried_sums_[i / 2][Layout<S>::index(own, i % 2)];
        float& sum = sums[i / 2][Layout<S>::index(own, i % 2)];
        carried = sum = shares(leg.follows ? carried : 0, sum * factor);
      }
    }
  }

  /// A warp takes half of the rows and half of the columns.
  FOVEAL_DEVICE void fold_in_memory(const core::Tile& tile) {
    static_assert(S::kRows == 2 * tile::kWarpRows);
    constexpr int kColumns = S::kValueDim / 2;
    ptx::sync_threads(kScorers, kWarpgroupSize);
    const auto fold = [&]<DType kType>() {
      return tile::fold_leg<kType, kColumns>(problem_, partials_, tile,
                                             tile.rows.begin + warp_in_group() / 2 * tile::kWarpRows,
                                             warp_in_group() % 2 * kColumns);
    };
    has_spoilt_fold_ |= pack_.is_bf16() ? fold.template operator()<DType::kBFloat16>()
                                        : fold.template operator()<DType::kFloat16>();
  }

  template <class Element, class Convert>
  static FOVEAL_DEVICE void store(const typename S::Sums& sums, int columns, const Convert& convert) {
    const int own_column = Products<S>::own_column();
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const RowTarget target = shared<S>().targets[Layout<S>::row(own)];
      Element* const first = ptx::opaque(static_cast<Element*>(target.address) + own_column);
#pragma unroll
      for (int panel = 0; panel < S::kValuePanels; ++panel) {
        const auto pair =
            convert(sums[panel][Layout<S>::index(own, 0)], sums[panel][Layout<S>::index(own, 1)]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int offset = panel * tile::kPanelColumns + half * Products<S>::kColumnStep;
          if ((target.address != nullptr) & (S::kIsUsual || offset < columns - own_column))
            first[offset] = static_cast<Element>(half == 0 ? pair.x : pair.y);
        }
      }
    }
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  ResultPacker<S> pack_;
  bool has_spoilt_fold_ = false;
  // Over the run's legs so far.
  core::SoftmaxState carried_state_;  ///< Of this thread's row.
  float carried_sums_[kCarries ? S::kValuePanels : 1][S::kRows / 2] = {};
};

}  // namespace foveal::cuda::sm90::few_rows
