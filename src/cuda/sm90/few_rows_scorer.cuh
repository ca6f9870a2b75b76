// What the few-rows kernels' first warpgroup does with a tile's blocks: scores, softmax and weighted sums.
#pragma once

#include "cuda/sm90/few_rows_products.cuh"
#include "cuda/tile/added_tail.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/row_ending.cuh"

namespace foveal::cuda::sm90::few_rows {

struct RowTotal {
  core::SoftmaxState state;
  float correction;  ///< For its sums.
};

template <class S>
class Scorer {
 public:
  FOVEAL_DEVICE explicit Scorer(const core::AttentionProblem& problem) : problem_(problem) {}

  /// Adds the blocks of the table's `index`th tile to `sums`. Thread t gets the total of row t % `S::kRows`.
  FOVEAL_DEVICE RowTotal add_tile(int index, typename S::Sums& sums) {
    const core::Tile& tile = shared<S>().tiles[index];
    const typename S::Queries queries = shared<S>().queries(index);
    const float plain_scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
    float dot_factor = 1;
    if constexpr (S::kHoldsCodes) {
      if (!S::kHasOneTile) shared<S>().keys_ready.wait(position_, "keys_ready");
      dot_factor = Products<S>::convert_queries(queries, problem_.q.type, plain_scale);
    }
    if (S::kMayAddTail && problem_.adds_tail) [[unlikely]]
      add_tail(tile, queries);
    const float scale = is_scaled_late() ? plain_scale * dot_factor : 1;

    Softmax softmax;
    bool has_keys = false;
    for (bool is_last = false; !is_last; position_.advance()) {
      const Block block = open_block();
      if (__any_sync(kAllLanes, block.some_readers != 0)) {
        has_keys = true;
        Scores scores;
        Products<S>::multiply_keys(scores, position_, queries);
        if (!is_scaled_late()) modify(scores, dot_factor, tile, block.facts.first_key);
        mask(scores, scale, tile, block);
        update(softmax, scores, scale, sums);
        if constexpr (S::kTakesDropout)
          tile::drop_weights<Layout<S>>(scores, problem_, tile, tile.rows.begin, block.facts.first_key);
        store_weights(scores);
        Products<S>::multiply_values(sums, position_);
      }
      is_last = __any_sync(kAllLanes, block.facts.is_last);
      shared<S>().keys_free[position_].arrive_as_warp();
    }

    RowTotal total{softmax.state()};
    total.correction = Softmax::peak_correction(total.state, scale);
    total.state.peak *= scale;
    const int row = tile.rows.begin + thread_index() % S::kRows;
    if (thread_index() < S::kRows)
      tile::note_overflow<S::kMasking>(problem_, tile, row, has_keys, total.state);
    return total;
  }

 private:
  using Softmax = tile::Softmax<S::kType, Layout<S>>;
  using Scores = typename S::Scores;

  using Position = typename Shared<S>::Position;

  /// This lane's part of a header.
  struct Block {
    pipeline::BlockFacts facts;
    uint32_t listed;
    uint32_t some_readers;
  };

  FOVEAL_DEVICE void add_tail(const core::Tile& tile, typename S::Queries queries) const {
    constexpr int kWarpRows = S::kRows * kWarpSize / kWarpgroupSize;
    const tile::AddedTail<S::kType, kWarpRows> tail(problem_, tile, kWarpRows * warp_in_group());
    if (!S::kHasOneTile) shared<S>().keys_ready.wait(position_, "keys_ready");
    tail.add_to(queries, kWarpRows * warp_in_group());
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorers, kWarpgroupSize);
  }

  /// The last block's release sets off a burst of copies. The fence comes first, or it would queue behind
  /// them.
  FOVEAL_DEVICE Block open_block() const {
    shared<S>().keys_ready.wait(position_, "keys_ready");
    // The loaders leave this to us: their fence would wait for their loads.
    if (!S::kHoldsCodes) ptx::fence_async_proxy();
    const Header& header = shared<S>().header(position_);
    return {header.facts, header.listed_by<Layout<S>, 2>(0), header.some_readers()};
  }

