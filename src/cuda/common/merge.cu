// The public `merge`. The parts' descriptions travel as kernel arguments, which a graph keeps by value: a few
// go with the merge itself, and more are first laid down in scratch memory.
#include <algorithm>

#include "core/merged_row.h"
#include "cuda/backend.h"
#include "cuda/common/octets.cuh"

namespace foveal::cuda {
namespace {

constexpr int kInlineParts = 8;
constexpr int kStagedParts = 128;

template <int kCapacity>
struct PartList {
  core::MergePart parts[kCapacity];

  PartList(const core::MergePart* first, int count) { std::copy_n(first, count, parts); }
};

__global__ __launch_bounds__(kElementwiseThreads) void stage_parts_kernel(
    const __grid_constant__ PartList<kStagedParts> list, int count, core::MergePart* staged) {
  for_each_index(count, [&](int64_t index) { staged[index] = list.parts[index]; });
}

/// `staged` is null if the parts are in `list`.
__global__ __launch_bounds__(kElementwiseThreads) void merge_kernel(
    const __grid_constant__ core::MergeProblem problem, const __grid_constant__ PartList<kInlineParts> list,
    const core::MergePart* staged, int octets, int64_t count) {
  const core::MergePart* const parts = staged != nullptr ? staged : list.parts;
  for_each_index(count, [&](int64_t index) {
    const int64_t row_index = index / octets;
    const int column = static_cast<int>(index % octets) * kOctet;
    const auto token = static_cast<int>(row_index / problem.heads);
    const auto head = static_cast<int>(row_index % problem.heads);
    core::MergedRow row(problem, parts, token, head);
    float sums[kOctet] = {};
#pragma unroll 1
    for (int part = 0; part < problem.part_count; ++part) {
      const core::TokenRows& out = parts[part].out;
      const Octet elements(out.row(token, head), out.type, column, problem.value_dim);
      const float weight = row.add(parts[part]);
      if (weight == 0) continue;
      float values[kOctet];
      elements.widen(out.type, values);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) sums[i] += weight * values[i];
    }
    const core::RowResult result = row.finish();
#pragma unroll
    for (float& sum : sums) sum *= result.factor;
    Octet(sums, problem.out.type)
        .store(problem.out.row(token, head), problem.out.type, column, problem.value_dim);
    if (column == 0) problem.lse[row_index] = result.lse;
  });
}

}  // namespace

size_t merge_scratch_bytes(const core::MergeProblem& problem) {
  return problem.part_count > kInlineParts ? sizeof(core::MergePart) * problem.part_count : 0;
}

void merge(const core::MergeProblem& problem, void* scratch, const core::Target& target) {
  const bool fits = problem.part_count <= kInlineParts;
  auto* const staged = fits ? nullptr : static_cast<core::MergePart*>(scratch);
  for (int first = 0; !fits && first < problem.part_count; first += kStagedParts) {
    const int count = std::min(kStagedParts, problem.part_count - first);
    launch<stage_parts_kernel>(elementwise_shape(count, target), target,
                               PartList<kStagedParts>(problem.parts + first, count), count, staged + first);
  }
  const int octets = std::max(core::ceil_div(problem.value_dim, kOctet), 1);
  const int64_t count = int64_t{problem.tokens} * problem.heads * octets;
  launch<merge_kernel>(elementwise_shape(count, target), target, problem,
                       PartList<kInlineParts>(problem.parts, fits ? problem.part_count : 0), staged, octets,
                       count);
}

}  // namespace foveal::cuda
