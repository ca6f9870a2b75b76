// The dense kernel's entry and launch. docs/kernels/dense.md explains its schedule.
#pragma once

#include "cuda/sm90/dense/consumer.cuh"

namespace foveal::cuda::sm90::dense {

/// nvcc cannot spell a `Shape` in a kernel's stub, so this takes its index.
template <DType kType, size_t kIndex>
__global__ __launch_bounds__(kShapes[kIndex].threads(),
                             1) void dense_kernel(const __grid_constant__ Arguments arguments) {
  run_roles<kType, kShapes[kIndex], Consumer<kType, kShapes[kIndex]>>(arguments);
}

template <DType kType, size_t kIndex>
void launch_kernel(const Arguments& arguments, const core::Target& target) {
  launch<dense_kernel<kType, kIndex>>(launch_shape<kShapes[kIndex]>(arguments.plan), target, arguments);
}

template <Scores kScores, size_t kIndex = 0>
void launch_from(size_t shape, const Arguments& arguments, const core::Target& target) {
  if constexpr (kShapes[kIndex].scores == kScores) {
    if (shape == kIndex) {
      return arguments.problem.q.type == DType::kBFloat16
                 ? launch_kernel<DType::kBFloat16, kIndex>(arguments, target)
                 : launch_kernel<DType::kFloat16, kIndex>(arguments, target);
    }
  }
  if constexpr (kIndex + 1 < std::size(kShapes)) launch_from<kScores, kIndex + 1>(shape, arguments, target);
}

template <Scores kScores>
void launch_kernel_of(size_t shape, const Arguments& arguments, const core::Target& target) {
  launch_from<kScores>(shape, arguments, target);
}

}  // namespace foveal::cuda::sm90::dense
