// What kernels can ask of a modelled Blackwell card, beside all in instructions.h.
#pragma once

#include "card/instructions.h"

namespace foveal::model {

/// The lane stands above bit 16, and the column below.
using TensorAddress = uint32_t;

// tensor_allocation.cc. `blocks` is the instruction's `cta_group`, here and below.
void allocate_tensor_memory(int blocks, SharedAddress result, int columns);
void stop_allocating(int blocks);
void free_tensor_memory(int blocks, TensorAddress address, int columns);

// tensor_moves.cc
enum class MoveShape { k32x32b, k16x256b };
void load_tensor_memory(MoveShape shape, void* registers, int count, TensorAddress address);
void store_tensor_memory(MoveShape shape, const void* registers, int count, TensorAddress address);
void wait_for_tensor_loads();
void wait_for_tensor_stores();

// tensor_memory.cc
void fence_before_sync();
void fence_after_sync();

// tcgen05.cc
/// The qualifiers and operands of `tcgen05.mma`.
struct TensorMma {
  int blocks;
  bool is_weight_stationary;
  bool is_f8f6f4;  ///< Else its kind is f16.
  bool a_is_in_tensor_memory;
  TensorAddress d;
  uint64_t a;
  uint64_t b;
  uint32_t descriptor;
  bool accumulates;
};
void issue_tensor_mma(const TensorMma& mma);
/// Of the shape 128x256b.
void issue_tensor_copy(int blocks, TensorAddress target, uint64_t source);
/// `ranks` is the mask of a multicast, or 0.
void commit_tensor_work(int blocks, SharedAddress barrier, uint16_t ranks);

// tma.cc
void gather_rows(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, int column, int4 rows);

}  // namespace foveal::model
