// When wgmma may read its operands and write its sums. One warp fills a tile with ones, and a warpgroup
// squares it.
#include "checks/harness.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::checks {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::Ne;

constexpr int kChunks = 2 * 64;
constexpr uint32_t kOnes = 0x3F803F80;
constexpr float kSum = 16;

enum class Fence { kNone, kBeforeTheWriteLands, kByTheWriter, kBeforeTheReadersWait, kByTheReader };

struct Recipe {
  bool copies = false;
  Fence fence = Fence::kByTheWriter;
  bool waits_for_tile = true;
  bool waits_for_product = true;
  bool frees_early = false;
};

struct Shared {
  uint4 tile[kChunks];
  tile::Barrier ready;
  tile::Barrier free;
};

FOVEAL_DEVICE void produce(Shared& shared, const uint4* ones, Recipe recipe) {
  for (int i = lane_index(); i < kChunks; i += kWarpSize) {
    if (recipe.copies) {
      ptx::copy_async(shared_address(&shared.tile[i]), ones);
    } else {
      shared.tile[i] = *ones;
    }
  }
  ptx::commit_copies();
  if (recipe.fence == Fence::kBeforeTheWriteLands) ptx::fence_async_proxy();
  ptx::wait_for_copies();
  if (recipe.fence == Fence::kByTheWriter) ptx::fence_async_proxy();
  shared.ready.arrive_as_warp();
  shared.free.wait(0, "free");
  for (int i = lane_index(); i < kChunks; i += kWarpSize) shared.tile[i] = {};
}

__global__ void square(float* out, const uint4* ones, Recipe recipe) {
  auto& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.ready.init(1);
    shared.free.init(kWarpgroupSize / kWarpSize);
  }
  __syncthreads();
  if (warpgroup_index() == 1) return produce(shared, ones, recipe);

  if (recipe.fence == Fence::kBeforeTheReadersWait) ptx::fence_async_proxy();
  if (recipe.waits_for_tile) shared.ready.wait(0, "ready");
  if (recipe.fence == Fence::kByTheReader) ptx::fence_async_proxy();
  const uint64_t operand = tile::Chunked{shared_address(shared.tile)}.column_step(0);
  float sums[8] = {};
  ptx::wgmma_fence();
  ptx::wgmma<DType::kBFloat16>(sums, operand, operand);
  ptx::wgmma_commit();
  if (recipe.frees_early) shared.free.arrive_as_warp();
  if (recipe.waits_for_product) ptx::wgmma_wait();
  out[threadIdx.x] = sums[0];
  ptx::wgmma_wait();
  if (!recipe.frees_early) shared.free.arrive_as_warp();
}

std::string run(const Memory<float>& out, Recipe recipe) {
  const Memory ones(std::vector{uint4{kOnes, kOnes, kOnes, kOnes}});
  return report_of<square>({.warps = 5}, out.data(), ones.data(), recipe);
}

std::vector<std::vector<float>> sums_of(Recipe recipe) {
  return over_seeds([&] {
    const Memory<float> out(kWarpgroupSize);
    EXPECT_EQ(run(out, recipe), "");
    return out.values();
  });
}

std::vector<std::string> reports_of(Recipe recipe) {
  return over_seeds([&] { return run(Memory<float>(kWarpgroupSize), recipe); });
}

TEST(Wgmma, AFenceAnywhereBetweenTheWriteAndTheProductServes) {
  for (const bool copies : {false, true}) {
    for (const Fence fence : {Fence::kByTheWriter, Fence::kByTheReader})
      EXPECT_THAT(sums_of({copies, fence}), Each(Each(kSum)));
  }
}

TEST(Wgmma, AMissingOrEarlyFenceIsAlwaysReported) {
  const auto reported = Each(HasSubstr("with no fence.proxy.async between"));
  for (const bool copies : {false, true}) {
    for (const Fence fence : {Fence::kNone, Fence::kBeforeTheReadersWait})
      EXPECT_THAT(reports_of({copies, fence}), reported);
  }
  EXPECT_THAT(reports_of({true, Fence::kBeforeTheWriteLands}), reported);
}

TEST(Wgmma, AnOperandThatNoBarrierReleasedIsAlwaysPoison) {
  EXPECT_THAT(sums_of({.waits_for_tile = false}),
              Each(Each(testing::AnyOf(testing::IsNan(), testing::Gt(10 * kSum)))));
}

TEST(Wgmma, SumsMayArriveAsLateAsTheWait) {
  const auto sums = sums_of({.waits_for_product = false});
  EXPECT_THAT(sums, Contains(Contains(0)));
  EXPECT_THAT(sums, Contains(Contains(kSum)));
}

TEST(Wgmma, OperandsMayBeReadAsLateAsTheWait) {
  EXPECT_THAT(sums_of({.frees_early = true}), Contains(Contains(Ne(kSum))));
}

}  // namespace
}  // namespace foveal::cuda::checks
