// Attention for tiles of 16 or 32 query rows: decoding, and sparse attention with the few heads that tensor
// parallelism leaves. Both products are transposed, so that keys fill wgmma's 64 rows and the queries are its
// N.
//
//   loaders   | read 0 | read 1, expand 0 | read 2, expand 1      | read 3, expand 2      |
//   scorer                                | K Q', softmax, V' P' | K Q', softmax, V' P' |
//
// The loaders run ahead of the scorer into the next tile, as far as the ring allows.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/sm90/few_rows_ending.cuh"
#include "cuda/sm90/few_rows_loaders.cuh"
#include "cuda/sm90/few_rows_variants.cuh"

namespace foveal::cuda::sm90 {
namespace few_rows {
namespace {

using enum DType;
using enum tile::Repertoire;
using core::Masking::kNone, core::Masking::kWindow, core::Masking::kBooleans;

constexpr bool kAnyScores = true;

/// The usual calls get kernels that are short enough to start warm.
constexpr Variant kVariants[] = {
    {kFloat8E4m3, k64, k16Bit, kWindow},
    {kFloat8E4m3, k64},
    {kFloat8E4m3, k128, k16Bit, kWindow},
    {kFloat8E4m3, k128},
    {kFloat8E4m3, k256, k16Bit, kWindow},
    {kFloat8E4m3, k256, k16Bit, kWindow, kAnyScores},
    {kFloat8E4m3, k256},
    {kFloat8E4m3, k576, k16Bit, kWindow},
    {kBFloat16, k64, k16Bit, kWindow},
    {kBFloat16, k64},
    {kBFloat16, k128, k16Bit, kWindow},
    {kBFloat16, k128, k16Bit, kBooleans},
    {kBFloat16, k128, k16Bit, kWindow, kAnyScores},
    {kBFloat16, k128},
    {kBFloat16, k192, k16Bit, kWindow},
    {kBFloat16, k192},
    {kBFloat16, k256, k16Bit, kWindow},
    {kBFloat16, k256, k16Bit, kBooleans},
    {kBFloat16, k256, k16Bit, kWindow, kAnyScores},
    {kBFloat16, k256},
    {kBFloat16, k512, k16Bit, kWindow},
    {kBFloat16, k512, kUsualFormat, kNone},
    {kBFloat16, k512, kAll},
    {kBFloat16, k576, k16Bit, kWindow},
    {kBFloat16, k576, kUsualFormat, kNone},
    {kBFloat16, k576, kAll},
    {kFloat16, k64},
    {kFloat16, k128, k16Bit, kWindow},
    {kFloat16, k128},
    {kFloat16, k192},
    {kFloat16, k256},
    {kFloat16, k512, kAll},
    {kFloat16, k576, k16Bit, kWindow},
    {kFloat16, k576, kAll},
};

template <class S>
__global__ __launch_bounds__(S::kThreads, S::kResidents) void few_rows_kernel(
    const __grid_constant__ core::AttentionProblem problem, const __grid_constant__ core::PlanView plan,
    const __grid_constant__ core::Partials partials, const __grid_constant__ pipeline::Gathers gathers) {
  auto& tiles = shared<S>().tiles;
  if (threadIdx.x == 0) shared<S>().init();
  ptx::wait_for_previous_kernel();

  if (warpgroup_index() == 0) {
    ptx::grow_registers<S::kScorerRegisters>();
    __builtin_assume(!S::kIsUsual || !problem.scores.alibi_slopes.is_tensor());
    Scorer<S> scorer(problem);
    Ending<S> ending(problem, partials);
    tiles.template for_each_round<false>(problem, gathers, plan, partials, [&] {
      for (int index = 0; index < warp_uniform(tiles.size()); ++index) {
        typename S::Sums sums = {};
        const RowTotal total = scorer.add_tile(index, sums);
        ending.finish(tiles[index], total, sums);
      }
      ending.repair_round();
    });
  } else {
    ptx::shrink_registers<S::kLoaderRegisters>();
    Loader<S> loader(problem, gathers);
    tiles.template for_each_round<true>(problem, gathers, plan, partials, [&] { loader.run(); });
  }
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (const char* const reason = query_refusal(problem)) return reason;
  if (find_variant(kVariants, problem) == nullptr)
    return "takes head sizes up to 256, and latent rows of 576 or 512";
  // No other Hopper kernel modifies latent scores, or takes bounds on every kind of row.
  const bool is_only_choice =
      problem.is_latent &&
      (!problem.scores.is_plain() || problem.dropout.enabled() || problem.mask.has_biases() ||
       (problem.needs_bounds() && kLatent.refusal(problem, target) != nullptr));
  if (problem.usual_rows > kWideRows && !is_only_choice) return "takes up to 32 query rows a KV head";
  return loading_refusal(problem, target);
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const Variant& variant = *find_variant(kVariants, problem);
  const int workers = target.processors * (has_twins(variant, false) ? 2 : 1);
  // A token's KV heads usually adjoin, so they are best read at the same time.
  const bool heads_fill_card = workers % problem.kv_heads <= workers / 16;
  const int tile_rows = problem.usual_rows <= kNarrowRows ? kNarrowRows : most_rows(variant);
  return {.tile_rows = tile_rows,
          .key_block = kKeys,
          .workers = workers,
          .item_cost = problem.is_latent || tile_rows == kNarrowRows ? 1 : 2,
          .split_cost = 2,
          .cut_cost = 1,
          .slack_percent = 4,
          .least_piece = problem.is_latent ? 1 : 4,
          .invariant_piece = problem.is_latent && !problem.is_sparse ? 512 : 256,
          .fold_slack_percent = tile_rows == kNarrowRows || !problem.is_latent ? 25 : 0,
          .longest_sum = tile::longest_sum(problem.q.type, kKeys),
          .schedule = heads_fill_card ? Schedule::kPerHead : Schedule::kPersistent,
          .takes_even_deals = true};
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  visit_shape<kVariants, false>(problem, plan.tile_rows, [&]<class S>() {
    launch<few_rows_kernel<S>>({static_cast<unsigned>(plan.workers), S::kThreads, sizeof(Shared<S>)}, target,
                               problem, plan, partials, pipeline::Gathers(problem, plan));
  });
}

}  // namespace
}  // namespace few_rows

const core::AttentionKernel kFewRows{{"sm90/few_rows",
                                      "Up to 32 query rows a KV head: sparse and dense latent rows of 576 or "
                                      "512 in any format, and head sizes up to 256",
                                      DeviceKind::kCuda, 90, 90},
                                     few_rows::kFeatures,
                                     few_rows::refusal,
                                     few_rows::tiling,
                                     nullptr,
                                     few_rows::run};

}  // namespace foveal::cuda::sm90
