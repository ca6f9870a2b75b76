// The parts of the module `foveal._core`.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::binding {

void bind_operations(nanobind::module_& module);
void bind_devices(nanobind::module_& module);

}  // namespace foveal::binding
