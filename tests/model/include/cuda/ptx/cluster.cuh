#pragma once

#include "cuda/ptx/tma.cuh"

namespace foveal::cuda::ptx {

inline bool has_clusters() { return model::architecture() >= 90; }
inline int rank_in_cluster() { return static_cast<int>(model::rank_in_cluster()); }

inline void cluster_arrive() { model::arrive_at_cluster_barrier(); }
inline void cluster_wait() { model::wait_for_cluster_barrier(); }
inline void cluster_arrive_relaxed() { model::arrive_at_cluster_barrier(); }
inline void fence_shared_for_cluster() {}

inline SharedAddress in_block(SharedAddress address, unsigned rank) {
  return model::in_block_of_rank(address, rank);
}

inline void mbarrier_arrive_in_cluster(SharedAddress barrier) { model::arrive_at_mbarrier(barrier, 1, 0); }

inline uint4 load_in_cluster(SharedAddress source) { return load_shared<uint4>(source); }

inline void store_async(SharedAddress target, uint4 value, SharedAddress barrier) {
  model::store_async(target, value, barrier);
}

inline void copy_to_block(SharedAddress target, SharedAddress source, int bytes, SharedAddress barrier) {
  model::copy_to_block(target, source, bytes, barrier);
}

}  // namespace foveal::cuda::ptx
