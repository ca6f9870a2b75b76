// The dense kernel's row of the kernel table, and the shapes that it is built for.
#include "cuda/backend.h"
#include "cuda/sm90/dense_kernel.cuh"

namespace foveal::cuda::sm90 {
namespace {

using dense::Stages;
using dense::TileShape;
using Launch = void (*)(const core::AttentionProblem&, const core::PlanView&, const core::Partials&,
                        const core::Target&);

/// The kernels of one head size. A plan fits both, since their tiles have the same rows.
struct Variants {
  int key_width;
  int value_width;
  int rows;
  int block;
  size_t shared_bytes;
  Launch launches[2][2];  ///< By whether the type is bf16, and whether scores are plain.
};

template <class Plain, class General>
constexpr Variants variants() {
  static_assert(Plain::kRows == General::kRows);
  using dense::launch_dense;
  return {Plain::kKeyWidth,
          Plain::kValueWidth,
          Plain::kRows,
          Plain::kBlock,
          core::greater(sizeof(dense::Shared<DType::kBFloat16, Plain>),
                        sizeof(dense::Shared<DType::kBFloat16, General>)),
          {{launch_dense<DType::kFloat16, General, false>, launch_dense<DType::kFloat16, Plain, true>},
           {launch_dense<DType::kBFloat16, General, false>, launch_dense<DType::kBFloat16, Plain, true>}}};
}

// Key and value width, consumers, keys in a block, stages and query panels in registers.
// General scores need more registers, so their blocks are shorter.
constexpr Variants kVariants[] = {
    variants<TileShape<64, 64, 3, 96, Stages{2, 4, 4}, 1>, TileShape<64, 64, 3, 64, Stages{2, 4, 4}, 1>>(),
    variants<TileShape<128, 128, 2, 128, Stages{2, 2, 3}, 2>,
             TileShape<128, 128, 2, 64, Stages{2, 4, 4}, 2>>(),
    variants<TileShape<192, 128, 2, 128, Stages{1, 2, 2}, 2>,
             TileShape<192, 128, 2, 64, Stages{1, 4, 4}, 3>>(),
    variants<TileShape<256, 256, 2, 80, Stages{1, 2, 2}, 1>,
             TileShape<256, 256, 2, 48, Stages{1, 3, 3}, 1>>(),
};

const Variants* smallest_fit(const core::AttentionProblem& problem) {
  for (const Variants& fit : kVariants) {
    if (problem.key_dim <= fit.key_width && problem.value_dim <= fit.value_width) return &fit;
  }
  return nullptr;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  const Variants* const fit = smallest_fit(problem);
  if (fit == nullptr) return "a head size is above 256";
  if (!tile::is_loadable(problem.k) || !tile::is_loadable(problem.v))
    return "cache rows are not aligned multiples of 16 bytes";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  if (fit->shared_bytes > static_cast<size_t>(target.shared_bytes)) return "shared memory is too small";
  return nullptr;
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const Variants& fit = *smallest_fit(problem);
  return {.tile_rows = fit.rows,
          .key_block = fit.block,
          .workers = target.processors,
          .item_cost = 1,
          .split_cost = 12,
          .least_piece = 3,
          .invariant_piece = 12 * fit.block,
          .longest_sum = tile::longest_sum(problem.q.type, fit.block)};
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  smallest_fit(problem)->launches[problem.q.type == DType::kBFloat16][problem.has_plain_scores()](
      problem, plan, partials, target);
}

}  // namespace

const core::AttentionKernel kDense{
    {"sm90/dense", "Prefill and mixed batches; head sizes to 256 in steps of 8; 16-bit and e4m3 caches",
     DeviceKind::kCuda, 90, 90},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kSeparateValues | core::kScoreFeatures | core::kMaskFeatures,
    refusal,
    tiling,
    nullptr,
    run};

}  // namespace foveal::cuda::sm90
