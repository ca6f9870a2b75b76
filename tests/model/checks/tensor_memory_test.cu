// The rules of tensor memory. Four warps store a left operand of ones, a fifth multiplies it by ones, and the
// four read the sums; twice over. Each test leaves one step out, or spoils one.
#include "checks/harness.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/ptx/tcgen05.cuh"

namespace foveal::cuda::checks {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;

constexpr unsigned kBlackwell = 3;
constexpr uint32_t kOnes = 0x3F803F80;
constexpr int kColumns = 128;
constexpr int kLeft = 64;

enum class Slip {
  kNone,
  kWrongQuarter,
  kLanesDisagree,
  kPastTheAllocation,
  kNoWaitForStores,
  kNoWaitForLoads,
  kNoFenceBeforeSync,
  kNoFenceBeforeProduct,
  kNoFenceBeforeLoad,
  kNoProxyFence,
  kNoCommit,
  kArrivalForCommit,
  kCommitByAnotherLane,
  kTwoShapes,
  kOperandFreedEarly,
  kHoppersDescriptor,
  kSparseBit,
  kBothGroups,
  kNotFreed,
  kFreedEarly,
};

struct Shared {
  uint32_t right[2048];
  uint64_t left_ready;
  uint64_t sums_ready;
  ptx::TensorAddress memory;
};

void fill(Shared& shared, uint32_t value) {
  for (int i = lane_index(); i < 2048; i += kWarpSize) shared.right[i] = value;
}

void issue(Shared& shared, Slip slip) {
  constexpr ptx::TensorProduct kProduct{ptx::ProductForm::kPlain, DType::kBFloat16, 128, 32};
  uint64_t right = ptx::operand_descriptor(shared_address(shared.right), 16, 1024, ptx::Swizzle::k128Bytes);
  if (slip == Slip::kHoppersDescriptor) right ^= uint64_t{1} << 46;
  const uint32_t first = kProduct.descriptor() | (slip == Slip::kSparseBit ? 4 : 0);
  const uint32_t second = slip == Slip::kTwoShapes ? first + (1 << 17) : first;
  if (lane_index() == 0) {
    model::issue_tensor_mma(
        {1, false, false, true, shared.memory, shared.memory + kLeft, right, first, false});
    model::issue_tensor_mma(
        {1, false, false, true, shared.memory, shared.memory + kLeft, right, second, true});
  }
  __syncwarp();
  const SharedAddress done = shared_address(&shared.sums_ready);
  if (lane_index() != (slip == Slip::kCommitByAnotherLane ? 1 : 0) || slip == Slip::kNoCommit) return;
  if (slip == Slip::kArrivalForCommit) {
    ptx::fence_before_sync();
    ptx::mbarrier_arrive(done);
  } else {
    slip == Slip::kBothGroups ? ptx::commit_tensor_work<2>(done) : ptx::commit_tensor_work<1>(done);
  }
}

void multiply(Shared& shared, Slip slip, uint32_t round) {
  ptx::mbarrier_wait(shared_address(&shared.left_ready), round, "left ready");
  if (slip != Slip::kNoFenceBeforeProduct) ptx::fence_after_sync();
  __syncwarp();
  issue(shared, slip);
  if (slip == Slip::kOperandFreedEarly && round == 1) fill(shared, 0);
}

void store_and_load(Shared& shared, Slip slip, uint32_t round, float* out) {
  const int quarter = slip == Slip::kWrongQuarter ? warp_index() ^ 1 : warp_index();
  const ptx::TensorAddress own = shared.memory + (quarter * kWarpSize << 16);
  float cells[32];
  for (float& cell : cells) cell = __uint_as_float(kOnes);
  ptx::store_lanes(own + kLeft + (slip == Slip::kPastTheAllocation ? kColumns : 0), cells);
  if (slip != Slip::kNoWaitForStores) ptx::wait_for_tensor_stores();
  if (slip != Slip::kNoFenceBeforeSync) ptx::fence_before_sync();
  ptx::mbarrier_arrive(shared_address(&shared.left_ready));
  ptx::mbarrier_wait(shared_address(&shared.sums_ready), round, "sums ready");
  if (slip != Slip::kNoFenceBeforeLoad) ptx::fence_after_sync();
  ptx::load_lanes(cells, own + (slip == Slip::kLanesDisagree ? lane_index() << 16 : 0));
  if (slip != Slip::kNoWaitForLoads) ptx::wait_for_tensor_loads();
  out[threadIdx.x] = cells[31];
}

__global__ void ones_by_ones(float* out, Slip slip) {
  auto& shared = dynamic_shared<Shared>();
  const bool is_issuer = warp_index() == 4;
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(shared_address(&shared.left_ready), kWarpgroupSize);
    ptx::mbarrier_init(shared_address(&shared.sums_ready), 1);
  }
  if (is_issuer) {
    ptx::allocate_tensor_memory<1>(shared_address(&shared.memory), kColumns);
    fill(shared, kOnes);
    if (slip != Slip::kNoProxyFence) ptx::fence_async_proxy();
  }
  __syncthreads();
  for (uint32_t round = 0; round < 2; ++round)
    is_issuer ? multiply(shared, slip, round) : store_and_load(shared, slip, round, out);
  ptx::fence_before_sync();
  if (slip != Slip::kFreedEarly) __syncthreads();
  if (is_issuer && slip != Slip::kNotFreed) ptx::free_tensor_memory<1>(shared.memory, kColumns);
}

