// Back-end symbols that may not be in the tree yet.
#pragma once

#include "cuda/backend.h"

// NOLINTBEGIN(readability-redundant-declaration)
namespace foveal::cuda {
namespace sm90 {
[[gnu::weak]] extern const core::AttentionKernel kFewRows;
[[gnu::weak]] extern const core::AttentionKernel kLatent;
}  // namespace sm90
[[gnu::weak]] decltype(merge_partials) merge_partials;
}  // namespace foveal::cuda
// NOLINTEND(readability-redundant-declaration)
