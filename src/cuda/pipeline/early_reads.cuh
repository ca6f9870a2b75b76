// A block reads its list, then its items, then their lengths, then their indices or page numbers, each after
// the one before. Together the blocks can fetch the start of them all at once.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "core/plan.h"
#include "cuda/ptx/memory.cuh"

namespace foveal::cuda::pipeline {

class EarlyReads {
 public:
  static constexpr int kRegions = 5;

  EarlyReads(const core::AttentionProblem& problem, const core::PlanView& plan) {
    const core::Batch& batch = problem.batch;
    regions_[0] = {plan.header, reinterpret_cast<const uint8_t*>(plan.items + plan.item_capacity) -
                                    reinterpret_cast<const uint8_t*>(plan.header)};
    if (problem.has_shared_lists) return;  // They have just been written.
    if (problem.is_sparse) {
      const int tokens = problem.q.batch_tokens.value();
      regions_[1] = region_of(problem.lists.lengths, {batch.tokens / tokens, tokens});
      regions_[2] = region_of(problem.lists.indices, {batch.tokens / tokens, tokens, problem.lists.count});
      return;
    }
    regions_[1] = region_of(batch.cu_seqlens_q, {batch.requests + 1});
    regions_[2] =
        region_of(batch.seqlens_k.present() ? batch.seqlens_k : batch.cu_seqlens_k, {batch.requests});
    const Region row = region_of(batch.page_table, {1, problem.k.page_size.quotient(batch.max_keys)});
    if (!batch.has_indirect_table)
      regions_[3] = {row.data, std::min(row.bytes, kTableBytes / batch.requests), batch.page_table.strides[0],
                     core::Divisor(batch.requests)};
    regions_[4] = region_of(problem.mask, batch.tokens);
  }

  /// By as many threads of every block, which count from 0.
  FOVEAL_DEVICE void prefetch() const {
#pragma unroll 1
    for (const Region& region : regions_) region.prefetch(threadIdx.x);
  }

  /// Sooner, by a warp of every block for each region.
  FOVEAL_DEVICE void prefetch_region(int index) const { regions_[index].prefetch(lane_index()); }

 private:
  static constexpr int kStep = 64;
  /// Most of a page table's width is never read.
  static constexpr int64_t kTableBytes = 128 << 10;

  struct Region {
    const void* data = nullptr;
    int64_t bytes = 0;  ///< Of each row.
    int64_t row_stride = 0;
    core::Divisor rows{};

    FOVEAL_DEVICE void prefetch(unsigned thread) const {
      const auto number = static_cast<int>(thread * gridDim.x + blockIdx.x);
      const unsigned offset = rows.quotient(number) * kStep;
      ptx::prefetch_to_l2_if(
          offset < bytes, static_cast<const uint8_t*>(data) + offset + rows.remainder(number) * row_stride);
    }
  };

  static Region region_of(const core::IndexArray& array, std::initializer_list<int> shape) {
    Region region{array.data, 1};
    for (const int64_t* stride = array.strides; const int size : shape) {
      if (!array.present() || size == 0 || *stride < 0) return {};
      region.bytes += (size - 1) * *stride++;
    }
    return region;
  }

  /// The matrix, or else the key ranges.
  static Region region_of(const core::Mask& mask, int tokens) {
    const core::TokenRows& matrix = mask.matrix;
    const int each = (mask.has_matrix() ? matrix.batch_tokens : mask.batch_tokens).value();
    if (!mask.has_matrix()) return region_of(mask.key_ranges, {tokens / each, each, 2});
    return region_of({matrix.data, {matrix.batch_stride, matrix.token_stride, mask.column_stride}},
                     {tokens / each, each, mask.columns});
  }

  Region regions_[kRegions];
};

}  // namespace foveal::cuda::pipeline
