// A block reads its list and then the list's items. Together the blocks can fetch all items meanwhile.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/memory.cuh"

namespace foveal::cuda::sm90 {

/// By the first threads of every block.
FOVEAL_DEVICE void prefetch_items(const core::PlanView& plan) {
  const unsigned own = threadIdx.x * gridDim.x + blockIdx.x;
  if (own < plan.item_capacity) ptx::prefetch_to_l2(plan.items + own);
}

}  // namespace foveal::cuda::sm90
