// OpenMP keeps a pool for each thread that has led a team, for any library of the process. A forked child
// inherits the forking thread's pool without its threads, and would wait for them for ever. A new thread has
// none.
#pragma once

#include <functional>

#include "cpu/interruption.h"

namespace foveal::cpu {

/// Whether this thread is the one that a fork copied, before or after Foveal was loaded.
bool came_through_fork();

/// Runs `work` on a thread that was started in this process, and waits. Only for the thread above.
void run_on_deputy(const std::function<void()>& work, Interruption& interruption);

}  // namespace foveal::cpu
