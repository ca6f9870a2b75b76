#include "cpu/parallel_for.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "core/portable.h"

namespace foveal::cpu {
namespace {

/// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
std::atomic<bool> pool_is_lost = false;

void watch_for_forks() {
  [[maybe_unused]] static const int status = pthread_atfork(nullptr, nullptr, [] { pool_is_lost = true; });
}

}  // namespace

int available_threads() { return pool_is_lost ? 1 : omp_get_max_threads(); }

void run_in_parallel(int threads, int64_t count, int64_t grain, const void* body,
                     void (*call)(const void* body, int64_t index, int thread)) {
  grain = std::max<int64_t>(grain, 1);
  const int64_t takers = std::min<int64_t>(threads, core::ceil_div(count, grain));
  if (takers <= 1 || pool_is_lost) {
    for (int64_t index = 0; index < count; ++index) call(body, index, 0);
    return;
  }
  watch_for_forks();
  std::atomic<int64_t> next = 0;
  // Always the whole team: asking for a smaller one makes the pool end threads and start them again.
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      for (int64_t index = begin; index < std::min(begin + grain, count); ++index) call(body, index, thread);
    }
  }
}

}  // namespace foveal::cpu
