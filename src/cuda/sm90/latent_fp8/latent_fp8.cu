// Latent attention with both products in e4m3, for tiles of 64 query rows. docs/kernels/fp8.md explains it.
//
// Each of two consumers holds half of the output's columns. They score the blocks in turn, and each
// multiplies the values of two blocks while the other scores one.
//
//   consumer A   | score 0          | values -1, values 0 | score 2            |
//   consumer B   | values -2, -1    | score 1             | values 0, values 1 |
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/sm90/latent_fp8/column_sums.cuh"
#include "cuda/sm90/latent_fp8/loader.cuh"
#include "cuda/sm90/latent_fp8/scorer.cuh"
#include "cuda/tile/leg_fold.cuh"

namespace foveal::cuda::sm90 {
namespace latent_fp8 {
namespace {

constexpr int kLoaderRegisters = 40;
constexpr int kConsumerRegisters = 232;

class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials), index_(warpgroup_index() - 1) {}

  /// A round's tiles.
  FOVEAL_DEVICE void run() {
#pragma unroll 1
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index, queries_.advance()) {
      const core::Tile& tile = shared().tiles[index];
      ColumnSums sums;
      attend(tile, sums);
      finish(tile, sums);
    }
  }

 private:
  static constexpr int kHalfColumns = kValueDim / 2;

  FOVEAL_DEVICE int own_barrier() const { return kScorers + index_; }

  /// It leaves the last block's buffer to `finish`.
  FOVEAL_DEVICE void attend(const core::Tile& tile, ColumnSums& sums) {
    const int blocks = blocks_of(tile);
    const float scale =
        tile::BlockSoftmax::trusted(problem_.scores.plain_scale(tile.request.index, tile.kv_head));
    int own = (position_.count + index_) % 2;  // The next block that this consumer scores.
    const auto release_queries = [&] {
      if (own >= blocks) shared().queries_free[queries_].arrive_as_warp();
    };
    shared().queries_ready.wait(queries_, "queries ready");
    release_queries();
#pragma unroll 1
    for (int block = 0;; position_.advance()) {
      if ((own <= block + 1) & (own < blocks)) {
        const Scorer scorer(problem_, tile, position_ + (own - block), own_barrier());
        own += 2;
        scorer.run(own == 2, scale, release_queries);
      }
      shared().weights_ready.wait(position_, "weights ready");
      sums.add(position_);
      if (++block == blocks) return;
      shared().keys_free[position_].arrive_as_warp();
    }
  }

  FOVEAL_DEVICE void finish(const core::Tile& tile, ColumnSums& sums) {
    __builtin_assume(!problem_.scores.alibi_slopes.is_tensor());
    // Whoever stores a row's first columns stores its final statistics, as it may go on to repair them.
    const bool writes = (warp_in_group() == 0) & ((index_ == 0) | !tile.is_whole());
    float factors[2] = {};
#pragma unroll 1
    for (int row = lane_index(); row - lane_index() < kRows; row += kWarpSize) {
      factors[0] = factors[1];
      factors[1] = tile::finish_row(problem_, partials_, tile, tile.partial_row, tile.rows.begin + row,
                                    shared().weighings[position_.stage()].states[row], writes);
    }
    shared().keys_free[position_].arrive_as_warp();
    position_.advance();

    bool needs_repair = false;
    if (__all_sync(kAllLanes, tile.is_whole())) {
      needs_repair = sums.store_results(problem_, tile, factors);
    } else {
      sums.store_partials(partials_, tile);
    }
    // From here on a warp has some of the rows, and all of the warpgroup's columns.
    const bool has_more =
        ptx::sync_threads_any(own_barrier(), kWarpgroupSize, needs_repair | tile.leg.is_folded());
    if (!__any_sync(kAllLanes, has_more)) [[likely]]
      return;
    tile::visit_result_type(problem_, [&]<DType kType>() {
      tile::fold_and_repair<kType, kHalfColumns>(problem_, partials_, tile,
                                                 tile.rows.begin + warp_in_group() * tile::kWarpRows,
                                                 index_ * kHalfColumns, true);
    });
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  const int index_;
  Position position_;  ///< Of the next block whose values it multiplies.
  tile::RingPosition<1> queries_;
};

__global__ __launch_bounds__(kBlockThreads,
                             1) void latent_fp8_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                       const __grid_constant__ pipeline::Gathers gathers,
                                                       const __grid_constant__ core::PlanView plan,
                                                       const __grid_constant__ core::Partials partials) {
  if (threadIdx.x == 0) shared().init_barriers();
  ptx::wait_for_previous_kernel();

  // The consumers fill the table, since they have the registers.
  if (warpgroup_index() == 0) {
    ptx::shrink_registers<kLoaderRegisters>();
    Loader loader(problem, gathers);
    shared().tiles.for_each_round<false>(problem, gathers, plan, partials, [&] { loader.run(); });
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer consumer(problem, partials);
    shared().tiles.for_each_round<true>(problem, gathers, plan, partials, [&] { consumer.run(); });
  }
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if ((problem.key_dim != kValueDim && problem.key_dim != kValueDim + kTailBytes) ||
      problem.value_dim != kValueDim)
    return "takes latent rows of 576 or 512, with values of 512";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  return loading_refusal(problem, target);
}

/// An estimate: a tile of one token takes as long, but for the mask.
float shared_key_cost(const core::AttentionProblem& /*problem*/, const core::Target& /*target*/) {
  return 1.1F;
}

core::Tiling tiling(const core::AttentionProblem& /*problem*/, const core::Target& target) {
  return {.tile_rows = kRows,
          .key_block = kKeys,
          .workers = target.processors,
          .item_cost = 3,
          .split_cost = 8,
          .least_piece = 2,
          .invariant_piece = 4096,
          .longest_sum = tile::BlockSoftmax::kLongestSum,
          .takes_even_deals = true};
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  static_assert(sizeof(Shared) <= kSharedLimit);
  launch<latent_fp8_kernel>({static_cast<unsigned>(plan.workers), kBlockThreads, sizeof(Shared)}, target,
                            problem, pipeline::Gathers(problem, plan), plan, partials);
}

}  // namespace
}  // namespace latent_fp8

const core::AttentionKernel kLatentFp8{
    {"sm90/latent_fp8", "Sparse and dense latent attention in FP8: e4m3 queries and rows of 576 or 512",
     DeviceKind::kCuda, 90, 90},
    core::Feature::kE4m3Queries | core::Feature::kE4m3Cache | core::Feature::kLatent |
        core::Feature::kIndices | core::Feature::kSharedLists | core::Feature::kSplitQueries |
        core::kPlannedFeatures,
    latent_fp8::refusal,
    latent_fp8::tiling,
    nullptr,
    latent_fp8::run,
    latent_fp8::shared_key_cost,
    core::kFewKeys + 1};

}  // namespace foveal::cuda::sm90
