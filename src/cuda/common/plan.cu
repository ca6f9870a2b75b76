// The planner on the device: one block runs `core::Planner`.
#include "core/planner.h"
#include "cuda/common/plan.h"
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
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) step(i);
    __syncthreads();
  }

  template <int kLanes, class Combine>
  static FOVEAL_DEVICE int64_t scan_lanes(int64_t value, const Combine& combine) {
    __syncwarp();
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = combine(value, earlier);
    }
    return value;
  }

  /// Returns the combination of the values up to this thread's, and sets `total` to that of all.
  template <class Combine>
  FOVEAL_DEVICE int64_t scan(int64_t value, const Combine& combine, int64_t& total) const {
    const int warp = warp_index();
    value = scan_lanes<kWarpSize>(value, combine);
    if (lane_index() == kWarpSize - 1) warp_results[warp] = value;
    __syncthreads();
    const int64_t through = scan_lanes<kWarps>(warp_results[lane_index() % kWarps], combine);
    total = __shfl_sync(kAllLanes, through, kWarps - 1);
    const int64_t before = __shfl_sync(kAllLanes, through, max(warp - 1, 0));
    if (warp > 0) value = combine(value, before);
    __syncthreads();
    return value;
  }

  template <class Value>
  FOVEAL_DEVICE void prefix_sums(int count, int64_t* sums, const Value& value) const {
    if (threadIdx.x == 0) sums[0] = 0;
    int64_t before = 0;
#pragma unroll 1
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
#pragma unroll 1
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
template <bool kByCost>
__global__ __launch_bounds__(kThreads,
                             1) void plan_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                 const __grid_constant__ core::PlanLayout layout,
                                                 const core::PlanView plan, void* scratch) {
  int64_t* const shared = &dynamic_shared<int64_t>();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  core::Planner<kByCost>(problem, layout, plan, scratch != nullptr ? scratch : shared + kWarps)
      .run(BlockExecutor{shared});
}

}  // namespace

void plan(const core::AttentionProblem& problem, const core::PlanLayout& layout, const core::PlanView& plan,
          const core::Target& target) {
  const size_t scratch_bytes = layout.planner_scratch_bytes();
  const bool fits = scratch_bytes <= kSharedScratchBytes;
  const auto start = [&]<bool kByCost>() {
    launch<plan_kernel<kByCost>>({1, kThreads, kWarps * sizeof(int64_t) + (fits ? scratch_bytes : 0)}, target,
                                 problem, layout, plan, fits ? nullptr : layout.planner_scratch(plan));
  };
  layout.rule.splitting == core::Splitting::kByCost ? start.operator()<true>() : start.operator()<false>();
}

}  // namespace foveal::cuda
