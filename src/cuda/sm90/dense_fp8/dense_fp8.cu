// Prefill and mixed batches with both products in e4m3. docs/kernels/fp8.md explains it.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/sm90/dense/costs.cuh"
#include "cuda/sm90/dense_fp8/consumer.cuh"

namespace foveal::cuda::sm90 {
namespace dense_fp8 {
namespace {

using enum dense::Scores;

constexpr Shape shape_of(dense::Scores scores, int width, int block, dense::Stages stages) {
  return {.scores = scores,
          .key_width = width,
          .value_width = width,
          .block = block,
          .stages = stages,
          .register_columns = 0,
          .element_bytes = 1};
}

constexpr Shape kShapes[] = {shape_of(kPlain, 64, 128, {2, 4, 3}), shape_of(kPlain, 128, 128, {2, 4, 3}),
                             shape_of(kPlain, 256, 64, {1, 4, 3}), shape_of(kCapped, 128, 128, {2, 4, 3}),
                             shape_of(kCapped, 256, 64, {1, 4, 3})};

template <size_t kIndex>
__global__ __launch_bounds__(kShapes[kIndex].threads(),
                             1) void dense_fp8_kernel(const __grid_constant__ dense::Arguments arguments) {
  constexpr Shape kShape = kShapes[kIndex];
  dense::run_roles<DType::kFloat8E4m3, kShape, Consumer<kShape>, Shared<kShape>>(arguments);
}

/// Of the smallest shape that fits, or past the last.
size_t shape_index(const core::AttentionProblem& problem, dense::Scores scores) {
  const Shape* const found = std::ranges::find_if(kShapes, [&](const Shape& shape) {
    return shape.scores == scores && shape.key_width >= core::greater(problem.key_dim, problem.value_dim);
  });
  return static_cast<size_t>(found - kShapes);
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (shape_index(problem, kPlain) == std::size(kShapes)) return "a head size is above 256";
  if (problem.scores.softcap > tile::SoftCap::kLargest) return "the soft cap is above 64";
  if (!tile::is_loadable(problem.k) || !tile::is_loadable(problem.v))
    return "cache rows are not aligned multiples of 16 bytes";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  if (target.shared_bytes < kSharedLimit) return "shared memory is too small";
  return nullptr;
}

/// The plain shape's, so that one plan fits calls with and without a cap.
core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const Shape& shape = kShapes[shape_index(problem, kPlain)];
  return {.tile_rows = shape.rows(),
          .key_block = shape.block,
          .workers = target.processors,
          .item_cost = dense::item_cost(problem, target),
          .split_cost = 16,
          .cut_cost = dense::cut_cost(problem, shape),
          .longest_sliver = 1,
          .sliver_percent = 1,
          .slack_percent = 1,
          .ranked_keys = dense::ranked_keys(problem, shape, target),
          .least_piece = 4,
          .invariant_piece = 16 * shape.block,
          .longest_sum = tile::BlockSoftmax::kLongestSum};
}

template <size_t kIndex>
void run_shape(const core::AttentionProblem& problem, const core::PlanView& plan,
               const core::Partials& partials, const core::Target& target) {
  constexpr Shape kShape = kShapes[kIndex];
  launch<dense_fp8_kernel<kIndex>>(dense::launch_shape<kShape, Shared<kShape>>(plan), target,
                                   dense::arguments_for(kShape, problem, plan, partials));
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  constexpr std::array kRuns{run_shape<0>, run_shape<1>, run_shape<2>, run_shape<3>, run_shape<4>};
  kRuns[shape_index(problem, problem.scores.softcap != 0 ? kCapped : kPlain)](problem, plan, partials,
                                                                              target);
}

}  // namespace
}  // namespace dense_fp8

const core::AttentionKernel kDenseFp8{
    {"sm90/dense_fp8",
     "Prefill and mixed batches in FP8: e4m3 queries and caches, head sizes to 256 in steps of 16",
     DeviceKind::kCuda, 90, 90},
    core::Feature::kE4m3Queries | core::Feature::kE4m3Cache | core::Feature::kSeparateValues |
        core::Feature::kSoftcap | core::Feature::kRowLookup | core::kPlannedFeatures,
    dense_fp8::refusal,
    dense_fp8::tiling,
    nullptr,
    dense_fp8::run};

}  // namespace foveal::cuda::sm90
