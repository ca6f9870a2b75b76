// The little that code needs to compile for both host and device.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#define FOVEAL_HD __host__ __device__ __forceinline__
#define FOVEAL_ROLLED _Pragma("unroll 1")
#else
#define FOVEAL_HD inline
#define FOVEAL_ROLLED
#endif

namespace foveal::core {

using std::bit_cast;
using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr int kMaxInt = std::numeric_limits<int>::max();

/// `std::min` and `std::max` take references, which device code cannot have to a constant.
template <class T>
FOVEAL_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FOVEAL_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

/// For `low <= high`.
FOVEAL_HD constexpr int clamp_to_int(int64_t value, int low, int high) {
  return static_cast<int>(lesser<int64_t>(greater<int64_t>(value, low), high));
}

/// For `count >= 0`; does not overflow.
template <class T>
FOVEAL_HD constexpr T ceil_div(T count, T step) {
  return count > 0 ? (count - 1) / step + 1 : 0;
}

template <class T>
FOVEAL_HD constexpr T round_up(T count, T step) {
  return ceil_div(count, step) * step;
}

/// Reads from any address, aligned or not.
template <class T>
FOVEAL_HD T load_unaligned(const void* address) {
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
FOVEAL_HD T load_aligned(const void* address) {
  return load_unaligned<T>(__builtin_assume_aligned(address, sizeof(T)));
}

/// What has been written to memory is read again after this, and holds no register meanwhile.
FOVEAL_HD void forget_stores() { asm volatile("" ::: "memory"); }

/// The half-open range [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  FOVEAL_HD int size() const { return end - begin; }
  FOVEAL_HD bool empty() const { return end <= begin; }
  FOVEAL_HD bool contains(int position) const { return begin <= position && position < end; }
  FOVEAL_HD Range intersect(Range other) const {
    const int first = greater(begin, other.begin);
    return {first, greater(first, lesser(end, other.end))};
  }
};

/// Divides numbers in [0, 2^31) by one multiplication: a GPU has no integer divider.
class Divisor {
 public:
  Divisor() = default;

  /// An empty axis divides as 1.
  explicit Divisor(int value) : value_(greater(value, 1)) {
    shift_ += static_cast<int>(std::bit_width(static_cast<uint32_t>(value_ - 1)));
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, static_cast<uint64_t>(value_)));
  }

  FOVEAL_HD int value() const { return value_; }
  FOVEAL_HD int quotient(int number) const {
    return static_cast<int>((uint64_t{multiplier_} * static_cast<uint32_t>(number)) >> shift_);
  }
  FOVEAL_HD int remainder(int number) const { return number - quotient(number) * value_; }

 private:
  int value_ = 1;
  int shift_ = 31;
  uint32_t multiplier_ = 1U << 31;
};

}  // namespace foveal::core
