// The kernel table, and the operations of which each back end has just one.
#pragma once

#include <span>

#include "core/append.h"
#include "core/kernel.h"
#include "core/list_sharing.h"
#include "core/plan_layout.h"
#include "core/row_copy.h"
#include "core/utility_problems.h"

namespace foveal::api {

/// Best first.
std::span<const core::AttentionKernel* const> attention_kernels();
std::span<const core::IndexKernel* const> index_kernels();

/// Whether a kernel that deals its own work will do.
enum class Dealing : uint8_t { kAny, kByPlan };

/// The first kernel that takes the call. If none does, the `ValueError` gives each one's reason.
const core::AttentionKernel& choose_kernel(const core::AttentionProblem& problem, const core::Target& target,
                                           Dealing dealing);
const core::IndexKernel& choose_kernel(const core::IndexProblem& problem, const core::Target& target);
/// The same, or null.
const core::AttentionKernel* find_kernel(const core::AttentionProblem& problem, const core::Target& target,
                                         Dealing dealing);

struct Backend {
  void (*copy_rows)(const core::RowCopy&, const core::Target&);
  void (*plan)(const core::AttentionProblem&, const core::PlanLayout&, void* memory, uint64_t stamp,
               const core::Target&);
  void (*merge_partials)(const core::AttentionProblem&, const core::PlanView&, const core::Partials&,
                         const core::Target&);
  /// Null on the CPU.
  void (*share_lists)(const core::AttentionProblem&, const core::ListSharing&, const core::Target&) = nullptr;
  size_t (*top_k_scratch_bytes)(const core::TopKProblem&, const core::Target&);
  void (*top_k)(const core::TopKProblem&, void* scratch, const core::Target&);
  size_t (*merge_scratch_bytes)(const core::MergeProblem&);
  void (*merge)(const core::MergeProblem&, void* scratch, const core::Target&);
  void (*write_cache)(std::span<const core::CacheProblem>, const core::Target&);
  void (*read_cache)(const core::CacheProblem&, const core::Target&);
  void (*append)(const core::AppendProblem&, const core::Target&);
  void (*dropout_mask)(const core::DropoutMaskProblem&, const core::Target&);
};

/// For a device that exists.
const Backend& backend_of(Device device);

}  // namespace foveal::api
