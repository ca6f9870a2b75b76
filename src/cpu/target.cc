#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/routines.h"

namespace foveal::cpu {

core::Target target() {
  routines();  // A bad FOVEAL_CPU raises here, on the caller's thread and before anything is written.
  return {.device = {DeviceKind::kCpu, 0}, .processors = available_threads()};
}

const char* instruction_set() { return routines().instruction_set; }

}  // namespace foveal::cpu
