#pragma once

#include "core/kernel.h"
#include "core/utility_problems.h"

namespace foveal::cuda {

/// The problems have the same slots.
void write_cache(std::span<const core::CacheProblem> problems, const core::Target& target);

}  // namespace foveal::cuda
