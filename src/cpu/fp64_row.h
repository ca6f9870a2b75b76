// One query row's attention in fp64, which no input of any type can overflow. It is slow, and serves the rows
// for which the products found no finite result.
#pragma once

#include "core/attention_problem.h"
#include "cpu/interruption.h"

namespace foveal::cpu {

/// Reads just the keys that the row sees, and writes its output and statistics.
void attend_in_fp64(const core::AttentionProblem& problem, const core::Request& request, int kv_head, int row,
                    Interruption& interruption);

}  // namespace foveal::cpu
