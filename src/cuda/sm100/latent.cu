// Latent attention, sparse or dense, for tiles of 64 query rows. With 128 heads, two blocks multiply as a
// pair, and each loads half of every key.
//
//   walker         | find 4     | find 5                | find 6                |
//   movers         | load 2     | load 3                | load 4                |
//   tensor cores   | scores 1   | values 0 | scores 2   | values 1 | scores 3   |
//   softmax        | weights 0  | weights 1             | weights 2             |
//
// The queries and the output lie in tensor memory. A tile's queries get there through the keys' ring.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/sm100/latent_issuers.cuh"
#include "cuda/sm100/latent_mover.cuh"
#include "cuda/sm100/latent_softmax.cuh"
#include "cuda/sm100/latent_walker.cuh"

namespace foveal::cuda::sm100 {
namespace latent {
namespace {

template <int kBlocks>
FOVEAL_DEVICE void meet_peer() {
  if constexpr (kBlocks > 1) {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
}

FOVEAL_DEVICE void sync_block() {
  ptx::fence_before_sync();
  __syncthreads();
  ptx::fence_after_sync();
}

template <DType kType, int kBlocks>
__global__ __launch_bounds__(kThreads,
                             1) void latent_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                   const __grid_constant__ pipeline::Gathers gathers,
                                                   const __grid_constant__ Readings readings,
                                                   const __grid_constant__ core::PlanView plan,
                                                   const __grid_constant__ core::Partials partials) {
  auto& memory = shared<kBlocks>();
  const int warp = warp_index();
  if (threadIdx.x == 0) memory.init(issues<kBlocks>() ? kBlocks - 1 : 0);
  __syncwarp();
  meet_peer<kBlocks>();
  if (warp == kScoresWarp) {
    ptx::allocate_tensor_memory<kBlocks>(shared_address(&memory.cells), kAllCells);
    ptx::stop_allocating<kBlocks>();
  }
  sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < kSoftmaxWarps) {
    gathers.early_reads.prefetch();
    SoftmaxWarp<kType, kBlocks>(problem, partials).run();
  } else if (warp < kScoresWarp) {
    Mover<kType, kBlocks>(problem, gathers, readings).run();
  } else if (warp == kScoresWarp) {
    ScoresIssuer<kType, kBlocks>(problem.key_dim > kValueDim).run();
  } else if (warp == kValuesWarp) {
    issue_values<kType, kBlocks>();
  } else {
    Walker<kBlocks>(problem, gathers, readings).run(plan, partials);
  }

  sync_block();
  meet_peer<kBlocks>();
  if (warp == kScoresWarp) ptx::free_tensor_memory<kBlocks>(memory.cells, kAllCells);
}

/// The two tiles of a pair must see the same keys, so they are heads of one token.
int blocks_of(const core::AttentionProblem& problem, const core::Target& target) {
  return problem.group.value() % (2 * kRows) == 0 && target.processors > 1 ? 2 : 1;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if ((problem.key_dim != 576 && problem.key_dim != 512) || problem.value_dim > kValueDim)
    return "takes latent rows of 576 or 512, with values up to 512";
  if (target.shared_bytes < kSharedLimit) return "needs all of Blackwell's shared memory";
  return pipeline::gathering_refusal(problem);
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const int blocks = blocks_of(problem, target);
  return {.tile_rows = kRows,
          .key_block = kKeys,
          .workers = target.processors / blocks * blocks,
          .item_cost = 2,
          .split_cost = 8,
          .least_piece = 2,
          .invariant_piece = 4096,
          .longest_sum = tile::longest_sum(problem.q.type, kKeys),
          .takes_even_deals = true,
          .cluster_tiles = blocks};
}

template <DType kType, int kBlocks>
void run_as(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
            const core::Target& target) {
  launch<latent_kernel<kType, kBlocks>>(
      {static_cast<unsigned>(plan.workers), kThreads, sizeof(Shared<kBlocks>), kBlocks}, target, problem,
      pipeline::Gathers(problem, plan), Readings(problem), plan, partials);
}

template <DType kType>
auto runner_of(int blocks) {
  return blocks == 1 ? run_as<kType, 1> : run_as<kType, 2>;
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  const int blocks = blocks_of(problem, target);
  const auto runner = problem.q.type == DType::kBFloat16 ? runner_of<DType::kBFloat16>(blocks)
                                                         : runner_of<DType::kFloat16>(blocks);
  runner(problem, plan, partials, target);
}

/// A tile costs the same however few of its rows are in use. The rest is an allowance for the mask.
float shared_key_cost(const core::AttentionProblem&, const core::Target&) { return 1.1F; }

}  // namespace
}  // namespace latent

const core::AttentionKernel kLatent{
    {"sm100/latent", "Sparse and dense latent attention: rows of 576 or 512 in any format, with no dropout",
     DeviceKind::kCuda, kFirstArchitecture, kLastArchitecture},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kLatent | core::kLatentFormats | core::kListFeatures |
        core::Feature::kSharedLists | core::Feature::kSplitQueries | core::kMaskFeatures |
        core::kScoreFeatures.without(core::Feature::kDropout),
    latent::refusal,
    latent::tiling,
    nullptr,
    latent::run,
    latent::shared_key_cost};

}  // namespace foveal::cuda::sm100
