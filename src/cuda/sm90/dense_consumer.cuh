// A consumer warpgroup of the dense kernel: 64 rows of each tile.
//
// A step issues this block's scores and the previous block's weighted values, and takes the softmax under the
// latter. The previous block may belong to the previous job, so the pipeline never drains between jobs.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/dense_pipeline.cuh"
#include "cuda/sm90/dense_softmax.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/leg_fold.cuh"
#include "cuda/tile/mask.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType, class Shape, bool kPlain>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Arguments& arguments, Shared<kType, Shape>& shared, int index)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), index_(index) {}

  FOVEAL_DEVICE void run() {
    __builtin_assume(!problem_.is_sparse);
    if (index_ == Shape::kConsumers - 1) pass_turn();
    bool pending = false;  // Whether the previous job's last weights await their values.
    for (;; job_.advance()) {
      const Job& job = shared_.wait_for_job(job_);
      const int blocks = warp_uniform(job.blocks);
      const bool active = blocks > 0 && warp_uniform(job.tile.rows.size()) > index_ * kConsumerRows;
      const core::SoftmaxState previous = softmax_.state();
      if (active) {
        open(job);
        step<Shape::kBlock, true>(job, pending, false);
      } else if (pending) {
        drain();
      }
      if (pending) finish(job_ + -1, previous);
      if (blocks == 0) return;

      if (active) {
        continue_job(job, blocks);
      } else {
        sit_out(blocks);
      }
      pending = active;
    }
  }

 private:
  using Layout = tile::QuadLayout;
  using Note = BlockNote<Shape::kBlock>;
  using JobPosition = typename Shared<kType, Shape>::JobPosition;
  using QueryPosition = typename Shared<kType, Shape>::QueryPosition;
  using KeyPosition = typename Shared<kType, Shape>::KeyPosition;
  using ValuePosition = typename Shared<kType, Shape>::ValuePosition;
  static constexpr int kKeySteps = Shape::kKeyWidth / 16;
  static constexpr int kRegisterSteps = Shape::kRegisterPanels * tile::kPanelColumns / 16;
  static constexpr int kValueSteps = Shape::kBlock / 16;
  /// The others lack the registers, or would gain too little for the code.
  static constexpr bool kHasShortStep = kPlain && Shape::kValueWidth <= 128;
  /// Whether the values are done halfway through the softmax. Its other half then hides the weights' packing.
  static constexpr bool kValuesEndMidway = kPlain && Shape::kKeyWidth == 128;

  /// The warpgroups take turns at the tensor cores, so that one's softmax runs under another's products.
  FOVEAL_DEVICE void wait_for_turn() const { ptx::sync_threads(1 + index_, 2 * kWarpgroupSize); }
  FOVEAL_DEVICE void pass_turn() const {
    ptx::arrive_threads(index_ + 1 < Shape::kConsumers ? 2 + index_ : 1, 2 * kWarpgroupSize);
  }

  static FOVEAL_DEVICE int warp_row() { return threadIdx.x / kWarpSize % kConsumerWarps * tile::kWarpRows; }
  FOVEAL_DEVICE int first_row(const core::Tile& tile) const {
    return tile.rows.begin + index_ * kConsumerRows + warp_row();
  }

  FOVEAL_DEVICE QueryPosition query_position() const { return {job_.count}; }
  FOVEAL_DEVICE ValuePosition value_position() const { return {block_.count}; }

  FOVEAL_DEVICE tile::Swizzled<kConsumerRows> query_matrix() const {
    return shared_.queries[query_position().stage()][index_].tile();
  }
  FOVEAL_DEVICE void wait_for_queries() const {
    shared_.query_barriers[index_].ready.wait(query_position(), "queries ready");
  }
  FOVEAL_DEVICE void release_queries() const {
    shared_.query_barriers[index_].free[query_position()].arrive_as_warp();
  }

  /// General scores are scaled as they are modified.
  static FOVEAL_DEVICE float scale_of(const Job& job) { return kPlain ? job.scale : 1; }

  FOVEAL_DEVICE void open(const Job& job) {
    scale_ = scale_of(job);
    wait_for_queries();
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i)
      ptx::load_matrices(queries_[i], query_matrix().fragment(warp_row(), i));
  }

  /// The steps after a job's first.
  FOVEAL_DEVICE void continue_job(const Job& job, int blocks) {
    if (!Shape::kReadsSharedQueries || blocks == 1) release_queries();
    const bool ends_short = kHasShortStep && index_ < warp_uniform(job.short_consumers);
#pragma unroll 1
    for (int left = blocks - 1; left > int{ends_short}; --left)
      step<Shape::kBlock, false>(job, true, left == 1);
    if (ends_short) step<Shape::kShortBlock, false>(job, true, true);
  }

  /// Scores a block's first `kKeys`. If nothing is `pending`, the sums become garbage.
  template <int kKeys, bool kOpensJob>
  FOVEAL_DEVICE void step(const Job& job, bool pending, bool ends_job) {
    const ValuePosition previous = value_position() + -1;
    shared_.key_barriers.ready.wait(block_, "keys ready");
    const Note& note = shared_.note(block_.count);
    const bool is_masked = note.facts.is_on_edge;
    if (kOpensJob || ends_job || arguments_.fences_every_step) ptx::fence_async_proxy();
    float scores[kKeys / 2];
    wait_for_turn();
    issue_scores(scores);
    issue_values(previous);
    pass_turn();

    ptx::wgmma_wait<1>();
    ptx::pin(scores);
    if (Shape::kReadsSharedQueries && ends_job) release_queries();
    const int first_key = kPlain ? 0 : note.facts.first_key;
    if constexpr (!kPlain)
      tile::modify_scores<Layout>(scores, problem_, job.tile, first_row(job.tile), first_key);
    if (is_masked) mask(scores, job, note);
    shared_.key_barriers.free[block_].arrive_as_warp();
    float rescale[2];
    bool outgrown = false;
    if constexpr (kOpensJob) {
      softmax_.restart(scores, scale_);
    } else {
      outgrown = softmax_.prepare(scores, scale_, rescale);
    }
    constexpr int kCount = kKeys / 2;
    // Every kind of step sums the same keys together, so a row's bits don't depend on its tile.
    constexpr int kMiddle = kValuesEndMidway ? Shape::kBlock / 4 : kCount;
    softmax_.template exponentiate<0, kMiddle>(scores, scale_);
    if constexpr (kOpensJob) softmax_.template exponentiate<kMiddle, kCount>(scores, scale_);
    if constexpr (!kPlain)
      tile::drop_weights<Layout>(scores, problem_, job.tile, first_row(job.tile), first_key);
    ptx::pin(scores);

    // For the next step. Here, its loop also keeps ptxas from moving the wait below above the softmax.
    shared_.value_barriers.ready.wait(value_position(), "values ready");
    ptx::wgmma_wait<0>();
    ptx::pin(sums_);
    if (pending) shared_.value_barriers.free[previous].arrive_as_warp();
    if (outgrown) tile::scale_rows(sums_, rescale);
    if constexpr (!kOpensJob) softmax_.template exponentiate<kMiddle, kCount>(scores, scale_);
    pack_weights(scores);
    accumulate_ = !kOpensJob;
    block_.advance();
  }

  template <int kCount>
  FOVEAL_DEVICE void issue_scores(float (&scores)[kCount]) {
    const tile::Swizzled<Shape::kBlock> keys = shared_.keys[block_.stage()].tile();
    ptx::pin(sums_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      if (i < kRegisterSteps) {
        ptx::wgmma_from_registers<kType>(scores, queries_[i], keys.column_step(i), i > 0);
      } else {
        ptx::wgmma<kType>(scores, query_matrix().column_step(i), keys.column_step(i), i > 0);
      }
    }
    ptx::wgmma_commit();
  }

  FOVEAL_DEVICE void issue_values(ValuePosition position) {
    const tile::Swizzled<Shape::kBlock> values = shared_.values[position.stage()].tile();
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) {
      ptx::wgmma_from_registers<kType, ptx::Major::kMN>(sums_, weights_[i], values.row_step(i),
                                                        i > 0 || accumulate_);
    }
    ptx::wgmma_commit();
  }

  template <int kCount>
  FOVEAL_DEVICE void mask(float (&scores)[kCount], const Job& job, const Note& note) {
    if (!kPlain && problem_.mask.has_tensors())
      tile::mask_scores<Layout>(scores, problem_, job.tile, first_row(job.tile), note.facts.first_key, 1);
    uint32_t present = tile::keys_in<Layout>(note.keys);
    if (note.facts.mark != 0) [[unlikely]]
      present &= Layout::keys_listed<kCount / 2, 1>(note.readers, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int later = problem_.group.quotient(first_row(job.tile) + Layout::row(half)) - job.first_query;
      const uint32_t visible = tile::keys_in<Layout>({note.window.begin + later, note.window.end + later});
      tile::hide<Layout>(scores, half, visible & present);
    }
  }

  template <int kCount>
  FOVEAL_DEVICE void pack_weights(const float (&scores)[kCount]) {
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) {
      if (i < kCount / 8) {
        tile::pack_fragment<kType>(weights_[i], scores, i);
      } else {
        for (uint32_t& pair : weights_[i]) pair = 0;
      }
    }
  }

  /// The last product of a job after which this warpgroup has nothing to score.
  FOVEAL_DEVICE void drain() {
    const ValuePosition previous = value_position() + -1;
    ptx::fence_async_proxy();
    ptx::pin(sums_);
    ptx::wgmma_fence();
    issue_values(previous);
    ptx::wgmma_wait<0>();
    ptx::pin(sums_);
    shared_.value_barriers.free[previous].arrive_as_warp();
  }

  /// Rows leave through the warp's share of the first query panel, which is in registers by now.
  FOVEAL_DEVICE void finish(JobPosition position, const core::SoftmaxState& state) {
    const Job& job = shared_.jobs[position.stage()];
    const core::Tile& tile = job.tile;
    const int row = first_row(tile);
    if (warp_uniform(row < tile.rows.end)) {
      float factors[2];
      tile::finish_rows<kType, Shape::kMasking>(problem_, arguments_.partials, tile, row, state,
                                                scale_of(job), false, factors);
      tile::scale_rows(sums_, factors);
      const bool needs_repair = tile::store_rows<kType>(problem_, arguments_.partials, tile, row, 0, sums_,
                                                        query_matrix().line(warp_row(), 0));
      if (__any_sync(kAllLanes, needs_repair | tile.leg.is_folded())) [[unlikely]]
        fold_and_repair(tile, needs_repair);
    }
    shared_.job_barriers.free[position].arrive_as_warp();
  }

  /// Its calls need registers: the sums are spent, and the softmax waits where the rows have left through.
  FOVEAL_DEVICE void fold_and_repair(const core::Tile& tile, bool needs_repair) {
    const SharedAddress parked = query_matrix().line(warp_row(), 0) + lane_index() * sizeof(softmax_);
    __syncwarp();
    ptx::store_shared(parked, softmax_);
    tile::fold_and_repair<kType, Shape::kValueWidth>(problem_, arguments_.partials, tile, first_row(tile), 0,
                                                     needs_repair);
    softmax_ = ptx::load_shared<decltype(softmax_)>(parked);
    tile::fill(sums_, 0);
    accumulate_ = false;
  }

  /// A job whose rows end before this warpgroup's: it only keeps the others moving.
  FOVEAL_DEVICE void sit_out(int blocks) {
    wait_for_queries();
    release_queries();
    shared_.job_barriers.free[job_].arrive_as_warp();
#pragma unroll 1
    for (int left = blocks; left > 0; --left, block_.advance()) {
      wait_for_turn();
      pass_turn();
      shared_.key_barriers.ready.wait(block_, "keys ready");
      shared_.key_barriers.free[block_].arrive_as_warp();
      shared_.value_barriers.ready.wait(value_position(), "values ready");
      shared_.value_barriers.free[value_position()].arrive_as_warp();
    }
  }

  const Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kType, Shape>& shared_;
  const int index_;

  JobPosition job_;
  KeyPosition block_;  ///< The next one to score.
  bool accumulate_ = false;
  float scale_ = 1;
  Softmax<kType> softmax_;
  uint32_t queries_[kRegisterSteps][4];
  uint32_t weights_[kValueSteps][4] = {};
  float sums_[Shape::kValueWidth / 2] = {};
};

}  // namespace foveal::cuda::sm90::dense
