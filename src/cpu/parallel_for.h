// The only place that starts threads. They are OpenMP's, so a process with PyTorch has one pool.
#pragma once

#include <cstdint>

namespace foveal::cpu {

/// How many threads a call may use now: `OMP_NUM_THREADS`, or `torch.set_num_threads`.
int available_threads();

/// `parallel_for` without its template.
void run_in_parallel(int threads, int64_t count, int64_t grain, const void* body,
                     void (*call)(const void* body, int64_t index, int thread));

/// Calls `body(index, thread)` for each index in [0, count), with `thread` in [0, threads). Idle threads take
/// the next `grain` indices, and a single share runs on the caller's thread. The body must not throw.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t grain, const Body& body) {
  run_in_parallel(threads, count, grain, &body, [](const void* erased, int64_t index, int thread) {
    (*static_cast<const Body*>(erased))(index, thread);
  });
}

}  // namespace foveal::cpu
