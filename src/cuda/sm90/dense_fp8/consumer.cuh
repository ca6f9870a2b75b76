// A consumer warpgroup of the FP8 dense kernel: 64 rows of each tile.
//
// A step adds the previous block's weighted values to fp32 sums, transposes its share of this block's values,
// and turns this block's keys into weights.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/dense/roles.cuh"
#include "cuda/sm90/dense_fp8/value_columns.cuh"
#include "cuda/tile/block_softmax.cuh"
#include "cuda/tile/e4m3_results.cuh"
#include "cuda/tile/exact_scores.cuh"
#include "cuda/tile/leg_fold.cuh"
#include "cuda/tile/row_loader.cuh"
#include "cuda/tile/soft_cap.cuh"

namespace foveal::cuda::sm90::dense_fp8 {

inline constexpr int kColumnStages = 3;

using dense::Job;
using dense::kConsumerRows;
using dense::Shape;

template <Shape kShape>
struct Shared : dense::Shared<kShape> {
  using Columns = ValueColumns<kShape.value_width, kShape.block>;
  static_assert(Columns::kWarps == dense::Shared<kShape>::kWarps);

  /// They need no barrier to be free. A warp fills one only after every warp has filled the one before, and
  /// each has by then finished with the block two before that.
  Columns columns[kColumnStages];
  alignas(1024) uint8_t staging[Columns::kWarps][tile::kStoreStagingBytes];
  tile::BarrierRing<kColumnStages> columns_ready;

