// The latent kernel's first four warps: from scores to weights, and from a tile's sums to its results.
#pragma once

#include "cuda/sm100/lane_layout.cuh"
#include "cuda/sm100/latent_pipeline.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/leg_fold.cuh"

namespace foveal::cuda::sm100::latent {

template <DType kType, int kBlocks>
class SoftmaxWarp {
 public:
  FOVEAL_DEVICE SoftmaxWarp(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials), cells_(warp_uniform(shared<kBlocks>().cells) + own_lanes()) {}

  FOVEAL_DEVICE void run() {
    auto& memory = shared<kBlocks>();
    for (bool has_tile = false;; step_.advance()) {
      memory.step_ready.wait(step_, "step_ready");
      const Step& step = memory.steps[step_.stage()];
      const auto content = static_cast<Content>(warp_uniform(static_cast<int>(step.content)));
      if (content == Content::kKeys) {
        weigh_keys(step.header);
        continue;
      }
      if (has_tile) finish_tile();
      if (content == Content::kEnd) return;
      start_tile(step.tile);
      has_tile = true;
    }
  }

 private:
  using Layout = LaneLayout<Shared<kBlocks>>;
  using Softmax = tile::Softmax<kType, Layout>;
  using Cells = float[Layout::kOwnKeys];

  FOVEAL_DEVICE const core::Tile& tile() const { return shared<kBlocks>().tiles[tile_]; }
  FOVEAL_DEVICE void release_step() const { shared<kBlocks>().step_free[step_].arrive_as_warp(); }

  static FOVEAL_DEVICE void await(const tile::Barrier& barrier, uint32_t phase, const char* name) {
    barrier.wait(phase % 2, name);
    __syncwarp();
    ptx::fence_after_sync();
  }

  static FOVEAL_DEVICE void hand_over(tile::Barrier& barrier) {
    ptx::fence_before_sync();
    barrier.arrive_as_warp();
  }

  FOVEAL_DEVICE void await_values() const {
    await(shared<kBlocks>().values_done, blocks_ - 1, "values_done");
  }

  FOVEAL_DEVICE void start_tile(int index) {
    tile_ = index;
    release_step();
    position_.advance(kBlocks);
    softmax_ = {};
    scale_ =
        problem_.has_plain_scores() ? problem_.scores.plain_scale(tile().request.index, tile().kv_head) : 1;
    has_output_ = lists_keys_ = false;
  }

  FOVEAL_DEVICE void weigh_keys(const pipeline::BlockHeader<kKeys>& header) {
    const Buffer buffer = shared<kBlocks>().buffer(position_);
    Cells scores;
    take_scores(scores, buffer);
    modify_and_mask(scores, header);
    release_step();
    float rescale[1];
    const bool is_outgrown = softmax_.update(scores, scale_, rescale);
    store_weights(scores, buffer);
    await_values();
    if (is_outgrown & has_output_) [[unlikely]]
      rescale_output(rescale);
    hand_over(shared<kBlocks>().weights_ready);
    has_output_ = true;
    ++blocks_;
    position_.advance();
  }

  /// A lane has one half's part of all 64 scores. It sends the other warp's keys, and adds up its own.
  FOVEAL_DEVICE void take_scores(Cells& scores, Buffer buffer) const {
    const Panel<128> exchange{shared_address(shared<kBlocks>().exchange)};
    const int half = warp_uniform(Layout::half());
    const Panel<128> outbox = half == 0 ? exchange : buffer.weights();
    const Panel<128> inbox = half == 0 ? buffer.weights() : exchange;
    Cells sent;
    await(shared<kBlocks>().scores_ready, blocks_, "scores_ready");
    ptx::load_lanes(sent, cells_ + kScoreCells + (1 - half) * Layout::kOwnKeys);
    ptx::load_lanes(scores, cells_ + kScoreCells + half * Layout::kOwnKeys);
    ptx::wait_for_tensor_loads();
    hand_over(shared<kBlocks>().scores_free);
#pragma unroll
    for (int i = 0; i < Layout::kOwnKeys; i += 4)
      ptx::store_shared(outbox.chunk(Layout::row(), i / 4),
                        float4{sent[i], sent[i + 1], sent[i + 2], sent[i + 3]});
    Layout::meet();
#pragma unroll
    for (int i = 0; i < Layout::kOwnKeys; i += 4) {
      const auto other = ptx::load_shared<float4>(inbox.chunk(Layout::row(), i / 4));
      scores[i] += other.x;
      scores[i + 1] += other.y;
      scores[i + 2] += other.z;
      scores[i + 3] += other.w;
    }
  }

