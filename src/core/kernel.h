// The rows of the kernel table. Each back end defines its own; dispatch takes the first that doesn't refuse.
#pragma once

#include <span>
#include <vector>

#include "core/attention_problem.h"
#include "core/features.h"
#include "core/plan.h"
#include "core/selection_problem.h"
#include "core/tiling.h"
#include "foveal/plan.h"
#include "foveal/types.h"

namespace foveal::core {

/// Where a call runs. The device is already current.
struct Target {
  Device device;
  int architecture = 0;  ///< 90 for compute capability 9.0; 0 for the CPU.
  int processors = 1;    ///< Multiprocessors, or CPU threads.
  int shared_bytes = 0;  ///< That one block may use.
  void* stream = nullptr;
};

struct KernelInfo {
  const char* name;      ///< "<back end>/<kernel>", such as "sm90/latent".
  const char* supports;  ///< One line for the support table.
  DeviceKind device;
  int first_architecture;
  int last_architecture;  ///< `kMaxInt` if later cards run it too.
};

/// A kernel's `refusal` is null if it takes the call, else the reason; dispatch has checked the architecture
/// and the features.
/// Scratch memory is aligned to 256 bytes and may hold anything.
struct AttentionKernel {
  KernelInfo info;
  Features features;
  const char* (*refusal)(const AttentionProblem&, const Target&);
  Tiling (*tiling)(const AttentionProblem&, const Target&);
  size_t (*scratch_bytes)(const AttentionProblem&, const Target&);  ///< Null if it needs none.
  /// Runs every item. The back end's `merge_partials` follows if the plan can split.
  void (*run)(const AttentionProblem&, const PlanView&, const Partials&, void* scratch, const Target&);
  /// With `kSharedLists`: what a key of a shared list costs, in keys of one token's own list.
  float (*shared_key_cost)(const AttentionProblem&, const Target&) = nullptr;
  /// A token with fewer keys stays alone, for a kernel that takes care of those only in a list of their own.
  int least_shared_keys = 1;
  /// Null unless it deals and merges for itself. Then nothing else is launched, `run` gets an empty plan, and
  /// a call that asks for splits or a schedule passes it by. This tells `Plan::items` what `run` does with
  /// such requests, on the host: it may read no tensor.
  std::vector<PlanItem> (*own_items)(const AttentionProblem&, std::span<const Request>,
                                     const Target&) = nullptr;
};

struct IndexKernel {
  KernelInfo info;
  const char* (*refusal)(const IndexProblem&, const Target&);
  size_t (*scores_scratch_bytes)(const IndexProblem&, const Target&);
  /// Writes every column; the ones that a query doesn't see are -inf.
  void (*scores)(const IndexProblem&, const ScoreMatrix&, void* scratch, const Target&);
  size_t (*select_scratch_bytes)(const IndexProblem&, int count, const Target&);
  void (*select)(const IndexProblem&, const Selection&, void* scratch, const Target&);
  /// Whether `scores` takes a matrix of bf16.
  bool (*writes_bf16)(const IndexProblem&) = [](const IndexProblem&) { return false; };
};

}  // namespace foveal::core
