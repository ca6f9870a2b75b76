// Vector clocks: which writes to shared memory are ordered before a warp's next instruction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

namespace foveal::model {

/// The last write to 16 bytes. Each warp is two writers: its own stores, and its asynchronous copies.
struct Stamp {
  uint16_t writer = 0;
  bool needs_fence = false;  ///< It went through the generic proxy.
  uint32_t time = 0;
};

inline constexpr Stamp kInFlight{0, false, std::numeric_limits<uint32_t>::max()};

class Clock {
 public:
  explicit Clock(int writers = 0) : times_(writers) {}

  uint32_t time(int writer) const { return times_[writer].seen; }
  bool has_seen(Stamp stamp) const { return stamp.time <= times_[stamp.writer].seen; }
  bool has_fenced(Stamp stamp) const { return stamp.time <= times_[stamp.writer].fenced; }

  void see(int writer, uint32_t time) { times_[writer].seen = std::max(times_[writer].seen, time); }
  void tick(int writer) { ++times_[writer].seen; }

  void fence(int writer) { times_[writer].fenced = times_[writer].seen; }
  void fence() {
    for (Times& times : times_) times.fenced = times.seen;
  }

  void join(const Clock& other) {
    for (size_t i = 0; i < times_.size(); ++i) {
      times_[i] = {std::max(times_[i].seen, other.times_[i].seen),
                   std::max(times_[i].fenced, other.times_[i].fenced)};
    }
  }

  void clear() { std::fill(times_.begin(), times_.end(), Times{}); }

 private:
  struct Times {
    uint32_t seen = 0;
    uint32_t fenced = 0;  ///< Up to here, a proxy fence lies between the write and now.
  };

  std::vector<Times> times_;
};

}  // namespace foveal::model
