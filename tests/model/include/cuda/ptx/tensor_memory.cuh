#pragma once

#include "card/blackwell_instructions.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

using model::TensorAddress;

template <int kBlocks>
void allocate_tensor_memory(SharedAddress result, int columns) {
  model::allocate_tensor_memory(kBlocks, result, columns);
}

template <int kBlocks>
void stop_allocating() {
  model::stop_allocating(kBlocks);
}

template <int kBlocks>
void free_tensor_memory(TensorAddress address, int columns) {
  model::free_tensor_memory(kBlocks, address, columns);
}

using model::fence_after_sync;
using model::fence_before_sync;
using model::wait_for_tensor_loads;
using model::wait_for_tensor_stores;

inline void load_lanes(float (&cells)[32], TensorAddress address) {
  model::load_tensor_memory(model::MoveShape::k32x32b, cells, 32, address);
}

inline void store_lanes(TensorAddress address, const float (&cells)[32]) {
  model::store_tensor_memory(model::MoveShape::k32x32b, cells, 32, address);
}

inline void load_fragments(float (&cells)[32], TensorAddress address) {
  model::load_tensor_memory(model::MoveShape::k16x256b, cells, 32, address);
}

}  // namespace foveal::cuda::ptx
