// Latent attention, sparse or dense, for tiles of 64 query rows.
//
// One warpgroup (the scorer) keeps the queries in registers, which leaves shared memory to four buffers of 48
// keys. Two more (the accumulators) each hold half of the 64 x 512 output, and refill a buffer as they finish
// with it.
//
//   tensor cores   | scores 1         | values 0            | scores 2         |
//   scorer         | issue            | softmax 1, expand 2 | issue            |
//   accumulators   | load 3, expand 2 | load 3, find rows   | load 4, expand 3 |
//
// A tile's queries travel through the same ring, in two buffers ahead of its keys, so they load under the
// previous tile's tail. That tile's output leaves through the second of them.
#include <algorithm>
#include <array>
#include <utility>

#include "cuda/backend.h"
#include "cuda/cluster_room.cuh"
#include "cuda/sm90/latent_loader.cuh"
#include "cuda/sm90/latent_pair_loader.cuh"
#include "cuda/sm90/latent_scorer.cuh"
#include "cuda/tile/leg_fold.cuh"

namespace foveal::cuda::sm90 {
namespace latent {
namespace {

// wgmma operands can't use the first 24 registers or the last 4. That leaves the scorer its queries' first
// 512 columns and the scores of 48 keys, and an accumulator its half of the output.
constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;

template <class S>
class Accumulator {
 public:
  FOVEAL_DEVICE Accumulator(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                            const core::Partials& partials)
      : problem_(problem), gathers_(gathers), partials_(partials), half_(warpgroup_index() - 1) {}

  FOVEAL_DEVICE void run() {
    std::conditional_t<S::kIsPaired, PairLoader<S>, Loader<S>> loader(problem_, gathers_);
    Sums sums = {};
    position_.advance(-kStages);
    // The first lap only fills the ring.
    for (int unfilled = kStages;; position_.advance(), unfilled = max(unfilled - 1, 0)) {
      if (unfilled == 0) ptx::sync_threads(handover(position_), kBlockThreads);
      const float2 factors = own_factors();
      const bool has_keys = (unfilled == 0) & (shared().header(position_).facts.mark == 0);
      const bool is_outgrown = __any_sync(kAllLanes, (factors.x != 1) | (factors.y != 1));
      const bool multiplies = __any_sync(kAllLanes, has_keys);
      if (multiplies) {
        if (is_outgrown) tile::scale_rows(sums, {factors.x, factors.y});
        issue_values(sums);
      }
      loader.finish_previous(position_ + kStages);
      ptx::wgmma_wait();
      ptx::pin(sums);
      if (!multiplies & (unfilled == 0)) {
        const pipeline::BlockFacts& facts = shared().header(position_).facts;
        const int tiles_done = warp_uniform<int>(facts.mark);
        const bool ends_round = __any_sync(kAllLanes, facts.is_last & (tiles_done != kNoProduct));
        if (tiles_done != kNoProduct) finish(shared().tiles[tiles_done - 1], sums);
        if (ends_round) break;
      }
      ptx::sync_threads(kLoaders, kLoaderThreads);
      loader.start(position_ + kStages);
    }
    position_.advance();
    end_round();
  }

 private:
  using Sums = float[kHalfColumns / 2];

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }

  /// Here no registers are taken.
  FOVEAL_DEVICE void end_round() const {
    const int size = warp_uniform(shared().tiles.size());
    __syncwarp();
    const bool needs_repair = shared().needs_repair;
#pragma unroll 1
    for (int index = __any_sync(kAllLanes, needs_repair) ? 0 : size - 1; index < size; ++index) {
      const core::Tile& tile = shared().tiles[index];
      tile::fold_and_repair<S::kType, kHalfColumns>(problem_, partials_, tile,
                                                    tile.rows.begin + first_row_of_warp(),
                                                    half_ * kHalfColumns, needs_repair);
    }
  }

  FOVEAL_DEVICE float2 own_factors() const {
    return reinterpret_cast<const float2*>(
        shared().factors[position_.stage()])[threadIdx.x % kWarpgroupSize / 4];
  }

