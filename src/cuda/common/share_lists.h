#pragma once

#include "core/kernel.h"
#include "core/list_sharing.h"

namespace foveal::cuda {

/// Writes all that `sharing` points to.
void share_lists(const core::AttentionProblem& problem, const core::ListSharing& sharing,
                 const core::Target& target);

}  // namespace foveal::cuda
