// Cuts a call's scratch memory into arrays. Without memory it only counts, so a size and its use cannot
// disagree.
#pragma once

#include "core/portable.h"
#include "cpu/prefetcher.h"

namespace foveal::cpu {

class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(void* memory, size_t offset = 0) : memory_(static_cast<uint8_t*>(memory) + offset) {}

  /// Starts a cache line, and may hold anything.
  template <class T>
  T* take(int64_t count) {
    T* const array = memory_ != nullptr ? reinterpret_cast<T*>(memory_ + bytes_) : nullptr;
    bytes_ += core::round_up<size_t>(static_cast<size_t>(count) * sizeof(T), kCacheLine);
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  uint8_t* memory_ = nullptr;
  size_t bytes_ = 0;
};

/// What `Worker(scratch, arguments...)` takes.
template <class Worker, class... Arguments>
size_t scratch_bytes_of(const Arguments&... arguments) {
  Scratch counter;
  [[maybe_unused]] const Worker worker(counter, arguments...);
  return counter.bytes();
}

/// Floats from one row to the next: an odd number of cache lines, so that a column spreads over all cache
/// sets.
inline int padded_stride(int width) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  return (core::ceil_div(width, kLineFloats) | 1) * kLineFloats;
}

}  // namespace foveal::cpu
