#pragma once

#include "core/kernel.h"
#include "core/utility_problems.h"

namespace foveal::cuda {

void write_cache(const core::CacheProblem& problem, const core::Target& target);

}  // namespace foveal::cuda
