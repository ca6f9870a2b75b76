// One query row's attention in fp64, which no input of any type can overflow. It is slow, and serves the rows
// that the products cannot vouch for.
#pragma once

#include "core/attention_problem.h"
#include "cpu/interruption.h"

namespace foveal::cpu {

/// Whether a row has so few keys, and the first such large terms, that its best base-2 score may be mostly
/// their rounding.
bool may_have_cancelled(const core::AttentionProblem& problem, const core::Request& request, int kv_head,
                        core::QueryRow row, float best_score);

/// Reads just the keys that the row sees, and writes its output and statistics.
void attend_in_fp64(const core::AttentionProblem& problem, const core::Request& request, int kv_head, int row,
                    Interruption& interruption);

}  // namespace foveal::cpu
