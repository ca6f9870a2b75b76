// Fetches the next block's rows while the current one is multiplied. Requests are spread over the arithmetic:
// a burst would fill the core's few miss buffers and stall it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace foveal::cpu {

inline constexpr int kCacheLine = 64;

class Prefetcher {
 public:
  void clear() {
    count_ = next_ = 0;
    bytes_ = 0;
    current_ = {};
  }

  /// Whatever exceeds the capacity is left to the hardware.
  void add(const uint8_t* address, int64_t bytes) {
    if (count_ == kMaxSpans || bytes_ >= kMaxBytes) return;
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (count_ == 0 || spans_[count_ - 1].end != begin) spans_[count_++].begin = begin - begin % kCacheLine;
    spans_[count_ - 1].end = begin + static_cast<uintptr_t>(bytes);
    bytes_ += bytes;
  }

  /// Paces the requests to last for so many multiply-adds.
  void spread_over(int64_t products) {
    const int64_t lines = bytes_ / kCacheLine + count_ / 2;  // Spans need not start at a line.
    pace_ = static_cast<float>(lines) / static_cast<float>(products);
  }

  /// How many lines go with so many multiply-adds.
  int share(int products) const { return static_cast<int>(pace_ * static_cast<float>(products) + 0.95F); }

  void fetch(int lines) {
    Span span = current_;
    for (; lines > 0; --lines, span.begin += kCacheLine) {
      if (span.begin >= span.end) [[unlikely]] {
        if (next_ == count_) break;
        span = spans_[next_++];
      }
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may start before the cache does.
      __builtin_prefetch(reinterpret_cast<const void*>(span.begin), 0, 2);
    }
    current_ = span;
  }

 private:
  struct Span {
    uintptr_t begin;
    uintptr_t end;
  };

  static constexpr int kMaxSpans = 1024;
  /// More would push the current block out of a small L2.
  static constexpr int64_t kMaxBytes = 256 << 10;

  int count_;
  int next_;
  int64_t bytes_;
  float pace_;
  Span current_;
  Span spans_[kMaxSpans];
};

}  // namespace foveal::cpu
