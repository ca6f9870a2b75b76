// Fetches the next block's rows while the current one is multiplied. Requests are spread over the arithmetic:
// a burst would fill the core's few miss buffers and stall it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace foveal::cpu {

inline constexpr int kCacheLine = 64;

class Prefetcher {
 public:
  void clear() { count_ = next_ = 0; }

  void add(const uint8_t* begin, int64_t bytes) {
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(begin) % kCacheLine);
    const auto lines =
        static_cast<int>(std::min<int64_t>((offset + bytes - 1) / kCacheLine + 1, kCapacity - count_));
    const uint8_t** const added = lines_ + count_;
    for (int i = 0; i < lines; ++i) added[i] = begin - offset + int64_t{i} * kCacheLine;
    count_ += lines;
  }

  /// Paces the lines to last for so many multiply-adds.
  void spread_over(int64_t products) { pace_ = static_cast<float>(count_) / static_cast<float>(products); }

  /// How many lines go with so many multiply-adds.
  int share(int products) const { return static_cast<int>(pace_ * static_cast<float>(products) + 0.99F); }

  void fetch(int lines) {
    const int end = std::min(next_ + lines, count_);
    for (int i = next_; i < end; ++i) __builtin_prefetch(lines_[i], 0, 2);
    next_ = end;
  }

 private:
  /// More would push the current block out of a small L2.
  static constexpr int kCapacity = 4096;

  int count_ = 0;
  int next_ = 0;
  float pace_ = 0;
  const uint8_t* lines_[kCapacity];
};

}  // namespace foveal::cpu
