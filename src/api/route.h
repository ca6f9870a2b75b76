// Which kernels take an attention call, and how their plan is laid out.
#pragma once

#include <array>

#include "api/backend.h"

namespace foveal::api {

/// The host can't tell a ragged step of speculative tokens from one prompt among decodes. So it may launch a
/// kernel for wide tiles and then one for thin ones, and the planner gives each request to one of them.
class Route {
 public:
  Route() = default;
  /// Throws a `ValueError` if no kernel takes the call.
  Route(const core::AttentionProblem& problem, const core::PlanOptions& options, const core::Target& target);

  /// Whether any kernel takes the call.
  static bool exists(const core::AttentionProblem& problem, const core::PlanOptions& options,
                     const core::Target& target);

  /// The one for the call's average request.
  const core::AttentionKernel& kernel() const { return *stops_[usual_stop_].kernel; }
  /// That kernel's view of the call.
  core::AttentionProblem as_expected(core::AttentionProblem problem) const;
  const core::PlanLayout& layout() const { return layout_; }
  Schedule schedule() const { return layout_.parts[usual_stop_].schedule; }
  /// Whether the kernels read a plan from memory.
  bool needs_planner() const { return layout_.part_count > 0 && !layout_.is_even(); }

  /// The partial results and the kernels' own scratch.
  size_t workspace_bytes(const core::AttentionProblem& problem, const core::Target& target) const;

  /// Runs the kernels and the merge, after the plan has been written.
  void run(const core::AttentionProblem& problem, void* plan_memory, uint64_t stamp, uint8_t* workspace,
           const core::Target& target) const;

 private:
  struct Stop {
    const core::AttentionKernel* kernel = nullptr;
    int usual_rows = 0;
  };

  bool take_two_kernels(core::AttentionProblem problem, const core::PlanOptions& options,
                        const core::Target& target);
  size_t scratch_offset() const;

  std::array<Stop, core::PlanLayout::kMostParts> stops_;
  size_t usual_stop_ = 0;
  core::PlanLayout layout_;
};

}  // namespace foveal::api
