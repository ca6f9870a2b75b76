// What becomes of the sums of e4m3 products.
#pragma once

#include "core/attention_problem.h"
#include "cuda/ptx/wgmma.cuh"

namespace foveal::cuda::tile {

/// The compiler can't tell that it is 0, so it keeps what depends on it in order.
FOVEAL_DEVICE unsigned hidden_zero() { return blockIdx.z; }

/// False. As a product's `accumulate`, it keeps the product behind all uses of
/// its registers' last one. ptxas would else issue it first, into other registers, and spill.
FOVEAL_DEVICE bool in_same_registers() { return hidden_zero() != 0; }

/// Adds a finished product in fp32. Within one, Hopper cuts each term off 13 bits below the sum so far.
template <int kCount>
FOVEAL_DEVICE void add_part(float (&sums)[kCount], float (&part)[kCount]) {
  ptx::pin(part);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += part[i];
  ptx::pin(sums);
}

/// Calls `visit.operator()<the type of out>()`. Only the stores depend on it, so one kernel serves both.
template <class Visitor>
FOVEAL_DEVICE void visit_result_type(const core::AttentionProblem& problem, const Visitor& visit) {
  if (problem.out.type == DType::kBFloat16) {
    visit.template operator()<DType::kBFloat16>();
  } else {
    visit.template operator()<DType::kFloat16>();
  }
}

}  // namespace foveal::cuda::tile
