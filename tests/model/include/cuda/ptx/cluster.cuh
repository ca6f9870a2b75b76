// The cluster instructions for which CUDA has no intrinsic. No kernel uses them yet, so src/cuda/ptx has no
// twin.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace foveal::cuda::ptx {

/// The same place in the block of that rank (`mapa`).
inline SharedAddress in_block(SharedAddress address, unsigned rank) {
  return model::in_block_of_rank(address, rank);
}

/// At a barrier of any block of the cluster.
inline void mbarrier_arrive_in_cluster(SharedAddress barrier) { model::arrive_at_mbarrier(barrier, 1, 0); }

/// `st.async`: the barrier, in the target's block, counts the bytes.
inline void store_async(SharedAddress target, uint4 value, SharedAddress barrier) {
  model::store_async(target, value, barrier);
}

/// `copy_box` with multicast, to the same places in each block whose bit is set in `ranks`.
inline void copy_box_to_blocks(uint16_t ranks, SharedAddress target, const CUtensorMap& map,
                               SharedAddress barrier, int x, int y, int z, int w) {
  const int corner[] = {x, y, z, w};
  for (unsigned rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1) != 0)
      model::copy_box(in_block(target, rank), map, in_block(barrier, rank), corner, 4);
  }
}

}  // namespace foveal::cuda::ptx
