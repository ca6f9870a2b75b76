// A consumer warpgroup of the dense kernel: 64 rows of each tile.
//
// A step issues this block's scores and the previous block's weighted values, and takes the softmax under the
// latter. The previous block may belong to the previous job, so the pipeline never drains between jobs.
#pragma once

#include "cuda/sm90/dense/roles.cuh"
#include "cuda/sm90/dense/softmax.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/leg_fold.cuh"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/soft_cap.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType, Shape kShape>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Arguments& arguments, Shared<kShape>& shared, int index)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), index_(index) {}

  FOVEAL_DEVICE void run() {
    Turns::start(index_);
    // Nothing follows a job's steps, since that code would lie past the 64 KB that start warm.
    for (int rows = 0;;) {
      const bool pending = rows > 0;  // Whether the previous job's last weights await their values.
      job_.advance();
      const Job& job = shared_.wait_for_job(job_);
      const int blocks = warp_uniform(job.blocks);
      rows = warp_uniform(job.blocks > 0 ? job.tile.rows.size() - index_ * kConsumerRows : 0);
      const bool active = rows > 0;
      const core::SoftmaxState previous = softmax_.state();
      if (active) {
        open(job);
        step<kShape.block, true>(job, pending, false);
      } else if (pending) {
        drain();
      }
      if (pending) finish(job_ + -1, previous);
      if (blocks == 0) break;

      if (active) {
        continue_job(job, blocks);
      } else {
        sit_out(blocks);
      }
    }
    if constexpr (kShape.cluster > 1) shared_.exchange.wait_until_taken(consumer_warp(), exchanges_);
  }

 private:
  using JobPosition = typename Shared<kShape>::JobPosition;
  using QueryPosition = typename Shared<kShape>::QueryPosition;
  using KeyPosition = typename Shared<kShape>::KeyPosition;
  using ValuePosition = typename Shared<kShape>::ValuePosition;
  using Layout = tile::QuadLayout;
  using Turns = dense::Turns<kShape.consumers>;
  using Note = typename Shared<kShape>::Note;
  static constexpr int kKeySteps = kShape.key_width / 16;
  static constexpr int kRegisterSteps = kShape.register_columns / 16;
  static constexpr int kValueSteps = kShape.block / 16;
  static constexpr bool kIsGeneral = kShape.scores == Scores::kGeneral;
  /// What `finish` has to look at itself.
  static constexpr auto kMasking = kShape.notes_seen_keys() ? core::Masking::kNone
                                   : kIsGeneral             ? core::Masking::kAll
                                                            : core::Masking::kBooleans;
  static constexpr bool kReadsSharedQueries = kRegisterSteps < kKeySteps;

  static FOVEAL_DEVICE int warp_row() { return threadIdx.x / kWarpSize % kConsumerWarps * tile::kWarpRows; }
  static FOVEAL_DEVICE int consumer_warp() { return threadIdx.x / kWarpSize - kConsumerWarps; }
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
  static FOVEAL_DEVICE float scale_of(const Job& job) { return kIsGeneral ? 1 : job.scale; }

  FOVEAL_DEVICE void open(const Job& job) {
    scale_ = scale_of(job);
    wait_for_queries();
#pragma unroll
    for (int i = 0; i < kRegisterSteps; ++i)
      ptx::load_matrices(queries_[i], query_matrix().fragment(warp_row(), i));
  }

  /// The steps after a job's first.
  FOVEAL_DEVICE void continue_job(const Job& job, int blocks) {
    if (!kReadsSharedQueries || blocks == 1) release_queries();
    const bool ends_short = kShape.has_short_step() && index_ < warp_uniform(job.short_consumers);
#pragma unroll 1
    for (int left = blocks - 1; left > int{ends_short}; --left)
      step<kShape.block, false>(job, true, left == 1);
    if constexpr (kShape.has_short_step())
      if (ends_short) step<kShape.short_block(), false>(job, true, true);
  }

  /// Scores a block's first `kKeys`. If nothing is `pending`, the sums become garbage.
  template <int kKeys, bool kOpensJob>
  FOVEAL_DEVICE void step(const Job& job, bool pending, bool ends_job) {
    const ValuePosition previous = value_position() + -1;
    shared_.key_barriers.ready.wait(block_, "keys ready");
    const Note& note = shared_.notes[block_.stage()];
    const bool is_masked = note.facts.is_on_edge;
    if (kOpensJob || ends_job || arguments_.fences_every_step) ptx::fence_async_proxy();
    float scores[kKeys / 2];
    uint2 kept{~0U, ~0U};
    if (kShape.scores == Scores::kMatrix && is_masked) kept = read_matrix(job, note);
    Turns::wait(index_);
    issue_scores(scores);
    issue_values(previous, [&] { Turns::pass(index_); });

    ptx::wgmma_wait<1>();
    ptx::pin(scores);
    if (kReadsSharedQueries && ends_job) release_queries();
    if constexpr (kShape.cluster > 1) shared_.exchange.add_twins(scores, consumer_warp(), exchanges_++);
    if constexpr (kShape.scores == Scores::kCapped) cap(scores, job);
    const int first_key = kIsGeneral ? note.facts.first_key : 0;
    if constexpr (kIsGeneral)
      tile::modify_scores<Layout>(scores, problem_, job.tile, first_row(job.tile), first_key);
    if (is_masked) mask(scores, job, note, kept);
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
    constexpr int kMiddle = core::lesser(kShape.scores_under_values(), kCount);
    softmax_.template exponentiate<0, kMiddle>(scores, scale_);
    if constexpr (kOpensJob) softmax_.template exponentiate<kMiddle, kCount>(scores, scale_);
    if constexpr (kIsGeneral)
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
    const tile::Swizzled<kShape.block> keys = shared_.keys[block_.stage()].tile();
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

  /// The next consumer takes a while to wake up, so `near_end` comes before the last products.
  template <class Action>
  FOVEAL_DEVICE void issue_values(ValuePosition position, const Action& near_end) {
    const tile::Swizzled<kShape.block> values = shared_.values[position.stage()].tile();
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) {
      if (i == kValueSteps - 2) near_end();
      ptx::wgmma_from_registers<kType, ptx::Major::kMN>(sums_, weights_[i], values.row_step(i),
                                                        i > 0 || accumulate_);
    }
    ptx::wgmma_commit();
  }

  template <int kCount>
  FOVEAL_DEVICE void cap(float (&scores)[kCount], const Job& job) const {
    // With wide heads the tensor cores take longer than three special functions a score.
    if constexpr (kShape.value_width > 128) {
      tile::SoftCap::apply(scores, job.cap_factor);
    } else {
      tile::SoftCap::apply_sparingly(scores, job.cap_factor, !problem_.batch_invariant);
    }
  }

  /// A bit for each key of the lane's two rows. Once the scores exist, no registers are left for this.
  FOVEAL_DEVICE uint2 read_matrix(const Job& job, const Note& note) const {
    uint2 kept{};
#pragma unroll 1
    for (int own = 0; own < Layout::kOwnRows; ++own) {
      const int row = first_row(job.tile) + Layout::row(own);
      const uint32_t in_window = row < job.tile.rows.end ? note.keys_of(problem_.group.quotient(row)) : 0;
      kept = {kept.y, tile::keys_kept<Layout, kShape.block / 4>(problem_, job.tile, row, note.facts.first_key,
                                                                in_window)};
    }
    return kept;
  }

  template <int kCount>
  FOVEAL_DEVICE void mask(float (&scores)[kCount], const Job& job, const Note& note, uint2 kept) const {
    if (kIsGeneral && problem_.mask.has_matrix())
      tile::mask_scores<Layout>(scores, problem_, job.tile, first_row(job.tile), note.facts.first_key, 1);
    note.mask(scores, problem_.group, first_row(job.tile), kept);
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
    issue_values(previous, [] {});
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
      __builtin_assume(kIsGeneral || !problem_.scores.alibi_slopes.is_tensor());
      const int query = problem_.group.quotient(row + tile::row_of_lane());
      const bool sees_keys = kShape.notes_seen_keys() && job.sees_keys[query % sizeof(job.sees_keys)] != 0;
      tile::finish_rows<kType, kMasking>(problem_, arguments_.partials, tile, row, state, scale_of(job),
                                         sees_keys, factors, first_column<kShape>());
      tile::scale_rows(sums_, factors);
      const bool needs_repair =
          tile::store_rows<kType>(problem_, arguments_.partials, tile, row, first_column<kShape>(), sums_,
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
    tile::fold_and_repair<kType, kShape.value_panels() * tile::kPanelColumns>(
        problem_, arguments_.partials, tile, first_row(tile), first_column<kShape>(), needs_repair);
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
      Turns::wait(index_);
      Turns::pass(index_);
      shared_.key_barriers.ready.wait(block_, "keys ready");
      shared_.key_barriers.free[block_].arrive_as_warp();
      shared_.value_barriers.ready.wait(value_position(), "values ready");
      shared_.value_barriers.free[value_position()].arrive_as_warp();
    }
  }

  const Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kShape>& shared_;
  const int index_;

  JobPosition job_ = JobPosition{} + -1;
  KeyPosition block_;  ///< The next one to score.
  uint32_t exchanges_ = 0;
  bool accumulate_ = false;
  float scale_ = 1;
  Softmax<kType> softmax_;
  uint32_t queries_[kRegisterSteps][4];
  uint32_t weights_[kValueSteps][4] = {};
  float sums_[kShape.value_width / 2] = {};
};

}  // namespace foveal::cuda::sm90::dense
