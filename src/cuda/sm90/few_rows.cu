// Attention for tiles of 16 or 32 query rows: decoding, and sparse attention with the few heads that tensor
// parallelism leaves. Both products are transposed, so that keys fill wgmma's 64 rows and the queries are its
// N.
//
//   loaders   | read 0 | read 1, expand 0 | read 2, expand 1      | read 3, expand 2      |
//   scorer                                | K Q', softmax, V' P' | K Q', softmax, V' P' |
//
// The loaders run ahead of the scorer into the next tile, as far as the ring allows.
#include <array>
#include <utility>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/sm90/few_rows_loaders.cuh"
#include "cuda/sm90/few_rows_scorer.cuh"

namespace foveal::cuda::sm90 {
namespace few_rows {
namespace {

constexpr int kNarrowRows = 16;
constexpr int kWideRows = 32;
constexpr int kScorerRegisters = 248;
constexpr int kLoaderRegisters = 128;

/// A call takes the first that holds it.
constexpr Sizes kAllSizes[] = {{64, 64, false},   {128, 128, false}, {192, 128, false},
                               {256, 256, false}, {512, 512, true},  {576, 512, true}};

template <class S>
__global__ __launch_bounds__(kBlockThreads,
                             1) void few_rows_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                     const __grid_constant__ core::PlanView plan,
                                                     const __grid_constant__ core::Partials partials,
                                                     const __grid_constant__ pipeline::Gathers gathers,
                                                     bool quantised) {
  auto& shared = dynamic_shared<Shared<S>>();
  if (threadIdx.x == 0) {
    shared.keys_ready.init(S::kTeamWarps * (1 + kWarpSize));
    shared.keys_free.init(kWarpgroupSize / kWarpSize);
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warpgroup_index() == 0) {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<S> scorer(problem, partials);
    shared.tiles.template for_each_round<false>(problem, gathers, plan, partials, [&] { scorer.run(); });
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    Loader<S> loader(problem, gathers, quantised);
    shared.tiles.template for_each_round<true>(problem, gathers, plan, partials, [&] { loader.run(); });
  }
}

/// The index in `kAllSizes`, or -1.
int sizes_of(const core::AttentionProblem& problem) {
  for (int index = 0; const Sizes& sizes : kAllSizes) {
    const bool holds_keys =
        sizes.is_latent ? problem.key_dim == sizes.key_dim : problem.key_dim <= sizes.key_dim;
    if (sizes.is_latent == problem.is_latent && holds_keys && problem.value_dim <= sizes.value_dim)
      return index;
    ++index;
  }
  return -1;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (sizes_of(problem) < 0) return "takes head sizes up to 256, and latent rows of 576 or 512";
  // No other Hopper kernel modifies latent scores.
  const bool is_only_choice = problem.is_latent && (!problem.scores.is_plain() || problem.dropout.enabled() ||
                                                    problem.mask.has_biases());
  if (problem.usual_rows > kWideRows && !is_only_choice) return "takes up to 32 query rows a KV head";
  return loading_refusal(problem, target);
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  // A token's KV heads usually adjoin, so they are best read at the same time.
  const bool heads_fill_card = target.processors % problem.kv_heads <= target.processors / 16;
  const int tile_rows = problem.usual_rows <= kNarrowRows ? kNarrowRows : kWideRows;
  return {.tile_rows = tile_rows,
          .key_block = kKeys,
          .workers = target.processors,
          .item_cost = 1,
          .split_cost = 2,
          .slack_percent = 4,
          .least_piece = problem.is_latent ? 1 : 4,
          .invariant_piece = problem.is_latent && !problem.is_sparse ? 512 : 256,
          .fold_slack_percent = tile_rows == kNarrowRows || !problem.is_latent ? 25 : 0,
          .longest_sum = tile::longest_sum(problem.q.type, kKeys),
          .least_slot_floats = tile_rows * kAllSizes[sizes_of(problem)].value_dim,
          .schedule = heads_fill_card ? Schedule::kPerHead : Schedule::kPersistent,
          .takes_even_deals = true};
}

template <class S>
void run_shape(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
               const core::PlanView& plan, const core::Partials& partials, const core::Target& target) {
  static_assert(S::kStages >= 2 && sizeof(Shared<S>) <= kSharedLimit);
  launch<few_rows_kernel<S>>({static_cast<unsigned>(plan.workers), kBlockThreads, sizeof(Shared<S>)}, target,
                             problem, plan, partials, gathers,
                             gathers.repertoire() != tile::Repertoire::k16Bit);
}

/// Only the latent kernels are long enough to need a shorter one for the usual calls.
template <DType kType, int kRows, Sizes kSizes>
void run_sizes(const core::AttentionProblem& problem, const core::PlanView& plan,
               const core::Partials& partials, const core::Target& target) {
  const pipeline::Gathers gathers(problem, plan);
  using enum tile::Repertoire;
  auto runner = run_shape<Shape<kType, kRows, kSizes, kAll>>;
  if constexpr (kSizes.is_latent) {
    if (gathers.has_one_encoding() && problem.has_plain_scores() && problem.value_dim == kSizes.value_dim) {
      if (gathers.repertoire() == k16Bit) runner = run_shape<Shape<kType, kRows, kSizes, k16Bit>>;
      if (gathers.repertoire() == kUsual) runner = run_shape<Shape<kType, kRows, kSizes, kUsual>>;
    }
  }
  runner(problem, gathers, plan, partials, target);
}

template <DType kType, int kRows, size_t... kIndices>
auto runner_of(int sizes, std::index_sequence<kIndices...> /*unused*/) {
  return std::array{run_sizes<kType, kRows, kAllSizes[kIndices]>...}[sizes];
}

template <DType kType>
auto runner_of(int sizes, int rows) {
  constexpr auto kIndices = std::make_index_sequence<std::size(kAllSizes)>{};
  return rows == kNarrowRows ? runner_of<kType, kNarrowRows>(sizes, kIndices)
                             : runner_of<kType, kWideRows>(sizes, kIndices);
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  const auto runner = problem.q.type == DType::kBFloat16
                          ? runner_of<DType::kBFloat16>(sizes_of(problem), plan.tile_rows)
                          : runner_of<DType::kFloat16>(sizes_of(problem), plan.tile_rows);
  runner(problem, plan, partials, target);
}

}  // namespace
}  // namespace few_rows

const core::AttentionKernel kFewRows{
    {"sm90/few_rows",
     "Up to 32 query rows a KV head: sparse and dense latent rows of 576 or "
     "512 in any format, and head sizes up to 256",
     DeviceKind::kCuda, 90, 90},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kSeparateValues | core::Feature::kLatent |
        core::kLatentFormats | core::kListFeatures | core::kScoreFeatures | core::kMaskFeatures,
    few_rows::refusal,
    few_rows::tiling,
    nullptr,
    few_rows::run};

}  // namespace foveal::cuda::sm90
