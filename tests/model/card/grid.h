// Runs a kernel's grid.
#pragma once

#include <optional>
#include <string>

#include "card/machine.h"

namespace foveal::model {

/// Returns the report of a fault or a deadlock.
std::optional<std::string> run_grid(const Launch& launch, int processors);

}  // namespace foveal::model