  FOVEAL_DEVICE void init_barriers() {
    dense::Shared<kShape>::init_barriers();
    columns_ready.init(Columns::kWarps);
  }
};

template <Shape kShape>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const dense::Arguments& arguments, Shared<kShape>& shared, int index)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), index_(index) {}

  FOVEAL_DEVICE void run() {
    Turns::start(index_);
    shared_.for_each_job([&](const Job& job, auto position) {
      job_ = {position.count};
      shared_.query_barriers[index_].ready.wait(job_, "queries ready");
      if (warp_uniform(job.tile.rows.size()) > index_ * kConsumerRows) {
        attend(job);
      } else {
        sit_out(warp_uniform(job.blocks));
      }
    });
  }

 private:
  using QueryPosition = typename Shared<kShape>::QueryPosition;
  using KeyPosition = typename Shared<kShape>::KeyPosition;
  using ValuePosition = typename Shared<kShape>::ValuePosition;
  using Turns = dense::Turns<2>;
  using ColumnsPosition = tile::RingPosition<kColumnStages>;

  static constexpr bool kIsCapped = kShape.scores == dense::Scores::kCapped;
  /// The tensor cores' sums are short, so a score is added up from parts of at most so many columns.
  static constexpr int kScoreColumns = core::lesser(kShape.key_width, 128);
  static constexpr int kScoreParts = kShape.key_width / kScoreColumns;
  /// The weighted values come in parts of so many columns, for lack of registers.
  static constexpr int kValueColumns = kShape.value_width == 128 ? 128 : 64;
  static constexpr int kValueParts = kShape.value_width / kValueColumns;
  static constexpr int kValueSteps = kShape.block / tile::kE4m3StepKeys;
  static_assert(kShape.consumers == 2 && kScoreParts <= 2);

  using Scores = float[kShape.block / 2];
  using ValuePart = float[kValueColumns / 2];

  struct Rows {
    tile::BlockSoftmax softmax;
    uint32_t weights[kValueSteps][4];  ///< Of the last block scored.
    float rescale[2];                  ///< Of the sums, as that block joins them.
    float sums[kShape.value_width / 2] = {};
  };

  FOVEAL_DEVICE int warp_row() const {
    return index_ * kConsumerRows +
           fresh_thread_index() / kWarpSize % dense::kConsumerWarps * tile::kWarpRows;
  }
  /// Two laps on, so that the first block has one before it, which is ready.
  FOVEAL_DEVICE ColumnsPosition previous_columns() const { return {block_.count + 2 * kColumnStages - 1}; }
  FOVEAL_DEVICE void wait_for_previous_columns() const {
    shared_.columns_ready.wait(previous_columns(), "columns ready");
  }
  FOVEAL_DEVICE void release_queries() const { shared_.query_barriers[index_].free[job_].arrive_as_warp(); }

  FOVEAL_DEVICE void attend(const Job& job) {
    Rows rows;
    const int blocks = warp_uniform(job.blocks);
    step<true>(job, rows, true);
#pragma unroll 1
    for (int left = blocks - 1; left > 0; --left) step<false>(job, rows, left == 1);
    release_queries();
    wait_for_previous_columns();
    ValuePart parts[2];
    add_values(rows, parts, [] { ptx::wgmma_wait<0>(); });
    finish(job, rows);
  }

  template <bool kOpensJob>
  FOVEAL_DEVICE void step(const Job& job, Rows& rows, bool may_be_copied) {
    // Wide heads have no registers for scores and values at once.
    constexpr bool kSharesRegisters = kScoreParts > 1 && !kOpensJob;
    Scores scores[2];
    const auto issue_first_scores = [&] {
      shared_.key_barriers.ready.wait(block_, "keys ready");
      if (may_be_copied || arguments_.fences_every_step) ptx::fence_async_proxy();
      issue_scores(scores[0], 0, kSharesRegisters);
      if constexpr (!kOpensJob) ptx::wgmma_wait<1>();
    };
    wait_for_previous_columns();
    if constexpr (kOpensJob) {
      issue_first_scores();
    } else if constexpr (kSharesRegisters) {
      add_values(rows, scores, issue_first_scores);
    } else {
      ValuePart parts[2];
      add_values(rows, parts, issue_first_scores);
    }
    if constexpr (kScoreParts > 1) issue_scores(scores[1], 1, kSharesRegisters);
    transpose_values();
    const bool is_masked = shared_.notes[block_.stage()].facts.is_on_edge;

    ptx::wgmma_wait<0>();
    ptx::pin(scores[0]);
    if constexpr (kScoreParts > 1) tile::add_part(scores[0], scores[1]);
    modify(scores[0], job, __any_sync(kAllLanes, is_masked));
    shared_.key_barriers.free[block_].arrive_as_warp();
    weigh(scores[0], job, rows);
    block_.advance();
  }

  FOVEAL_DEVICE void modify(Scores& scores, const Job& job, bool is_masked) const {
    const auto& note = shared_.notes[block_.stage()];
    int first_row = 0;
    if (is_masked) {
      first_row = job.tile.rows.begin + warp_row();
      score_short_rows_again(scores, job.tile, first_row);
    }
    if constexpr (kIsCapped)
      tile::SoftCap::apply_sparingly(scores, job.cap_factor, !problem_.batch_invariant);
    if (is_masked) note.mask(scores, problem_.group, first_row);
  }

  FOVEAL_DEVICE void score_short_rows_again(Scores& scores, const core::Tile& tile, int first_row) const {
    const auto& note = shared_.notes[block_.stage()];
    uint2 doubtful{};
#pragma unroll 1
    for (int own = 0; own < tile::QuadLayout::kOwnRows; ++own) {
      const int row = first_row + tile::QuadLayout::row(own);
      const int query = problem_.group.quotient(row);
      const bool has_few = problem_.mask.window.between(tile.request, query, query).size() <= core::kFewKeys;
      doubtful = {doubtful.y, has_few & (row < tile.rows.end) ? note.keys_of(query) : 0};
    }
    const auto queries = shared_.queries[job_.stage()][index_].tile();
    const auto keys = shared_.keys[block_.stage()].tile();
    tile::score_exactly<kShape.key_width / tile::kStepBytes>(
        scores, doubtful, [&](int step) { return queries.fragment(warp_row() % kConsumerRows, step); },
        [&](int first, int step) { return keys.fragment(first, step); });
  }

  /// The consumers take turns at the exponentials, which keeps one's products under the other's softmax.
  /// ptxas moves arithmetic across barriers, so the scale is read after the first, and a weight leads to the
  /// second.
  FOVEAL_DEVICE void weigh(Scores& scores, const Job& job, Rows& rows) const {
    const float2 tops = tile::BlockSoftmax::tops_of(scores);
    Turns::wait(index_);
    // Under a cap `lse` stays small, so it bears less of the products' error.
    constexpr float kCappedMargin = 16;
    const float scale =
        tile::BlockSoftmax::trusted(job.scale, kIsCapped ? kCappedMargin * job.cap_factor : 1);
    rows.softmax.update(scores, tops, scale, rows.rescale);
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) tile::pack_e4m3_weights(rows.weights[i], scores, i);
    Turns::pass(index_ + static_cast<int>(rows.weights[kValueSteps - 1][0] * tile::hidden_zero()));
  }

  FOVEAL_DEVICE void issue_scores(Scores& scores, int part, bool is_reused) const {
    constexpr int kSteps = kScoreColumns / tile::kStepBytes;
    const auto queries = shared_.queries[job_.stage()][index_].tile();
    const auto keys = shared_.keys[block_.stage()].tile();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = part * kSteps; i < (part + 1) * kSteps; ++i)
      ptx::wgmma<DType::kFloat8E4m3>(scores, queries.column_step(i), keys.column_step(i),
                                     i % kSteps > 0 || (is_reused && tile::in_same_registers()));
    ptx::wgmma_commit();
  }

  FOVEAL_DEVICE void issue_values(ValuePart& values, const Rows& rows, int part) const {
    const auto& columns = shared_.columns[previous_columns().stage()];
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) {
      ptx::wgmma_from_registers<DType::kFloat8E4m3>(values, rows.weights[i],
                                                    columns.operand(part * kValueColumns, i),
                                                    i > 0 || (part >= 2 && tile::in_same_registers()));
    }
    ptx::wgmma_commit();
  }

  /// Of the previous block. `wait_for_last_part` may issue another product before it waits.
  template <class Wait>
  FOVEAL_DEVICE void add_values(Rows& rows, ValuePart (&parts)[2], const Wait& wait_for_last_part) const {
    issue_values(parts[0], rows, 0);
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) {
      if (part + 1 < kValueParts) {
        issue_values(parts[(part + 1) % 2], rows, part + 1);
        ptx::wgmma_wait<1>();
      } else {
        wait_for_last_part();
      }
      add_part(rows, parts[part % 2], part);
    }
  }

  static FOVEAL_DEVICE void add_part(Rows& rows, ValuePart& values, int part) {
    ptx::pin(values);
#pragma unroll
    for (int i = 0; i < kValueColumns / 2; ++i) {
      float& sum = rows.sums[part * kValueColumns / 2 + i];
      sum = fmaf(sum, rows.rescale[tile::half_of(i)], values[i]);
    }
    ptx::pin(rows.sums);
  }

  FOVEAL_DEVICE void transpose_values() const {
    const ValuePosition values{block_.count};
    const ColumnsPosition columns{block_.count};
    shared_.value_barriers.ready.wait(values, "values ready");
    shared_.columns[columns.stage()].fill(shared_.values[values.stage()].tile(), fresh_thread_index());
    ptx::fence_async_proxy();
    shared_.value_barriers.free[values].arrive_as_warp();
    shared_.columns_ready[columns].arrive_as_warp();
  }

  FOVEAL_DEVICE void finish(const Job& job, Rows& rows) const {
    const core::Tile& tile = job.tile;
    const int row = tile.rows.begin + warp_row();
    if (__any_sync(kAllLanes, row >= tile.rows.end)) return;
    const float factor =
        tile::finish_row(problem_, arguments_.partials, tile, tile.partial_row, row + tile::row_of_lane(),
                         rows.softmax.state(), lane_index() % 4 < 2);
    tile::scale_rows(rows.sums, {__shfl_sync(kAllLanes, factor, 0, 2), __shfl_sync(kAllLanes, factor, 1, 2)});
    tile::visit_result_type(problem_, [&]<DType kType>() {
      const SharedAddress staging = shared_address(shared_.staging[warp_row() / tile::kWarpRows]);
      const bool needs_repair =
          tile::store_rows<kType>(problem_, arguments_.partials, tile, row, 0, rows.sums, staging);
      tile::fold_and_repair<kType, kShape.value_width>(problem_, arguments_.partials, tile, row, 0,
                                                       needs_repair);
    });
  }

  /// A job whose rows end before this warpgroup's: it only transposes.
  FOVEAL_DEVICE void sit_out(int blocks) {
    release_queries();
#pragma unroll 1
    for (int left = blocks; left > 0; --left, block_.advance()) {
      shared_.key_barriers.ready.wait(block_, "keys ready");
      shared_.key_barriers.free[block_].arrive_as_warp();
      wait_for_previous_columns();
      transpose_values();
      Turns::wait(index_);
      Turns::pass(index_);
    }
  }

  const dense::Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kShape>& shared_;
  const int index_;
  QueryPosition job_;
  KeyPosition block_;  ///< The next one to score.
};

}  // namespace foveal::cuda::sm90::dense_fp8
