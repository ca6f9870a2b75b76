// Single-tile probes of Hopper's primitives.
#include <numeric>

#include "cuda/backend.h"
#include "cuda/common/probe.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::sm90 {
namespace {

using probe::Tally;
using ptx::Major;

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;

// The product spans two panels along each axis that a descriptor steps through.
constexpr int kRows = 64;
constexpr int kColumns = 128;
constexpr int kSteps = 8;

struct Operands {
  uint8_t left[kRows * kSteps * tile::kStepBytes];
  uint8_t right[kColumns * kSteps * tile::kStepBytes];
};

/// Where the left operand lies.
enum class Left { kKMajor, kMnMajor, kChunked, kRegisters };

template <DType kType, Left kLeft, Major kRight>
__global__ void wgmma_probe(Tally* tally) {
  ptx::wait_for_previous_kernel();
  constexpr int kDepth = kSteps * tile::kStepBytes / core::element_bytes(kType);
  constexpr bool kLeftIsMn = kLeft == Left::kMnMajor;
  constexpr bool kRightIsMn = kRight == Major::kMN;
  const tile::Swizzled<kLeftIsMn ? kDepth : kRows> left{shared_address(dynamic_shared<Operands>().left)};
  const tile::Swizzled<kRightIsMn ? kDepth : kColumns> right{
      shared_address(dynamic_shared<Operands>().right)};
  const tile::Chunked chunked{left.base};

  probe::fill_matrix<kType>(right, kRightIsMn ? kColumns : kDepth, [](int i, int j) {
    return kRightIsMn ? probe::right(i, j) : probe::right(j, i);
  });
  [[maybe_unused]] uint32_t fragments[kSteps][4];
  if constexpr (kLeft == Left::kKMajor || kLeftIsMn) {
    probe::fill_matrix<kType>(left, kLeftIsMn ? kRows : kDepth,
                              [](int i, int j) { return kLeftIsMn ? probe::left(j, i) : probe::left(i, j); });
  } else {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      probe::left_fragment<kType>(fragments[step], step);
      // The store also keeps the compiler from making a fragment between two products.
      ptx::store_matrices(chunked.fragment(warp_index() * tile::kWarpRows, step), fragments[step]);
    }
  }
  ptx::fence_async_proxy();
  __syncthreads();

