#include "cpu/interruption.h"

#include <algorithm>
#include <utility>

namespace foveal::cpu {
namespace {

/// A poll may have to wait some milliseconds for Python's lock.
constexpr std::chrono::milliseconds kPollInterval{200};

thread_local Interruption* innermost = nullptr;

}  // namespace

Interruption::Interruption(const std::function<void()>& poll)
    : poll_(poll ? &poll : nullptr),
      outer_(std::exchange(innermost, this)),
      caller_(std::this_thread::get_id()),
      next_poll_(Clock::now() + kPollInterval) {}

Interruption::~Interruption() {
  if (innermost == this) innermost = outer_;
}

Interruption& Interruption::current() {
  static Interruption never;
  return innermost != nullptr ? *innermost : never;
}

bool Interruption::requested() {
  if (is_requested_.load(std::memory_order_relaxed)) return true;
  if (poll_ == nullptr || std::this_thread::get_id() != caller_ || Clock::now() < next_poll_) return false;
  try {
    (*poll_)();
  } catch (...) {
    reason_ = std::current_exception();
    is_requested_ = true;
  }
  next_poll_ = Clock::now() + kPollInterval;
  return is_requested_;
}

void Interruption::watch(const std::atomic<int>& left) {
  if (poll_ == nullptr) return;
  const Clock::time_point start = Clock::now();
  while (left > 0 && !requested()) {
    // Oversleeping then costs little beside the wait so far.
    const Clock::duration waited = Clock::now() - start;
    if (waited < std::chrono::milliseconds(5)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, kPollInterval / 64));
    }
  }
}

void Interruption::rethrow() const {
  if (reason_) std::rethrow_exception(reason_);
}

}  // namespace foveal::cpu
