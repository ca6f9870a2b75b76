// From the arguments of the two attention calls to the one problem that kernels solve.
#pragma once

#include "api/call.h"
#include "core/attention_problem.h"
#include "foveal/attention.h"

namespace foveal::api {

/// Both leave `q` and the results unset.
core::AttentionProblem dense_problem(Call& call, const Tensor& q, const Tensor& k,
                                     const std::optional<Tensor>& v, const AttentionOptions& options);
core::AttentionProblem sparse_problem(Call& call, const Tensor& q, const Tensor& kv, const Tensor& indices,
                                      const SparseAttentionOptions& options);

/// The type of the call's cache that is neither packed nor e4m3, if it has one.
std::optional<DType> unquantised_type(const core::AttentionProblem& problem);

}  // namespace foveal::api
