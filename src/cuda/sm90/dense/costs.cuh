// What both dense kernels tell the planner. The figures are fitted to random steps on an H200.
#pragma once

#include "core/kernel.h"
#include "cuda/sm90/dense/shapes.cuh"

namespace foveal::cuda::sm90::dense {

/// Among very many short requests, most items have few rows to store.
inline int item_cost(const core::AttentionProblem& problem, const core::Target& target) {
  constexpr int kManyEach = 8;
  const int64_t requests = problem.batch.requests;
  const bool are_short = int64_t{problem.batch.tokens} * problem.group.value() <= requests * kConsumerRows;
  return are_short && requests * problem.kv_heads >= kManyEach * target.processors ? 1 : 2;
}

/// Large tiles leave large partial results. Without a group, tiles wait for memory, and an idle worker leaves
/// its share of that to the others.
inline int cut_cost(const core::AttentionProblem& problem, const Shape& shape) {
  if (shape.value_width > 128) return 8;
  return shape.consumers > 2 || problem.group.value() == 1 ? 6 : 4;
}

/// Tiles that are dealt by length read all heads at once. Several workers must still share each head's keys,
/// and all of those must fit the half of L2 that a multiprocessor is near to.
inline int ranked_keys(const core::AttentionProblem& problem, const Shape& shape,
                       const core::Target& target) {
  constexpr int kLeastSharers = 4;
  constexpr int kNearBytes = 25 << 20;
  if (problem.kv_heads > target.processors / kLeastSharers) return 0;
  return kNearBytes /
         (problem.kv_heads * shape.cluster * (shape.key_width + shape.value_width) * shape.element_bytes);
}

}  // namespace foveal::cuda::sm90::dense