  /// Else `modify` scales the scores.
  FOVEAL_DEVICE bool is_scaled_late() const { return S::kIsUsual || problem_.scores.is_plain(); }

  FOVEAL_DEVICE void modify(Scores& scores, float dot_factor, const core::Tile& tile, int first_key) const {
#pragma unroll
    for (float& score : scores) score *= dot_factor;
    tile::modify_scores<Layout<S>>(scores, problem_, tile, tile.rows.begin, first_key);
  }

  FOVEAL_DEVICE void mask(Scores& scores, float scale, const core::Tile& tile, const Block& block) const {
    if (S::kMasking != core::Masking::kNone && __any_sync(kAllLanes, block.facts.is_on_edge))
      mask_edge(scores, scale, tile, block.facts.first_key);
#pragma unroll
    for (int own = 0; own < Layout<S>::kOwnRows; ++own) tile::hide<Layout<S>>(scores, own, block.listed);
  }

  /// A lane has up to eight rows, so it is quicker for each to work out one for the whole warp.
  FOVEAL_DEVICE void mask_edge(Scores& scores, float scale, const core::Tile& tile, int first_key) const {
    if (problem_.mask.has_biases<S::kMasking>()) [[unlikely]] {
      tile::for_each_own_row<Layout<S>>(scores, [&](int row, auto& own) {
        tile::bias_row<Layout<S>>(own, problem_, tile, tile.rows.begin + row, first_key, scale);
      });
    }
    const uint32_t seen = tile::keys_seen<typename Layout<S>::WarpKeys, tile::kWarpRows, S::kMasking>(
        problem_, tile, tile.rows.begin + lane_index() % S::kRows, first_key);
#pragma unroll
    for (int own = 0; own < Layout<S>::kOwnRows; ++own)
      tile::hide<Layout<S>>(scores, own, Layout<S>::own_keys_among(seen, own));
  }

  static FOVEAL_DEVICE void update(Softmax& softmax, Scores& scores, float scale, typename S::Sums& sums) {
    float rescale[Layout<S>::kOwnRows];
    if (!softmax.update(scores, scale, rescale)) return;
#pragma unroll
    for (auto& panel : sums) tile::scale_rows<Layout<S>>(panel, rescale);
  }

  /// Transposed back, so that a query's weights form one line.
  static FOVEAL_DEVICE void store_weights(const Scores& weights) {
#pragma unroll
    for (int step = 0; step < S::kRows / 16; ++step) {
      uint32_t fragment[4];
      tile::pack_fragment<S::kType>(fragment, weights, step);
      const int query = 16 * step + lane_index() / 16 * 8 + lane_index() % 8;
      ptx::store_matrices<true>(
          shared<S>().weights().chunk(query, 2 * warp_in_group() + lane_index() / 8 % 2), fragment);
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorers, kWarpgroupSize);
  }

  const core::AttentionProblem& problem_;
  Position position_;
};

/// Rounds pairs of results to the type of `out`, and watches them.
template <class S>
class ResultPacker {
 public:
  FOVEAL_DEVICE explicit ResultPacker(const core::AttentionProblem& problem)
      : is_bf16_(problem.out.type == DType::kBFloat16) {}

  FOVEAL_DEVICE bool is_bf16() const { return S::kHoldsCodes ? is_bf16_ : S::kType == DType::kBFloat16; }

  FOVEAL_DEVICE uint32_t operator()(float first, float second) {
    return is_bf16() ? bf16_(ptx::pack<DType::kBFloat16>(first, second))
                     : fp16_(ptx::pack<DType::kFloat16>(first, second));
  }

  FOVEAL_DEVICE bool needs_repair() const { return bf16_.needs_repair() | fp16_.needs_repair(); }

 private:
  bool is_bf16_;
  tile::ResultWatch<DType::kBFloat16> bf16_;
  tile::ResultWatch<DType::kFloat16> fp16_;
};

}  // namespace foveal::cuda::sm90::few_rows