class TensorMemory : public testing::Test {
 protected:
  void SetUp() override { cuCtxPushCurrent(&context_); }
  void TearDown() override { cuCtxPopCurrent(nullptr); }

 private:
  CUctx_st context_{kBlackwell};
};

std::vector<std::string> reports_of(Slip slip) {
  return over_seeds([&] { return report_of<ones_by_ones>({.warps = 5}, Memory<float>(128).data(), slip); });
}

TEST_F(TensorMemory, TheManualsPatternsPass) {
  const auto sums = over_seeds([] {
    const Memory<float> out(kWarpgroupSize);
    EXPECT_EQ(report_of<ones_by_ones>({.warps = 5}, out.data(), Slip::kNone), "");
    return out.values();
  });
  EXPECT_THAT(sums, Each(Each(32)));
}

TEST_F(TensorMemory, EachBreachIsReportedUnderEverySeed) {
  const std::pair<Slip, const char*> kReports[] = {
      {Slip::kWrongQuarter, "but its warp has lanes"},
      {Slip::kLanesDisagree, "lanes disagree about tcgen05.ld"},
      {Slip::kPastTheAllocation, "which is not allocated"},
      {Slip::kNoWaitForStores, "after a tcgen05.st of warp 0, with no tcgen05.wait between"},
      {Slip::kNoWaitForLoads, "after a tcgen05.ld of warp 0, with no tcgen05.wait between"},
      {Slip::kNoFenceBeforeSync, "with no tcgen05.fence::before_thread_sync between"},
      {Slip::kNoFenceBeforeProduct, "st of warp 0, with no tcgen05.fence::after_thread_sync between"},
      {Slip::kNoFenceBeforeLoad, "mma of warp 4, with no tcgen05.fence::after_thread_sync between"},
      {Slip::kNoProxyFence, "with no fence.proxy.async between"},
      {Slip::kNoCommit, "waits for mbarrier \"sums ready\""},
      {Slip::kArrivalForCommit, "with no wait for a tcgen05.commit between"},
      {Slip::kCommitByAnotherLane, "doesn't cover what other lanes have issued"},
      {Slip::kTwoShapes, "writes lane 0, column"},
      {Slip::kHoppersDescriptor, "a descriptor with a wrong bit"},
      {Slip::kSparseBit, "an instruction descriptor with a wrong bit"},
      {Slip::kBothGroups, "with cta_group::2 after ::1"},
      {Slip::kNotFreed, "has not freed its tensor memory"},
      {Slip::kFreedEarly, "frees lane"},
  };
  for (const auto& [slip, report] : kReports) EXPECT_THAT(reports_of(slip), Each(HasSubstr(report)));
}

TEST_F(TensorMemory, OperandsMayBeReadAsLateAsTheCommit) {
  EXPECT_THAT(reports_of(Slip::kOperandFreedEarly), Contains(HasSubstr("could still read it")));
}

