// A block reads its list, then its items, then their lengths and indices, each after the one before. Together
// the blocks can fetch the start of them all at once.
#pragma once

#include <initializer_list>

#include "core/plan.h"
#include "cuda/ptx/memory.cuh"

namespace foveal::cuda::pipeline {

class EarlyReads {
 public:
  EarlyReads(const core::AttentionProblem& problem, const core::PlanView& plan) {
    const core::Batch& batch = problem.batch;
    regions_[0] = {plan.items, plan.item_capacity * int64_t{sizeof(core::WorkItem)}};
    if (problem.has_shared_lists) return;  // They have just been written.
    if (problem.is_sparse) {
      const int tokens = problem.q.batch_tokens.value();
      regions_[1] = region_of(problem.lists.lengths, {batch.tokens / tokens, tokens});
      regions_[2] = region_of(problem.lists.indices, {batch.tokens / tokens, tokens, problem.lists.count});
      return;
    }
    if (plan.marks != nullptr) regions_[1] = {plan.marks, plan.requests * int64_t{sizeof(core::RequestMark)}};
    regions_[2] = region_of(batch.cu_seqlens_q, {batch.requests + 1});
    regions_[3] =
        region_of(batch.seqlens_k.present() ? batch.seqlens_k : batch.cu_seqlens_k, {batch.requests});
  }

  /// By the first threads of every block.
  FOVEAL_DEVICE void prefetch() const {
    const unsigned offset = (threadIdx.x * gridDim.x + blockIdx.x) * kStep;
#pragma unroll 1
    for (const Region& region : regions_)
      ptx::prefetch_to_l2_if(offset < region.bytes, static_cast<const uint8_t*>(region.data) + offset);
  }

 private:
  static constexpr int kStep = 64;

  struct Region {
    const void* data = nullptr;
    int64_t bytes = 0;
  };

  static Region region_of(const core::IndexArray& array, std::initializer_list<int> shape) {
    Region region{array.data, 1};
    for (const int64_t* stride = array.strides; const int size : shape) {
      if (!array.present() || size == 0 || *stride < 0) return {};
      region.bytes += (size - 1) * *stride++;
    }
    return region;
  }

  Region regions_[4];
};

}  // namespace foveal::cuda::pipeline
