#pragma once

#include <cuda.h>

#include "cuda/ptx/memory.cuh"

namespace foveal::cuda::ptx {

inline void prefetch_tensor_map(const CUtensorMap&) {}

inline void copy_box(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, int x, int y, int z,
                     int w, CachePolicy = {}) {
  const int corner[] = {x, y, z, w};
  model::copy_box(target, map, barrier, corner, 4);
}

inline void mbarrier_expect_copies(SharedAddress barrier) { model::arrive_after_copies(barrier, false); }

inline bool elect_one() { return model::elect(); }

}  // namespace foveal::cuda::ptx
