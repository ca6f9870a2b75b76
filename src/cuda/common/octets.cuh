// What the element-wise kernels share: a thread takes eight elements, with wide accesses where it can.
#pragma once

#include "core/kernel.h"
#include "core/quantize.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {

using core::kOctet;

inline constexpr int kElementwiseThreads = 256;

/// For a kernel that calls `for_each_index(count, ...)`.
inline LaunchShape elementwise_shape(int64_t count, const core::Target& target) {
  constexpr int kBlocksPerProcessor = 256;
  const int64_t blocks = core::ceil_div<int64_t>(count, kElementwiseThreads);
  return {static_cast<unsigned>(core::clamp_to_int(blocks, 1, kBlocksPerProcessor * target.processors)),
          kElementwiseThreads};
}

/// Waits for the previous kernel, then spreads [0, count) over the grid.
template <class Body>
FOVEAL_DEVICE void for_each_index(int64_t count, const Body& body) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t step = int64_t{gridDim.x} * kElementwiseThreads;
  for (int64_t index = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x; index < count;
       index += step) {
    body(index);
  }
}

/// The first `bytes` bytes of a `T` at any address; the others are zero. `T` is `uint32_t`, `uint64_t` or
/// `uint4`.
template <class T>
FOVEAL_DEVICE T load_bytes(const uint8_t* source, int bytes = sizeof(T)) {
  constexpr int kSize = sizeof(T);
  if (bytes >= kSize && reinterpret_cast<uintptr_t>(source) % kSize == 0)
    return *reinterpret_cast<const T*>(source);
  uint32_t words[kSize / 4] = {};
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < bytes) words[i / 4] |= uint32_t{source[i]} << i % 4 * 8;
  }
  return core::load_unaligned<T>(words);
}

template <class T>
FOVEAL_DEVICE void store_bytes(uint8_t* target, T value, int bytes = sizeof(T)) {
  constexpr int kSize = sizeof(T);
  if (bytes >= kSize && reinterpret_cast<uintptr_t>(target) % kSize == 0) {
    *reinterpret_cast<T*>(target) = value;
    return;
  }
  uint32_t words[kSize / 4];
  memcpy(words, &value, kSize);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < bytes) target[i] = static_cast<uint8_t>(words[i / 4] >> i % 4 * 8);
  }
}

/// Eight elements of fp32 or a 16-bit type, as they lie in memory. Those past the row's end are zero.
class Octet {
 public:
  Octet() = default;
  explicit FOVEAL_DEVICE Octet(uint4 pairs) : low_(pairs) {}

  FOVEAL_DEVICE Octet(const uint8_t* row, DType type, int column, int width) {
    const int size = core::element_bytes(type);
    low_ = load_bytes<uint4>(row + column * size, (width - column) * size);
    if (type == DType::kFloat32)
      high_ = load_bytes<uint4>(row + column * size + 16, (width - column) * size - 16);
  }

  FOVEAL_DEVICE Octet(const float (&values)[kOctet], DType type) {
    const auto bits = [&](int i) { return __float_as_uint(values[i]); };
    const auto pack = [&](auto convert) {
      const auto pair = [&](int i) { return convert(values[i]) | uint32_t{convert(values[i + 1])} << 16; };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    };
    if (type == DType::kFloat32) {
      low_ = {bits(0), bits(1), bits(2), bits(3)};
      high_ = {bits(4), bits(5), bits(6), bits(7)};
    } else if (type == DType::kBFloat16) {
      low_ = pack([](float value) { return core::to_bf16(value); });
    } else {
      low_ = pack([](float value) { return core::to_fp16(value); });
    }
  }

  /// Its first 16 bytes.
  FOVEAL_DEVICE uint4 pairs() const { return low_; }

  FOVEAL_DEVICE void widen(DType type, float* values) const {
    const uint32_t words[kOctet] = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      float2 pair{__uint_as_float(words[i]), __uint_as_float(words[i + 1])};
      if (type == DType::kBFloat16) pair = ptx::unpack<DType::kBFloat16>(words[i / 2]);
      if (type == DType::kFloat16) pair = ptx::unpack<DType::kFloat16>(words[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  FOVEAL_DEVICE bool has_bf16_nan() const {
    const auto carries = [](uint32_t pair) { return (pair & 0x7FFF7FFFU) + 0x007F007FU; };
    return ((carries(low_.x) | carries(low_.y) | carries(low_.z) | carries(low_.w)) & 0x80008000U) != 0;
  }

  FOVEAL_DEVICE Octet converted(DType from, DType to) const {
    if (from == to) return *this;
    float values[kOctet];
    widen(from, values);
    return {values, to};
  }

  FOVEAL_DEVICE void store(uint8_t* row, DType type, int column, int width) const {
    const int size = core::element_bytes(type);
    store_bytes(row + column * size, low_, (width - column) * size);
    if (type == DType::kFloat32) store_bytes(row + column * size + 16, high_, (width - column) * size - 16);
  }

 private:
  uint4 low_{};
  uint4 high_{};  ///< Only fp32 needs it.
};

}  // namespace foveal::cuda
