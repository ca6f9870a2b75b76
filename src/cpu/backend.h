// What the CPU back end offers to dispatch.
#pragma once

#include "core/append.h"
#include "core/kernel.h"
#include "core/utility_problems.h"

namespace foveal::cpu {

/// The CPU with today's thread count.
core::Target target();
/// The best instructions in use, such as "AVX2" or "AMX".
const char* instruction_set();

extern const core::AttentionKernel kAttention;
extern const core::IndexKernel kIndexer;

void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target);

size_t top_k_scratch_bytes(const core::TopKProblem& problem, const core::Target& target);
void top_k(const core::TopKProblem& problem, void* scratch, const core::Target& target);

void merge(const core::MergeProblem& problem, const core::Target& target);
void write_cache(const core::CacheProblem& problem, const core::Target& target);
void read_cache(const core::CacheProblem& problem, const core::Target& target);
void append(const core::AppendProblem& problem, const core::Target& target);
void dropout_mask(const core::DropoutMaskProblem& problem, const core::Target& target);

}  // namespace foveal::cpu