  FOVEAL_DEVICE void issue_values(Sums& sums) const {
    const auto values = shared().keys(position_).from_panel(half_ * kHalfColumns / tile::kPanelColumns);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma<S::kType, ptx::Major::kK, ptx::Major::kMN>(
          sums, shared().weights(position_).column_step(step), values.row_step(step));
    }
    ptx::wgmma_commit();
  }

  FOVEAL_DEVICE void finish(const core::Tile& tile, Sums& sums) const {
    const float2 factors = own_factors();
    tile::scale_rows(sums, {factors.x, factors.y});
    ptx::pin(sums);
    const SharedAddress staging =
        shared().keys(position_).base + threadIdx.x / kWarpSize * tile::kStoreStagingBytes;
    if (tile::store_rows<S::kType>(problem_, partials_, tile, tile.rows.begin + first_row_of_warp(),
                                   half_ * kHalfColumns, sums, staging))
      shared().needs_repair = true;
    ptx::pin(sums);
    tile::fill(sums, 0);
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const core::Partials& partials_;
  int half_;
  Position position_;
};

template <class S>
__global__ __launch_bounds__(kBlockThreads,
                             1) void latent_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                   const __grid_constant__ pipeline::Gathers gathers,
                                                   const __grid_constant__ core::PlanView plan,
                                                   const __grid_constant__ core::Partials partials) {
  auto& shared = dynamic_shared<Shared<S>>();
  if (threadIdx.x == 0) {
    shared.keys_ready.init(kLoaderWarps + kLoaderThreads);
    Partner<S>::init();
    shared.needs_repair = false;
  }
  ptx::wait_for_previous_kernel();

  if (warpgroup_index() == 0) {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<S> scorer(problem, partials);
    shared.tiles.template for_each_round<false>(problem, gathers, plan, partials, [&] {
      Partner<S>::meet();
      scorer.run();
    });
  } else {
    ptx::shrink_registers<kAccumulatorRegisters>();
    Accumulator<S> accumulator(problem, gathers, partials);
    shared.tiles.template for_each_round<true>(problem, gathers, plan, partials, [&] {
      Partner<S>::meet();
      accumulator.run();
    });
  }
}

template <class S>
void run_as(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
            const core::PlanView& plan, const core::Partials& partials, const core::Target& target) {
  static_assert(sizeof(Shared<S>) <= kSharedLimit);
  launch<latent_kernel<S>>(
      {static_cast<unsigned>(plan.workers), kBlockThreads, sizeof(Shared<S>), S::kIsPaired ? 2U : 1U}, target,
      problem, gathers, plan, partials);
}

using enum core::Masking;
constexpr bool kAlone = false;
constexpr bool kAddingTail = true;
/// A call gets the first that takes it. Packed caches are mostly for sparse attention, and trees of draft
/// tokens for bf16. The kernels for all formats have no registers for bounds.
constexpr Variant kVariants[] = {
    {DType::kBFloat16, 576, kNone, Repertoire::kUsualFormat, true},
    {DType::kBFloat16, 512, kNone, Repertoire::kUsualFormat, true},
    {DType::kBFloat16, 576, kWindow, Repertoire::k16Bit},
    {DType::kBFloat16, 576, kBooleans, Repertoire::k16Bit},
    {DType::kBFloat16, 576, kBounds, Repertoire::k16Bit},
    {DType::kBFloat16, 576, kNone, Repertoire::kUsualFormat},
    {DType::kBFloat16, 576, kBooleans, Repertoire::kAll},
    {DType::kBFloat16, 512, kWindow, Repertoire::k16Bit},
    {DType::kBFloat16, 512, kWindow, Repertoire::k16Bit, kAlone, kAddingTail},
    {DType::kBFloat16, 512, kNone, Repertoire::kUsualFormat},
    {DType::kBFloat16, 512, kBooleans, Repertoire::kAll, kAlone, kAddingTail},
    {DType::kFloat16, 576, kWindow, Repertoire::k16Bit},
    {DType::kFloat16, 576, kBounds, Repertoire::k16Bit},
    {DType::kFloat16, 576, kNone, Repertoire::kUsualFormat},
    {DType::kFloat16, 576, kBooleans, Repertoire::kAll},
    {DType::kFloat16, 512, kWindow, Repertoire::k16Bit},
    {DType::kFloat16, 512, kNone, Repertoire::kUsualFormat},
    {DType::kFloat16, 512, kBooleans, Repertoire::kAll, kAlone, kAddingTail},
};

size_t variant_for(const core::AttentionProblem& problem, const pipeline::Gathers& gathers, bool is_paired) {
  const auto takes = [&](const Variant& variant) {
    return variant.type == problem.q.type && variant.key_dim == problem.key_dim &&
           core::includes(variant.masking, problem.masking()) && variant.repertoire >= gathers.repertoire() &&
           variant.is_paired == is_paired && (variant.may_add_tail || !problem.adds_tail);
  };
  return std::ranges::find_if(kVariants, takes) - kVariants;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if ((problem.key_dim != 576 && problem.key_dim != 512) || problem.value_dim > kValueDim) {
    return "takes latent rows of 576 or 512, with values up to 512";
  }
  if (problem.needs_bounds() && variant_for(problem, {problem, {}}, false) == std::size(kVariants))
    return "takes bounds, or cache_batch_idx with a page table or batch_invariant, only on 16-bit rows of "
           "576, without key_ranges or a mask";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  return loading_refusal(problem, target);
}

/// Measured on 16-bit and packed rows, against `sm90/few_rows`.
float shared_key_cost(const core::AttentionProblem& problem, const core::Target& /*target*/) {
  return problem.heads <= 16 ? 1.38F : 1.2F;
}

/// A 16-bit row takes longer to send than to read again.
bool takes_pairs(const core::AttentionProblem& problem, const core::Target& target) {
  const auto is_usual = [](const core::KvCache& cache) {
    return tile::encoding_of(cache) == tile::usual_encoding(cache.width);
  };
  if (!problem.is_sparse || problem.heads % (2 * kRows) != 0 || problem.q.type != DType::kBFloat16 ||
      !is_usual(problem.k) || (problem.has_extra_cache() && !is_usual(problem.extra)))
    return false;
  using S = Shape<kVariants[0]>;
  return 2 * cluster_room<latent_kernel<S>>(kBlockThreads, sizeof(Shared<S>), target)[2] == target.processors;
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  return {.tile_rows = kRows,
          .key_block = kKeys,
          .workers = target.processors,
          .item_cost = 2,
          .split_cost = 8,
          .cut_cost = 5,
          .least_piece = 2,
          .invariant_piece = 4096,
          .longest_sum = tile::longest_sum(problem.q.type, kKeys),
          .takes_even_deals = true,
          .cluster_tiles = takes_pairs(problem, target) ? 2 : 1};
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  constexpr auto kRunners = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{run_as<Shape<kVariants[kIndex]>>...};
  }
  (std::make_index_sequence<std::size(kVariants)>());
  const pipeline::Gathers gathers(problem, plan);
  kRunners[variant_for(problem, gathers, plan.cluster_shift > 0)](problem, gathers, plan, partials, target);
}

}  // namespace
}  // namespace latent

const core::AttentionKernel kLatent{
    {"sm90/latent",
     "Sparse and dense latent attention: rows of 576 or 512 in any format, 64 query rows a tile",
     DeviceKind::kCuda, 90, 90},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kLatent | core::kLatentFormats | core::kListFeatures |
        core::kRowBitFeatures | core::Feature::kSharedLists | core::Feature::kSplitQueries |
        core::Feature::kAddedTail,
    latent::refusal,
    latent::tiling,
    nullptr,
    latent::run,
    latent::shared_key_cost};

}  // namespace foveal::cuda::sm90
