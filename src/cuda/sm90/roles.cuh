// The kernels that gather their keys have one warpgroup that scores them and two that load them.
#pragma once

#include "core/kernel.h"
#include "cuda/pipeline/tile_table.cuh"

namespace foveal::cuda::sm90 {

inline constexpr int kBlockThreads = 3 * kWarpgroupSize;
inline constexpr int kLoaderThreads = 2 * kWarpgroupSize;
inline constexpr int kLoaderWarps = kLoaderThreads / kWarpSize;

using pipeline::kLoaders;
using pipeline::kWholeBlock;
enum BarrierName : int { kScorers = pipeline::kFirstKernelBarrier, kFirstFreeBarrier };

template <int kCapacity, core::Masking kMasking, bool kLegEndsRound = false>
using TileTable =
    pipeline::TileTable<kCapacity, kBlockThreads, kLoaderThreads, kMasking, true, kLegEndsRound>;

/// The most dynamic shared memory that a Hopper block can have.
inline constexpr int kSharedLimit = 227 * 1024;

/// Why such a kernel can't take this call, or null.
inline const char* loading_refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (target.shared_bytes < kSharedLimit) return "needs all of Hopper's shared memory";
  return pipeline::gathering_refusal(problem);
}

}  // namespace foveal::cuda::sm90
