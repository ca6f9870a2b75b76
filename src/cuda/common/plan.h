// What runs before and after an attention kernel.
#pragma once

#include "core/kernel.h"
#include "core/plan_layout.h"

namespace foveal::cuda {

void plan(const core::AttentionProblem& problem, const core::PlanLayout& layout, void* memory, uint64_t stamp,
          const core::Target& target);
void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target);

}  // namespace foveal::cuda
