// The planner on the device. Each block works out the whole plan and writes one lane of it, since one
// multiprocessor's stores would take longer than the planning.
#include "core/planner.h"
#include "cuda/common/plan.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

/// Every warp repeats the steps that all share, so more take longer.
constexpr int kMostThreads = 640;
/// The general planner needs more registers.
constexpr int kMostGeneralThreads = 512;

/// Beyond so many units, the writing of each lane is shared out too.
constexpr int kUnitsOfOneBlock = 384;
constexpr int kShares = 8;

/// The planner's scratch follows it, if that fits.
struct alignas(16) WarpSums {
  int64_t sums[kWarpSize];
};

struct BlockExecutor {
  template <class Step>
  static FOVEAL_DEVICE void for_each(int count, const Step& step) {
#pragma unroll 1
    for (int i = thread_index(); i < count; i += static_cast<int>(blockDim.x)) step(i);
    __syncthreads();
  }

  template <class Step>
  static FOVEAL_DEVICE void for_each_member(int lanes, const Step& step) {
#pragma unroll 1
    for (int lane = block_index(); lane < lanes; lane += static_cast<int>(gridDim.x)) step(lane);
  }

  static FOVEAL_DEVICE core::Range share_of(int count) {
    const int each = gridDim.y > 1 ? count / kShares : 0;
    const int begin = each * static_cast<int>(blockIdx.y);
    return {begin, blockIdx.y + 1 == gridDim.y ? count : begin + each};
  }

  template <class Count>
  static FOVEAL_DEVICE Count sum_through_lane(Count value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += earlier;
    }
    return value;
  }

  static FOVEAL_DEVICE int sum_of_lanes(int value) { return __reduce_add_sync(kAllLanes, value); }
  static FOVEAL_DEVICE int64_t sum_of_lanes(int64_t value) {
    return __shfl_sync(kAllLanes, sum_through_lane(value), kWarpSize - 1);
  }

  /// Replaces each value by the sum of those before it, and writes the total after them.
  template <class Count>
  static FOVEAL_DEVICE void sum_before(Count* values, int count) {
    Count* const warp_sums = &dynamic_shared<Count>();
    const int warp = thread_index() / kWarpSize;
    Count before = 0;
#pragma unroll 1
    for (int i = thread_index(); i - thread_index() <= count; i += static_cast<int>(blockDim.x)) {
      const Count own = i < count ? values[i] : 0;
      const Count through = sum_through_lane(own);
      if (lane_index() == kWarpSize - 1) warp_sums[warp] = through;
      __syncthreads();
      const Count of_warp =
          lane_index() * kWarpSize < static_cast<int>(blockDim.x) ? warp_sums[lane_index()] : 0;
      const Count earlier_warps = sum_of_lanes(lane_index() < warp ? of_warp : 0);
      if (i <= count) values[i] = before + earlier_warps + through - own;
      before += sum_of_lanes(of_warp);
      __syncthreads();
    }
  }

  static FOVEAL_DEVICE int add(int& counter, int value) { return atomicAdd(&counter, value); }
  static FOVEAL_DEVICE void raise(int& largest, int value) { atomicMax(&largest, value); }
};

/// `scratch` is null if it fits in shared memory, as it does for the usual planner.
template <bool kUsualFormat, bool kMayRank = true>
__global__ __launch_bounds__(kUsualFormat ? kMostThreads : kMostGeneralThreads,
                             1) void plan_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                 const __grid_constant__ core::PlannerTask task,
                                                 void* scratch) {
  ptx::wait_for_previous_kernel();
  // Letting the next kernel in before the end makes the two slower.
  core::write_plan<kUsualFormat, BlockExecutor, kMayRank>(
      problem, task, kUsualFormat || scratch == nullptr ? &dynamic_shared<WarpSums>() + 1 : scratch);
}

__global__ void note_requests_kernel(const __grid_constant__ core::AttentionProblem problem, int count,
                                     core::PlanHeader* header, uint64_t stamp, core::Request* requests) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (thread_index() == 0) *header = {stamp, 0, 0, 0};
  BlockExecutor::for_each(count, [&](int index) { requests[index] = problem.request(index); });
}

int threads_for(int64_t steps, int most) {
  return core::round_up(core::clamp_to_int(steps, 1, most), kWarpSize);
}

}  // namespace

void plan(const core::AttentionProblem& problem, const core::PlanLayout& layout, void* memory, uint64_t stamp,
          const core::Target& target) {
  if (layout.part_count == 0) {
    return launch<note_requests_kernel>({1, threads_for(layout.requests, kMostGeneralThreads)}, target,
                                        problem, layout.requests, static_cast<core::PlanHeader*>(memory),
                                        stamp, static_cast<core::Request*>(layout.tail(memory)));
  }
  const core::PlannerTask task(layout, memory, stamp);
  const int64_t steps =
      std::max<int64_t>(task.most_units + int64_t{2} * task.most_teams + kWarpSize, task.requests);
  const auto blocks = static_cast<unsigned>(std::max(layout.parts[0].members(), layout.parts[1].members()));
  const auto fits = [&](size_t bytes) { return bytes <= static_cast<size_t>(target.shared_bytes); };
  const size_t usual_bytes = sizeof(WarpSums) + core::PlannerScratch<true>::bytes(layout);
  if (core::is_usual_to_plan(problem, layout) && fits(usual_bytes)) {
    const LaunchShape shape{dim3(blocks, task.most_units > kUnitsOfOneBlock ? kShares : 1),
                            threads_for(steps, kMostThreads), usual_bytes};
    // Even to jump over the ranking would cost a decode's planner a fetch of cold code.
    const bool may_rank = layout.parts[0].tiling.ranked_keys > 0 || layout.parts[1].tiling.ranked_keys > 0;
    return may_rank ? launch<plan_kernel<true>>(shape, target, problem, task, nullptr)
                    : launch<plan_kernel<true, false>>(shape, target, problem, task, nullptr);
  }
  const size_t bytes = sizeof(WarpSums) + core::PlannerScratch<false>::bytes(layout);
  launch<plan_kernel<false>>({fits(bytes) ? blocks : 1, threads_for(steps, kMostGeneralThreads),
                              fits(bytes) ? bytes : sizeof(WarpSums)},
                             target, problem, task, fits(bytes) ? nullptr : layout.tail(memory));
}

}  // namespace foveal::cuda
