#include "cpu/parallel_for.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "core/portable.h"
#include "cpu/forks.h"
#include "cpu/interruption.h"

namespace foveal::cpu {

int available_threads() { return omp_get_max_threads(); }

void run_in_parallel(int threads, int64_t count, int64_t grain, const void* body,
                     void (*call)(const void* body, int64_t index, int thread)) {
  grain = std::max<int64_t>(grain, 1);
  Interruption& interruption = Interruption::current();
  std::atomic<int64_t> next = 0;
  const auto take_shares = [&](int thread) {
    for (int64_t begin = next.fetch_add(grain); begin < count && !interruption.requested();
         begin = next.fetch_add(grain)) {
      for (int64_t index = begin; index < std::min(begin + grain, count); ++index) call(body, index, thread);
    }
  };
  // Always the whole team: asking for a smaller one makes the pool end threads and start them again.
  const auto run_team = [&](bool is_led_by_caller) {
    std::atomic<int> busy = 0;
#pragma omp parallel num_threads(threads)
    {
      ++busy;
      take_shares(omp_get_thread_num());
      --busy;
      if (is_led_by_caller && omp_get_thread_num() == 0) interruption.watch(busy);
    }
  };

  if (std::min<int64_t>(threads, core::ceil_div(count, grain)) <= 1) {
    take_shares(0);
  } else if (came_through_fork()) {
    run_on_deputy([&] { run_team(false); }, interruption);
  } else {
    run_team(true);
  }
  interruption.rethrow();
}

}  // namespace foveal::cpu
