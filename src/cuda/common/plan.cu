// The planner on the device: one block runs `core::Planner`.
#include "core/planner.h"
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

/// Up to this size the planner's scratch is in shared memory, where its binary searches are quick.
constexpr size_t kSharedScratchBytes = 64 * 1024;

struct BlockExecutor {
  int64_t* warp_results;

  template <class Step>
  FOVEAL_DEVICE void for_each(int count, const Step& step) const {
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) step(i);
    __syncthreads();
  }

  /// Returns the combination of the values up to this thread's, and sets `total` to that of all.
  template <class Combine>
  FOVEAL_DEVICE int64_t scan(int64_t value, const Combine& combine, int64_t& total) const {
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = combine(value, earlier);
    }
    const int own_warp = warp_index();
    if (lane_index() == kWarpSize - 1) warp_results[own_warp] = value;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == own_warp) value = combine(value, total);
      total = combine(total, warp_results[warp]);
    }
    __syncthreads();
    return value;
  }

  template <class Value>
  FOVEAL_DEVICE void prefix_sums(int count, int64_t* sums, const Value& value) const {
    if (threadIdx.x == 0) sums[0] = 0;
    int64_t before = 0;
    for (int first = 0; first < count; first += kThreads) {
      const int i = first + static_cast<int>(threadIdx.x);
      int64_t total;
      const int64_t sum = scan(
          i < count ? value(i) : 0, [](int64_t a, int64_t b) { return a + b; }, total);
      if (i < count) sums[i + 1] = before + sum;
      before += total;
    }
    __syncthreads();
  }

  template <class Value>
  FOVEAL_DEVICE int64_t maximum(int count, const Value& value) const {
    int64_t largest = 0;
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads)
      largest = core::greater(largest, value(i));
    int64_t total;
    scan(
        largest, [](int64_t a, int64_t b) { return core::greater(a, b); }, total);
    return total;
  }

  static FOVEAL_DEVICE int claim(int* counter) { return atomicAdd(counter, 1); }
};

/// `scratch` is null if it fits in shared memory.
__global__ __launch_bounds__(kThreads,
                             1) void plan_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                 const __grid_constant__ core::PlanLayout layout,
                                                 const core::PlanView plan, void* scratch) {
  int64_t* const shared = &dynamic_shared<int64_t>();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  core::Planner(problem, layout, plan, scratch != nullptr ? scratch : shared + kWarps)
      .run(BlockExecutor{shared});
}

}  // namespace

void plan(const core::AttentionProblem& problem, const core::PlanLayout& layout, const core::PlanView& plan,
          const core::Target& target) {
  const size_t scratch_bytes = layout.planner_scratch_bytes();
  const bool fits = scratch_bytes <= kSharedScratchBytes;
  launch<plan_kernel>({1, kThreads, kWarps * sizeof(int64_t) + (fits ? scratch_bytes : 0)}, target, problem,
                      layout, plan, fits ? nullptr : layout.planner_scratch(plan));
}

}  // namespace foveal::cuda