  FOVEAL_DEVICE void modify_and_mask(Cells& scores, const pipeline::BlockHeader<kKeys>& header) {
    const pipeline::BlockFacts facts = header.facts;
    if (!problem_.has_plain_scores()) [[unlikely]]
      tile::modify_scores<Layout>(scores, problem_, tile(), tile().rows.begin, facts.first_key);
    if (facts.is_on_edge) [[unlikely]]
      tile::mask_scores<Layout>(scores, problem_, tile(), tile().rows.begin, facts.first_key, scale_);
    uint32_t listed = ~0U;
    if (__any_sync(kAllLanes, header.some_readers() != ~0U)) {
      const int query = problem_.group.quotient(tile().rows.begin + Layout::row());
      listed = header.template listed_by<Layout, Layout::kOwnKeys>(query);
      tile::hide<Layout>(scores, 0, listed);
    }
    lists_keys_ |= listed != 0;
  }

  /// The softmax's vote has shown that the other warp no longer reads its scores from there.
  static FOVEAL_DEVICE void store_weights(const Cells& weights, Buffer buffer) {
#pragma unroll
    for (int i = 0; i < Layout::kOwnKeys; i += 8) {
      const auto pair = [&](int n) { return ptx::pack<kType>(weights[i + 2 * n], weights[i + 2 * n + 1]); };
      ptx::store_shared(buffer.weights().chunk(Layout::row(), Layout::key(i) / 8),
                        uint4{pair(0), pair(1), pair(2), pair(3)});
    }
    ptx::fence_async_proxy();
  }

  FOVEAL_DEVICE void rescale_output(const float (&rescale)[1]) const {
#pragma unroll 1
    for (int first = 0; first < kValueDim / 2; first += Layout::kOwnKeys) {
      Cells sums;
      ptx::load_lanes(sums, cells_ + kOutputCells + first);
      ptx::wait_for_tensor_loads();
      tile::scale_rows<Layout>(sums, rescale);
      ptx::store_lanes(cells_ + kOutputCells + first, sums);
    }
    ptx::wait_for_tensor_stores();
  }

  /// Stores the statistics of the lane's row, and returns what its sums are multiplied by.
  FOVEAL_DEVICE float finish_row() const {
    const int row = tile().rows.begin + Layout::row();
    core::SoftmaxState state = softmax_.state();
    float lists_keys[1] = {lists_keys_ ? 1.0F : 0.0F};
    Layout::spread_maxima(lists_keys);
    const float correction = Softmax::peak_correction(state, scale_);
    state.peak *= scale_;
    tile::note_overflow(problem_, tile(), row, lists_keys[0] != 0, state);
    return correction * tile::finish_row(problem_, partials_, tile(), tile().partial_row, row, state,
                                         (Layout::half() == 0) | !tile().is_whole());
  }

  /// The warp has 32 rows of two runs of columns. They leave 16 rows of a panel at a time.
  FOVEAL_DEVICE void finish_tile() const {
    constexpr int kRunColumns = kProductColumns / 2;
    const float factor = finish_row();
    const SharedAddress staging = Layout::own_lines() + Layout::half() * tile::kStoreStagingBytes;
    await_values();
#pragma unroll 1
    for (int part = 0; part < 4; ++part) {
      const int first_lane = part / 2 * tile::kWarpRows;
      const int first_row = warp_uniform(tile().rows.begin + Layout::row()) + first_lane;
      const int first_column = part % 2 * kProductColumns + Layout::half() * kRunColumns;
      if (__all_sync(kAllLanes, first_row >= tile().rows.end)) break;
      const float factors[2] = {__shfl_sync(kAllLanes, factor, first_lane + tile::fragment_row(0)),
                                __shfl_sync(kAllLanes, factor, first_lane + tile::fragment_row(1))};
      bool needs_repair = false;
#pragma unroll 1
      for (int column = 0; column < kRunColumns; column += tile::kPanelColumns) {
        Cells sums = {};
        if (has_output_) {
          ptx::load_fragments(sums,
                              cells_ + (first_lane << 16) + kOutputCells + part % 2 * kRunColumns + column);
          ptx::wait_for_tensor_loads();
        }
        tile::scale_rows(sums, factors);
        needs_repair |= tile::store_rows<kType, true>(problem_, partials_, tile(), first_row,
                                                      first_column + column, sums, staging);
      }
      tile::fold_and_repair<kType, kRunColumns>(problem_, partials_, tile(), first_row, first_column,
                                                needs_repair);
    }
    Layout::meet();
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  const ptx::TensorAddress cells_;
  tile::RingPosition<Shared<kBlocks>::kSteps> step_;
  typename Shared<kBlocks>::Position position_;
  uint32_t blocks_ = 0;  ///< Of keys, in all tiles so far.
  int tile_ = 0;
  float scale_ = 1;
  Softmax softmax_;
  bool has_output_ = false;
  bool lists_keys_ = false;  ///< Whether the lane's row has listed any of the lane's keys.
};

}  // namespace foveal::cuda::sm100::latent
