// Where a softmax puts its weights within a 16-bit type.
#pragma once

#include "core/softmax.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::tile {

/// The tensor cores cut off each addition to a sum, and fp32 drops what is tiny beside it. Over so many keys,
/// in blocks of `key_block`, that stays well within the promised accuracy.
constexpr int longest_sum(DType type, int key_block) {
  constexpr int kMostBlocks = 384;
  return core::lesser(type == DType::kFloat16 ? 8192 : 32768, kMostBlocks * key_block);
}

/// In powers of two. fp16's weights stand high, so that a long tail of small ones doesn't vanish.
template <DType kType>
struct WeightRange {
  /// Of the largest score, when its row's maximum has just moved.
  static constexpr float kFresh = kType == DType::kFloat16 ? 13 : 0;
  /// The maximum may go stale until a weight would pass this.
  static constexpr float kCeiling = kType == DType::kFloat16 ? 15.75F : 6;

  static FOVEAL_DEVICE float maximum_for(float peak) { return peak - kFresh; }
  static FOVEAL_DEVICE bool outgrows(float score, float max) { return score > max + kCeiling; }
};

}  // namespace foveal::cuda::tile
