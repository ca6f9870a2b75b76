// What the CUDA back end offers to dispatch. No CUDA type appears here.
#pragma once

#include <vector>

#include "core/append.h"
#include "core/kernel.h"
#include "core/utility_problems.h"

namespace foveal::cuda {

/// The verdict on one primitive, run on a single tile.
struct Probe {
  const char* name;
  bool passed;
};

namespace sm100 {
extern const core::AttentionKernel kLatent;
extern const core::IndexKernel kIndexer;
}  // namespace sm100

namespace sm90 {
extern const core::AttentionKernel kFewRowsClustered;
extern const core::AttentionKernel kFewRows;
extern const core::AttentionKernel kLatent;
extern const core::AttentionKernel kDense;
extern const core::AttentionKernel kLatentFp8;
extern const core::AttentionKernel kDenseFp8;
extern const core::IndexKernel kIndexer;
std::vector<Probe> run_probes(const core::Target& target);
}  // namespace sm90

namespace sm80 {
extern const core::AttentionKernel kAttention;
extern const core::IndexKernel kIndexer;
std::vector<Probe> run_probes(const core::Target& target);
}  // namespace sm80

size_t top_k_scratch_bytes(const core::TopKProblem& problem, const core::Target& target);
void top_k(const core::TopKProblem& problem, void* scratch, const core::Target& target);

size_t merge_scratch_bytes(const core::MergeProblem& problem);
void merge(const core::MergeProblem& problem, void* scratch, const core::Target& target);
void read_cache(const core::CacheProblem& problem, const core::Target& target);
void append(const core::AppendProblem& problem, const core::Target& target);
void dropout_mask(const core::DropoutMaskProblem& problem, const core::Target& target);

}  // namespace foveal::cuda
