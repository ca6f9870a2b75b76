#include "core/dropout_mask_row.h"
#include "cuda/backend.h"
#include "cuda/common/octets.cuh"

namespace foveal::cuda {
namespace {

__global__ __launch_bounds__(kElementwiseThreads) void dropout_mask_kernel(
    const __grid_constant__ core::DropoutMaskProblem problem, core::Range quads, int64_t count) {
  for_each_index(count, [&](int64_t index) {
    core::DropoutMaskRow(problem, index / quads.size())
        .write(quads.begin + static_cast<int>(index % quads.size()));
  });
}

}  // namespace

void dropout_mask(const core::DropoutMaskProblem& problem, const core::Target& target) {
  const core::Range quads = core::DropoutMaskRow::quads(problem);
  const int64_t count = core::DropoutMaskRow::count(problem) * quads.size();
  launch<dropout_mask_kernel>(elementwise_shape(count, target), target, problem, quads, count);
}

}  // namespace foveal::cuda