TEST(TensorMemoryOnHopper, IsReported) {
  EXPECT_THAT(reports_of(Slip::kNone), Each(HasSubstr("runs tcgen05.alloc, which sm_90 lacks")));
}

/// Makes each sum 256 times its row plus its column, and returns column 5 of every lane.
template <ptx::TensorProduct kProduct>
__global__ void label_sums(float* out, int first_lane) {
  constexpr int kBlocks = kProduct.form == ptx::ProductForm::kPair ? 2 : 1;
  auto& shared = dynamic_shared<Shared>();
  const int rank = ptx::rank_in_cluster();
  const auto pair = [](float a, float b) { return __float_as_uint(a) >> 16 | __float_as_uint(b); };
  // Without a swizzle: a chunk of each row, and then one of zeros.
  auto* const chunks = reinterpret_cast<uint4*>(shared.right);
  chunks[threadIdx.x] = {pair(rank * kProduct.rows / 2 + threadIdx.x, 1), 0, 0, 0};
  chunks[128 + threadIdx.x] = {pair(256, rank * kProduct.columns / 2 + threadIdx.x), 0, 0, 0};
  chunks[256 + threadIdx.x] = chunks[384 + threadIdx.x] = {};
  ptx::fence_async_proxy();
  if (threadIdx.x == 0) ptx::mbarrier_init(shared_address(&shared.sums_ready), 1);
  if (warp_index() == 0) ptx::allocate_tensor_memory<kBlocks>(shared_address(&shared.memory), kColumns);
  ptx::cluster_arrive();
  ptx::cluster_wait();
  if (rank == 0 && threadIdx.x == 0) {
    const uint64_t left = ptx::operand_descriptor(shared_address(chunks), 4096, 128, ptx::Swizzle::kNone);
    ptx::tensor_mma<kProduct>(shared.memory + (first_lane << 16), left, left + 128, false);
    ptx::commit_tensor_work<kBlocks>(shared_address(&shared.sums_ready));
  }
  ptx::mbarrier_wait(shared_address(&shared.sums_ready), 0, "sums ready");
  ptx::fence_after_sync();
  float cells[32];
  ptx::load_lanes(cells, shared.memory + (warp_index() * kWarpSize << 16));
  ptx::wait_for_tensor_loads();
  out[rank * kWarpgroupSize + threadIdx.x] = cells[5];
  ptx::fence_before_sync();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  if (warp_index() == 0) ptx::free_tensor_memory<kBlocks>(shared.memory, kColumns);
}

/// The row and the column that a lane holds; the second block's lanes count from 128.
template <ptx::ProductForm kForm, int kRows>
std::pair<int, int> held_by(int lane, int first_lane = 0) {
  constexpr unsigned kBlocks = kForm == ptx::ProductForm::kPair ? 2 : 1;
  const Memory<float> out(kBlocks * kWarpgroupSize);
  EXPECT_EQ((report_of<label_sums<ptx::TensorProduct{kForm, DType::kBFloat16, kRows, 128}>>(
                {.warps = 4, .blocks = kBlocks, .cluster = kBlocks}, out.data(), first_lane)),
            "");
  const auto label = static_cast<int>(out.values()[lane]);
  return {label / 256, label % 256};
}

TEST_F(TensorMemory, SumsLieAsEachMSays) {
  using enum ptx::ProductForm;
  using Element = std::pair<int, int>;
  EXPECT_EQ((held_by<kPlain, 128>(100)), Element(100, 5));
  EXPECT_EQ((held_by<kPlain, 64>(99)), Element(51, 5));
  EXPECT_EQ((held_by<kPlain, 64>(115, 16)), Element(51, 5));
  EXPECT_EQ((held_by<kFolded, 64>(100)), Element(36, 69));
  EXPECT_EQ((held_by<kFolded, 32>(100)), Element(4, 101));
  EXPECT_EQ((held_by<kPair, 256>(228)), Element(228, 5));
  EXPECT_EQ((held_by<kPair, 128>(100)), Element(36, 69));
  EXPECT_EQ((held_by<kPair, 128>(138)), Element(74, 5));
}

}  // namespace
}  // namespace foveal::cuda::checks
