// Lets a caller stop a long call. Only the caller's thread may ask it, as Python's signal handlers require;
// the other threads learn the answer from a flag.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <thread>

namespace foveal::cpu {

/// Lives on the caller's thread for the length of a call.
class Interruption {
 public:
  /// `poll` stops the call by throwing. It may be empty.
  explicit Interruption(const std::function<void()>& poll);
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  /// That of the call which this thread is making.
  static Interruption& current();

  /// Whether to drop the work. Any thread may ask, and each must, several times a second.
  bool requested();
  /// Keeps the caller's thread polling until the others have brought `left` down to 0.
  void watch(const std::atomic<int>& left);
  /// Throws what `poll` threw, if it did.
  void rethrow() const;

 private:
  using Clock = std::chrono::steady_clock;

  Interruption() = default;

  const std::function<void()>* poll_ = nullptr;
  Interruption* outer_ = nullptr;
  std::thread::id caller_;
  Clock::time_point next_poll_;
  std::atomic<bool> is_requested_ = false;
  std::exception_ptr reason_;
};

}  // namespace foveal::cpu
