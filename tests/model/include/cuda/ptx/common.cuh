// The headers of this folder stand in for those of src/cuda/ptx, which document each function.
// This one keeps the original, but for the two functions that only a card can run.
#pragma once

#define __shared__
#define dynamic_shared dynamic_shared_on_a_card
#define fresh_thread_index fresh_thread_index_on_a_card
#include_next "cuda/ptx/common.cuh"
#undef __shared__
#undef dynamic_shared
#undef fresh_thread_index

namespace foveal::cuda {

template <class Layout>
Layout& dynamic_shared() {
  return *static_cast<Layout*>(model::dynamic_shared_memory());
}

inline unsigned fresh_thread_index() { return threadIdx.x; }

}  // namespace foveal::cuda
