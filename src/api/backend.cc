#include "api/backend.h"

#include <array>

#include "api/device.h"
#include "api/messages.h"
#include "api/settings.h"
#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cuda/backend.h"
#include "cuda/common/plan.h"
#include "cuda/common/share_lists.h"
#include "cuda/common/write_cache.h"
#include "cuda/device.h"

namespace foveal::api {
namespace {

constexpr std::array kAttentionKernels = {
#if FOVEAL_WITH_SM100
    &cuda::sm100::kLatent,
#endif
#if FOVEAL_WITH_SM90
    &cuda::sm90::kFewRowsClustered,
    &cuda::sm90::kFewRows,
    &cuda::sm90::kLatent,
    &cuda::sm90::kDense,
    &cuda::sm90::kLatentFp8,
    &cuda::sm90::kDenseFp8,
#endif
#if FOVEAL_WITH_CUDA
    &cuda::sm80::kAttention,
#endif
    &cpu::kAttention,
};

constexpr std::array kIndexKernels = {
#if FOVEAL_WITH_SM100
    &cuda::sm100::kIndexer,
#endif
#if FOVEAL_WITH_SM90
    &cuda::sm90::kIndexer,
#endif
#if FOVEAL_WITH_CUDA
    &cuda::sm80::kIndexer,
#endif
    &cpu::kIndexer,
};

void copy_rows_on_cpu(const core::RowCopy& copy, const core::Target& target) {
  constexpr int kElementsEach = 1 << 16;
  cpu::parallel_for(target.processors, copy.rows(), core::ceil_div(kElementsEach, copy.width),
                    [&](int64_t row, int) { copy.write(row, 0, 1); });
}

constexpr Backend kCpuBackend = {
    .copy_rows = copy_rows_on_cpu,
    .plan = [](const core::AttentionProblem& problem, const core::PlanLayout& layout, void* memory,
               uint64_t stamp, const core::Target&) { core::plan_on_host(problem, layout, memory, stamp); },
    .merge_partials = cpu::merge_partials,
    .top_k_scratch_bytes = cpu::top_k_scratch_bytes,
    .top_k = cpu::top_k,
    .merge_scratch_bytes = [](const core::MergeProblem&) { return size_t{0}; },
    .merge = [](const core::MergeProblem& problem, void*,
                const core::Target& target) { cpu::merge(problem, target); },
    .write_cache =
        [](std::span<const core::CacheProblem> problems, const core::Target& target) {
          for (const core::CacheProblem& problem : problems) cpu::write_cache(problem, target);
        },
    .read_cache = cpu::read_cache,
    .append = cpu::append,
    .dropout_mask = cpu::dropout_mask,
};

#if FOVEAL_WITH_CUDA
constexpr Backend kCudaBackend = {
    .copy_rows = cuda::copy_rows,
    .plan = cuda::plan,
    .merge_partials = cuda::merge_partials,
    .share_lists = cuda::share_lists,
    .top_k_scratch_bytes = cuda::top_k_scratch_bytes,
    .top_k = cuda::top_k,
    .merge_scratch_bytes = cuda::merge_scratch_bytes,
    .merge = cuda::merge,
    .write_cache = cuda::write_cache,
    .read_cache = cuda::read_cache,
    .append = cuda::append,
    .dropout_mask = cuda::dropout_mask,
};
#endif

/// Why a kernel leaves a call to others. Empty if it doesn't.
struct Refusal {
  std::string_view reason;
  std::string_view feature{};
};

template <class Kernel, class Problem>
Refusal refusal_of(const Kernel& kernel, const Problem& problem, const core::Target& target,
                   [[maybe_unused]] Dealing dealing) {
  const core::KernelInfo& info = kernel.info;
  if (info.device == DeviceKind::kCuda &&
      (target.architecture < info.first_architecture || target.architecture > info.last_architecture)) {
    return {"it is for another architecture"};
  }
  if constexpr (std::is_same_v<Kernel, core::AttentionKernel>) {
    const core::Features unclaimed = core::features_of(problem).without(kernel.features);
    if (!unclaimed.empty()) return {"it doesn't take ", unclaimed.first_name()};
    if (dealing == Dealing::kByPlan && kernel.own_items != nullptr) return {"it takes no splits or schedule"};
  }
  const char* const reason = kernel.refusal(problem, target);
  return {reason != nullptr ? reason : ""};
}

KernelChoice choice_for(const core::Target& target) {
  return target.device.kind == DeviceKind::kCuda ? kernel_choice() : KernelChoice::kAuto;
}

bool is_candidate(const core::KernelInfo& kernel, const core::Target& target, KernelChoice choice) {
  return kernel.device == target.device.kind && least_choice_for(kernel) <= choice;
}

template <class Kernel, class Problem>
const Kernel* first_taker(std::span<const Kernel* const> table, const Problem& problem,
                          const core::Target& target, Dealing dealing) {
  const KernelChoice choice = choice_for(target);
  for (const Kernel* kernel : table) {
    if (is_candidate(kernel->info, target, choice) &&
        refusal_of(*kernel, problem, target, dealing).reason.empty())
      return kernel;
  }
  return nullptr;
}

template <class Kernel, class Problem>
const Kernel& choose(std::span<const Kernel* const> table, const Problem& problem, const core::Target& target,
                     Dealing dealing) {
  if (const Kernel* const kernel = first_taker(table, problem, target, dealing)) return *kernel;
  std::string reasons;
  for (const Kernel* kernel : table) {
    if (!is_candidate(kernel->info, target, choice_for(target))) continue;
    const Refusal refusal = refusal_of(*kernel, problem, target, dealing);
    reasons += text("\n  ", kernel->info.name, ": ", refusal.reason, refusal.feature);
  }
  fail("no kernel takes this call on ", target.device,
       target.architecture > 0 ? text(" (sm_", target.architecture, ")") : "", reasons);
}

}  // namespace

std::span<const core::AttentionKernel* const> attention_kernels() { return kAttentionKernels; }
std::span<const core::IndexKernel* const> index_kernels() { return kIndexKernels; }

const core::AttentionKernel& choose_kernel(const core::AttentionProblem& problem, const core::Target& target,
                                           Dealing dealing) {
  return choose(attention_kernels(), problem, target, dealing);
}

const core::IndexKernel& choose_kernel(const core::IndexProblem& problem, const core::Target& target) {
  return choose(index_kernels(), problem, target, Dealing::kAny);
}

const core::AttentionKernel* find_kernel(const core::AttentionProblem& problem, const core::Target& target,
                                         Dealing dealing) {
  return first_taker(attention_kernels(), problem, target, dealing);
}

const Backend& backend_of([[maybe_unused]] Device device) {
#if FOVEAL_WITH_CUDA
  if (device.kind == DeviceKind::kCuda) return kCudaBackend;
#endif
  return kCpuBackend;
}

}  // namespace foveal::api
