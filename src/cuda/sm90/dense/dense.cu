// The dense kernel's row of the kernel table.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/sm90/dense/arguments.cuh"
#include "cuda/sm90/dense/costs.cuh"
#include "cuda/tile/row_loader.cuh"
#include "cuda/tile/row_store.cuh"
#include "cuda/tile/soft_cap.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::sm90 {
namespace dense {
namespace {

Scores scores_of(const core::AttentionProblem& problem) {
  const core::ScoreModifier& scores = problem.scores;
  core::ScoreModifier uncapped = scores;
  uncapped.softcap = 0;
  if (!uncapped.is_plain() || scores.softcap > tile::SoftCap::kLargest || problem.dropout.enabled())
    return Scores::kGeneral;
  if (problem.mask.has_matrix()) {
    const bool has_more = scores.softcap != 0 || problem.mask.has_biases() || problem.mask.has_bounds();
    return has_more ? Scores::kGeneral : Scores::kMatrix;
  }
  return scores.softcap != 0 ? Scores::kCapped : Scores::kPlain;
}

/// Null if there is none.
const Shape* shape_for(const core::AttentionProblem& problem, Scores scores) {
  const Shape* const found = std::ranges::find_if(kShapes, [&](const Shape& shape) {
    return (shape.scores == scores || shape.scores == Scores::kGeneral) &&
           problem.key_dim <= shape.cluster * shape.key_width &&
           problem.value_dim <= shape.cluster * shape.value_width;
  });
  return found != std::end(kShapes) ? found : nullptr;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (shape_for(problem, Scores::kPlain) == nullptr) return "a head size is above 512";
  if (!tile::is_loadable(problem.k) || !tile::is_loadable(problem.v))
    return "cache rows are not aligned multiples of 16 bytes";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  if (target.shared_bytes < kSharedLimit) return "shared memory is too small";
  return nullptr;
}

/// The plain shape's, so that one plan fits all kinds of scores.
core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const Shape& shape = *shape_for(problem, Scores::kPlain);
  return {.tile_rows = shape_for(problem, scores_of(problem))->rows(),
          .key_block = shape.block,
          .workers = core::greater(target.processors / shape.cluster, 1),
          .item_cost = item_cost(problem, target),
          .split_cost = 12,
          .cut_cost = cut_cost(problem, shape),
          .longest_sliver = 1,
          .sliver_percent = 1,
          .slack_percent = 1,
          .ranked_keys = ranked_keys(problem, shape, target),
          .least_piece = 3,
          .invariant_piece = 12 * shape.block,
          .longest_sum = tile::longest_sum(problem.q.type, shape.block)};
}

size_t scratch_bytes(const core::AttentionProblem& problem, const core::Target& /*target*/) {
  return Staging(problem).scratch_bytes();
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* scratch, const core::Target& target) {
  const Shape* const shape = shape_for(problem, scores_of(problem));
  Arguments arguments = arguments_for(*shape, problem, plan, partials);
  if (const Staging staging(problem); staging.scratch_bytes() > 0) {
    const Staging::Result staged = staging.run(scratch, target);
    if (map_sources(arguments, *shape, &Source::staged, staged.caches, shape->block))
      arguments.staged = staged.requests;
  }
  constexpr std::array kLaunches{launch_kernel_of<Scores::kPlain>, launch_kernel_of<Scores::kCapped>,
                                 launch_kernel_of<Scores::kMatrix>, launch_kernel_of<Scores::kGeneral>};
  kLaunches[static_cast<size_t>(shape->scores)](static_cast<size_t>(shape - kShapes), arguments, target);
}

}  // namespace
}  // namespace dense

const core::AttentionKernel kDense{
    {"sm90/dense", "Prefill and mixed batches; head sizes to 512 in steps of 8; 16-bit and e4m3 caches",
     DeviceKind::kCuda, 90, 90},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kSeparateValues | core::kScoreFeatures | core::kMaskFeatures,
    dense::refusal,
    dense::tiling,
    dense::scratch_bytes,
    dense::run};

}  // namespace foveal::cuda::sm90