  float sums[kColumns / 2];
  tile::fill(sums, core::not_a_number());  // The first step must not accumulate.
  ptx::pin(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t b = kRightIsMn ? right.row_step(step) : right.column_step(step);
    if constexpr (kLeft == Left::kRegisters) {
      ptx::wgmma_from_registers<kType, kRight>(sums, fragments[step], b, step > 0);
    } else if constexpr (kLeftIsMn) {
      ptx::wgmma<kType, Major::kMN, kRight>(sums, left.row_step(step), b, step > 0);
    } else {
      const uint64_t a = kLeft == Left::kChunked ? chunked.column_step(step) : left.column_step(step);
      ptx::wgmma<kType, Major::kK, kRight>(sums, a, b, step > 0);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait();
  ptx::pin(sums);
  probe::check_product(sums, kDepth, *tally);
}

template <DType kType, Left kLeft, Major kRight>
bool multiplies(const core::Target& target) {
  return probe::passes<wgmma_probe<kType, kLeft, kRight>>(kWarpgroupSize, sizeof(Operands), target);
}

/// Transposed, each 8 x 8 matrix turns over in its place.
template <bool kTranspose>
__global__ void store_probe(Tally* tally) {
  ptx::wait_for_previous_kernel();
  const tile::Swizzled<kRows> matrix{shared_address(dynamic_shared<Operands>().left)};
  for (int step = 0; step < kSteps; ++step) {
    uint32_t fragment[4];
    probe::left_fragment<kBf16>(fragment, step);
    ptx::store_matrices<kTranspose>(matrix.fragment(warp_index() * tile::kWarpRows, step), fragment);
  }
  __syncthreads();
  const auto stored = [](int row, int column) {
    return kTranspose ? probe::left(row / 8 * 8 + column % 8, column / 8 * 8 + row % 8)
                      : probe::left(row, column);
  };
  probe::check_matrix<kBf16>(matrix, 16 * kSteps, stored, *tally);
}

// The copies read `kSourceRows` x `kColumns` fp16 elements whose codes count from 0.
constexpr int kSourceRows = 20;
constexpr int kBoxRows = 16;
constexpr int kFirstBoxRow = 8;  // So the box reaches past the last row.
constexpr int kStages = 3;
constexpr int kStageElements = kWarpSize * tile::kChunkBytes / 2;

struct CopyMemory {
  uint16_t elements[kBoxRows * kColumns];
  tile::BarrierRing<kStages> ready;
  tile::BarrierRing<kStages> free;
};

__global__ void box_probe(Tally* tally, const __grid_constant__ CUtensorMap map) {
  ptx::wait_for_previous_kernel();
  auto& shared = dynamic_shared<CopyMemory>();
  const tile::Swizzled<kBoxRows> matrix{shared_address(shared.elements)};
  probe::fill_matrix<kFp16>(matrix, kColumns, [](int, int) { return core::not_a_number(); });
  if (threadIdx.x == 0) shared.ready.init(1);
  ptx::fence_async_proxy();
  __syncthreads();
  if (ptx::elect_one()) {
    tile::Barrier& barrier = shared.ready[{}];
    barrier.arrive_expecting(sizeof(shared.elements));
    for (int panel = 0; panel < kColumns / tile::kPanelColumns; ++panel) {
      ptx::copy_box(matrix.line(0, panel), map, barrier.address(), panel * tile::kPanelColumns, kFirstBoxRow,
                    0, 0);
    }
  }
  shared.ready.wait({}, "the probe's box");
  const auto copied = [](int row, int column) {
    const int source_row = kFirstBoxRow + row;
    return source_row < kSourceRows ? core::from_fp16(static_cast<uint16_t>(source_row * kColumns + column))
                                    : 0;
  };
  probe::check_matrix<kFp16>(matrix, kColumns, copied, *tally);
}

/// One warp copies and another checks, for over three laps.
__global__ void ring_probe(Tally* tally, const uint16_t* source) {
  ptx::wait_for_previous_kernel();
  auto& shared = dynamic_shared<CopyMemory>();
  if (threadIdx.x == 0) {
    shared.ready.init(kWarpSize);
    shared.free.init(1);
  }
  __syncthreads();
  const bool is_producer = warp_index() == 0;
  const int own = lane_index() * kStageElements / kWarpSize;
  tile::RingPosition<kStages> position;
  for (int first = 0; first < kSourceRows * kColumns; first += kStageElements, position.advance()) {
    uint16_t* const chunk = shared.elements + position.stage() * kStageElements + own;
    if (is_producer) {
      shared.free.wait_for_last_lap(position, "the probe's free stage");
      ptx::copy_async(shared_address(chunk), source + first + own);
      shared.ready[position].arrive_after_copies();
    } else {
      shared.ready.wait(position, "the probe's ready stage");
      __nanosleep(2000);  // A producer that doesn't wait overwrites the stage meanwhile.
      tally->count(*chunk == first + own);
      shared.free[position].arrive_as_warp();
    }
  }
  __syncthreads();
}

}  // namespace

std::vector<Probe> run_probes(const core::Target& target) {
  std::vector<uint16_t> codes(kSourceRows * kColumns);
  std::iota(codes.begin(), codes.end(), 0);
  const probe::DeviceCopy<uint16_t> source(codes);
  const auto map =
      map_rows(source.data(), 2, kColumns, {{{kSourceRows, 2 * kColumns, kBoxRows}, {1, 0}, {1, 0}}});
  return {
      {"wgmma, K-major operands, bf16", multiplies<kBf16, Left::kKMajor, Major::kK>(target)},
      {"wgmma, K-major operands, e4m3", multiplies<DType::kFloat8E4m3, Left::kKMajor, Major::kK>(target)},
      {"wgmma, registers by MN-major, fp16", multiplies<kFp16, Left::kRegisters, Major::kMN>(target)},
      {"wgmma, chunked by MN-major, bf16", multiplies<kBf16, Left::kChunked, Major::kMN>(target)},
      {"wgmma, MN-major by K-major, bf16", multiplies<kBf16, Left::kMnMajor, Major::kK>(target)},
      {"stmatrix", probe::passes<store_probe<false>>(kWarpgroupSize, sizeof(Operands), target)},
      {"transposed stmatrix", probe::passes<store_probe<true>>(kWarpgroupSize, sizeof(Operands), target)},
      {"TMA's swizzle and its zeros",
       map && probe::passes<box_probe>(kWarpSize, sizeof(CopyMemory), target, *map)},
      {"a ring of barriers",
       probe::passes<ring_probe>(2 * kWarpSize, sizeof(CopyMemory), target, source.data())},
  };
}

}  // namespace foveal::cuda::sm90
