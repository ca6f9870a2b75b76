// Checks on the values of lengths, offsets, tables and scales. Kernels are safe without them, but not right.
#pragma once

#include <vector>

#include "core/attention_problem.h"
#include "core/kernel.h"
#include "core/selection_problem.h"
#include "core/utility_problems.h"
#include "foveal/tensor.h"

namespace foveal::api {

/// Makes a call's index arrays readable on the host, for as long as it lives.
class HostCopies {
 public:
  explicit HostCopies(const core::Target& target) : target_(target) {}

  /// Points an array of so many rows and columns at host memory.
  void fetch(core::IndexArray& array, int64_t rows, int64_t columns = 1);
  void fetch(core::HeadValues& values, int64_t requests, int64_t heads);
  /// Returns the tensor's address in host memory, where it has the same strides.
  void* fetch(const Tensor& tensor);
  /// Returns the same bytes in host memory.
  void* fetch(const void* data, size_t bytes);

 private:
  const core::Target& target_;
  std::vector<std::vector<int64_t>> copies_;
};

/// Each throws a `ValueError` that names the request.
void check_contents(core::AttentionProblem problem, HostCopies& copies);
void check_contents(core::IndexProblem problem, HostCopies& copies);
void check_contents(core::TopKProblem problem, HostCopies& copies);
void check_contents(core::CacheProblem problem, HostCopies& copies);

}  // namespace foveal::api
