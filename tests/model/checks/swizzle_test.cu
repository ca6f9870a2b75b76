// The layouts that the probes leave out: TMA brings both operands in each swizzle, and wgmma multiplies them.
#include <cudaTypedefs.h>

#include "checks/harness.cuh"
#include "core/numbers.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::checks {
namespace {

using ptx::Major;

constexpr int kSide = 64;
constexpr int kRowBytes = 2 * kSide;

struct Operands {
  uint8_t matrices[2][kSide * kRowBytes];
  tile::Barrier full;
};

/// A matrix lies in panels of `span` bytes. Rows are M or N if it is K-major, and else K.
FOVEAL_DEVICE uint64_t describe(SharedAddress base, Major major, unsigned span, int step) {
  const unsigned panel = kSide * span;
  const unsigned eight_rows = 8 * span;
  const unsigned start =
      base + (major == Major::kK ? 32 * step / span * panel + 32 * step % span : 2 * step * eight_rows);
  const bool trades = major == Major::kMN && span == 16;
  const uint64_t mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
  return (start & 0x3FFFF) / 16 | (trades ? eight_rows : panel) / 16 << 16 |
         uint64_t{(trades ? panel : eight_rows) / 16} << 32 | mode << 62;
}

template <Major kMajor>
__global__ void multiply(float* out, const __grid_constant__ CUtensorMap map, unsigned span) {
  auto& shared = dynamic_shared<Operands>();
  if (threadIdx.x == 0) {
    shared.full.init(1);
    ptx::fence_async_proxy();
    shared.full.arrive_expecting(sizeof(shared.matrices));
    for (int matrix = 0; matrix < 2; ++matrix) {
      for (int byte = 0; byte < kRowBytes; byte += span)
        ptx::copy_box(shared_address(shared.matrices[matrix]) + byte * kSide, map, shared.full.address(),
                      byte / 2, 0, matrix, 0);
    }
  }
  __syncthreads();
  shared.full.wait(0, "full");
  float sums[kSide / 2] = {};
  ptx::pin(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSide / 16; ++step) {
    ptx::wgmma<DType::kBFloat16, kMajor, kMajor>(
        sums, describe(shared_address(shared.matrices[0]), kMajor, span, step),
        describe(shared_address(shared.matrices[1]), kMajor, span, step));
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait();
  ptx::pin(sums);
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) {
    const int row = tile::kWarpRows * warp_in_group() + tile::fragment_row(tile::half_of(i));
    out[row * kSide + tile::fragment_column(i)] = sums[i];
  }
}

float element(int matrix, int row, int column) {
  return static_cast<float>((row * 37 + column * column * 11 + row * column + matrix) % 13 - 6);
}

template <Major kMajor>
void expect_products(CUtensorMapSwizzle swizzle) {
  std::vector<uint16_t> codes;
  for (int i = 0; i < 2 * kSide * kSide; ++i)
    codes.push_back(core::to_bf16(element(i / kSide / kSide, i / kSide % kSide, i % kSide)));
  const Memory source(codes);
  const unsigned span = 16U << swizzle;
  const cuuint64_t sizes[] = {kSide, kSide, 2, 1};
  const cuuint64_t strides[] = {kRowBytes, kSide * kRowBytes, 16};
  const cuuint32_t box[] = {span / 2, kSide, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  ASSERT_EQ(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, source.data(), sizes, strides,
                                   box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            CUDA_SUCCESS);

  std::vector<float> expected(kSide * kSide);
  const auto at = [](int matrix, int index, int k) {
    return kMajor == Major::kK ? element(matrix, index, k) : element(matrix, k, index);
  };
  for (int i = 0; i < kSide * kSide; ++i) {
    for (int k = 0; k < kSide; ++k) expected[i] += at(0, i / kSide, k) * at(1, i % kSide, k);
  }
  const Memory<float> out(expected.size());
  EXPECT_EQ(
      report_of<multiply<kMajor>>({.warps = 4, .shared_bytes = sizeof(Operands)}, out.data(), map, span), "");
  EXPECT_EQ(out.values(), expected) << "with a span of " << span;
}

constexpr CUtensorMapSwizzle kSwizzles[] = {CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                            CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};

TEST(Swizzle, KMajorOperands) {
  for (const CUtensorMapSwizzle swizzle : kSwizzles) expect_products<Major::kK>(swizzle);
}

TEST(Swizzle, MnMajorOperands) {
  for (const CUtensorMapSwizzle swizzle : kSwizzles) expect_products<Major::kMN>(swizzle);
}

}  // namespace
}  // namespace foveal::cuda::checks
