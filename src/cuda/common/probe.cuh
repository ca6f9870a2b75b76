// What the single-tile probes share. A probe runs one primitive on small integers, so its results are exact,
// and each thread checks the elements that the kernels take it to hold.
#pragma once

#include <memory>
#include <vector>

#include "core/numbers.h"
#include "cuda/device.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::probe {

struct Tally {
  int right = 0;
  int wrong = 0;

  FOVEAL_DEVICE void count(bool is_right) { atomicAdd(is_right ? &right : &wrong, 1); }
};

template <class T>
class DeviceCopy {
 public:
  explicit DeviceCopy(const std::vector<T>& values) : memory_(allocate(values.size() * sizeof(T)), release) {
    copy_and_wait(data(), values.data(), values.size() * sizeof(T), nullptr);
  }

  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
};

/// Runs one block, whose first argument is a `Tally`, on the target's stream.
template <auto kKernel, class... Arguments>
bool passes(int threads, size_t shared_bytes, const core::Target& target, const Arguments&... arguments) {
  Tally tally;
  const DeviceCopy<Tally> on_device({tally});
  launch<kKernel>({1, threads, shared_bytes}, target, on_device.data(), arguments...);
  copy_and_wait(&tally, on_device.data(), sizeof(Tally), target.stream);
  return tally.right > 0 && tally.wrong == 0;
}

FOVEAL_HD uint32_t scramble(int number) {
  const uint32_t product = static_cast<uint32_t>(number) * 0x9E3779B1U;
  return (product ^ product >> 15) * 0x85EBCA77U >> 16;
}

/// The operands of every product: integers from -4 to 4, in no pattern that a misplaced element could keep.
FOVEAL_DEVICE float left(int row, int depth) {
  return static_cast<float>(scramble(row << 10 | depth) % 9) - 4;
}
FOVEAL_DEVICE float right(int depth, int column) { return left(column + 1024, depth); }

template <DType kType, int kRows>
FOVEAL_DEVICE uint8_t* element_at(tile::Swizzled<kRows> matrix, int row, int column) {
  const int byte = column * core::element_bytes(kType);
  const SharedAddress address = matrix.chunk(row, byte / tile::kChunkBytes) + byte % tile::kChunkBytes;
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

/// By the whole block.
template <DType kType, int kRows, class Value>
FOVEAL_DEVICE void fill_matrix(tile::Swizzled<kRows> matrix, int columns, const Value& value) {
#pragma unroll 1
  for (int index = threadIdx.x; index < kRows * columns; index += blockDim.x) {
    const int row = index / columns;
    const int column = index % columns;
    core::store_element(element_at<kType>(matrix, row, column), 0, kType, value(row, column));
  }
}

template <DType kType, int kRows, class Value>
FOVEAL_DEVICE void check_matrix(tile::Swizzled<kRows> matrix, int columns, const Value& value, Tally& tally) {
#pragma unroll 1
  for (int index = threadIdx.x; index < kRows * columns; index += blockDim.x) {
    const int row = index / columns;
    const int column = index % columns;
    tally.count(core::load_element(element_at<kType>(matrix, row, column), 0, kType) == value(row, column));
  }
}

/// Each warp holds its own 16 rows.
FOVEAL_DEVICE int row_of(int sum) {
  return static_cast<int>(threadIdx.x / kWarpSize) * tile::kWarpRows + tile::fragment_row(tile::half_of(sum));
}

/// The left operand, as a product would leave it in registers.
template <DType kType>
FOVEAL_DEVICE void left_fragment(uint32_t (&fragment)[4], int step) {
  float sums[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = left(row_of(i), 16 * step + tile::fragment_column(i));
  tile::pack_fragment<kType>(fragment, sums, 0);
}

inline __device__ __noinline__ void check_sum(float sum, int index, int depth, Tally& tally) {
  float expected = 0;
#pragma unroll 1
  for (int k = 0; k < depth; ++k) expected += left(row_of(index), k) * right(k, tile::fragment_column(index));
  tally.count(sum == expected);
}

template <int kCount>
FOVEAL_DEVICE void check_product(const float (&sums)[kCount], int depth, Tally& tally) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) check_sum(sums[i], i, depth, tally);
}

}  // namespace foveal::cuda::probe
