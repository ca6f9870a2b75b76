#include "cpu/forks.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace foveal::cpu {
namespace {

/// Linux marks a process that has forked and not called `exec`, in the ninth field of its status.
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // The second is a name in brackets.
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  return fields >> flags && (flags & kForkedWithoutExec) != 0;
}

const pid_t kLoadedIn = getpid();
const bool kWasForked = was_forked_before_loading();

class Deputy {
 public:
  Deputy() {
    std::thread([this] { serve(); }).detach();
  }

  bool is_alive() const { return process_ == getpid(); }

  void run(const std::function<void()>& work, Interruption& interruption) {
    std::unique_lock lock(mutex_);
    work_ = &work;
    changed_.notify_one();
    while (!changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return work_ == nullptr; })) {
      interruption.requested();
    }
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return work_ != nullptr; });
      lock.unlock();
      (*work_)();
      lock.lock();
      work_ = nullptr;
      changed_.notify_one();
    }
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* work_ = nullptr;
};

}  // namespace

bool came_through_fork() {
  const pid_t process = getpid();
  return (kWasForked || process != kLoadedIn) && gettid() == process;
}

void run_on_deputy(const std::function<void()>& work, Interruption& interruption) {
  // Never freed: it serves until the process ends, and a further fork leaves it without its thread.
  static Deputy* deputy = nullptr;
  if (deputy == nullptr || !deputy->is_alive()) deputy = new Deputy;
  deputy->run(work, interruption);
}

}  // namespace foveal::cpu
