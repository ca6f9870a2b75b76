// Faults that a test plants in a kernel without compiling it again: one warp of every block leaves out an
// instruction, or runs it with one bit flipped.
#pragma once

#include <cstdint>

namespace foveal::model {

/// In the order of their names in planted.cc.
enum class Slip {
  kLaneQuarter,
  kCommit,
  kCommitsWait,  ///< The commit is an ordinary arrival, which tells nothing of the products.
  kFenceBeforeSync,
  kFenceAfterSync,
  kProxyFence,
  kWaitForLoads,
  kWaitForStores,
  kOperandBit,  ///< Of a product's right operand.
  kInstructionBit,
};

/// The bits to flip, or for an instruction any but 0, if the running warp is to make this slip.
uint64_t planted(Slip slip);

}  // namespace foveal::model
