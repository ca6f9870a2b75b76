#include <algorithm>

#include "core/merged_row.h"
#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

void merge_row(const core::MergeProblem& problem, int64_t index) {
  const auto token = static_cast<int>(index / problem.heads);
  const auto head = static_cast<int>(index % problem.heads);
  float values[kMaxRowWidth];
  float sums[kMaxRowWidth];
  std::fill_n(sums, problem.value_dim, 0.0F);
  const core::MergedRow row(problem, problem.parts, token, head);
  for (int i = 0; i < problem.part_count; ++i) {
    const core::MergePart& part = problem.parts[i];
    const float weight = row.add(part);
    if (weight == 0) continue;
    load_row(part.out.row(token, head), part.out.type, problem.value_dim, values);
    add_scaled_row(values, weight, problem.value_dim, sums);
  }
  const core::RowResult result = row.finish();
  store_row(sums, result.factor, problem.value_dim, problem.out.type, problem.out.row(token, head));
  problem.lse[index] = result.lse;
}

}  // namespace

void merge(const core::MergeProblem& problem, const core::Target& target) {
  constexpr int kElementsAtOnce = 1 << 16;
  const int grain = core::ceil_div(kElementsAtOnce, std::max(problem.part_count * problem.value_dim, 1));
  parallel_for(target.processors, int64_t{problem.tokens} * problem.heads, grain,
               [&](int64_t index, int /*thread*/) { merge_row(problem, index); });
}

}  // namespace foveal::cpu
