// Fetches the next block's rows while the current one is multiplied. Requests are spread over the arithmetic:
// a burst would fill the core's few miss buffers and stall it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace foveal::cpu {

inline constexpr int kCacheLine = 64;

/// Takes a number, since a line may start before the cache does.
inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

/// Requests that an inner loop makes, one a turn.
struct Trickle {
  uintptr_t address;
  uintptr_t step;

  void fetch() { prefetch_line(std::exchange(address, address + step)); }
};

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
      prefetch_line(span.begin);
    }
    current_ = span;
  }

  /// Like `fetch`, but leaves what it can to a loop of `turns`, which is smoother still.
  Trickle fetch_during(int lines, int turns) {
    if (static_cast<int64_t>(current_.end - current_.begin) <= int64_t{lines} * kCacheLine) {
      fetch(lines);
      return {reinterpret_cast<uintptr_t>(this), 0};
    }
    if (lines > turns) fetch(lines - turns);
    const int bytes = std::min(lines, turns) * kCacheLine;
    return {std::exchange(current_.begin, current_.begin + bytes),
            static_cast<uintptr_t>((bytes + turns - 1) / turns)};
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
