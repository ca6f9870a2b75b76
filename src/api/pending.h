// Back-end symbols that may not be in the tree yet.
#pragma once

#include "cpu/backend.h"
#include "cuda/backend.h"

// NOLINTBEGIN(readability-redundant-declaration)
namespace foveal::cpu {
[[gnu::weak]] core::Target target();
[[gnu::weak]] const char* instruction_set();
[[gnu::weak]] extern const core::AttentionKernel kAttention;
[[gnu::weak]] extern const core::IndexKernel kIndexer;
[[gnu::weak]] decltype(merge_partials) merge_partials;
[[gnu::weak]] decltype(top_k_scratch_bytes) top_k_scratch_bytes;
[[gnu::weak]] decltype(top_k) top_k;
[[gnu::weak]] decltype(merge) merge;
[[gnu::weak]] decltype(write_cache) write_cache;
[[gnu::weak]] decltype(read_cache) read_cache;
[[gnu::weak]] decltype(dropout_mask) dropout_mask;
}  // namespace foveal::cpu

namespace foveal::cuda {
namespace sm90 {
[[gnu::weak]] extern const core::AttentionKernel kFewRows;
[[gnu::weak]] extern const core::AttentionKernel kLatent;
}  // namespace sm90
namespace sm80 {
[[gnu::weak]] extern const core::AttentionKernel kAttention;
}  // namespace sm80
[[gnu::weak]] decltype(merge_partials) merge_partials;
}  // namespace foveal::cuda
// NOLINTEND(readability-redundant-declaration)
