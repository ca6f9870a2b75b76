// A `tcgen05.mma`'s instruction descriptor, and where its sums lie (PTX ISA 9.7.16.4.2, 9.7.16.10.5).
#pragma once

#include "card/reports.h"
#include "card/tensor_memory.h"

namespace foveal::model {

/// 16 rows of one block's sums, in as many neighbouring lanes.
struct Band {
  int lane;
  int row;     ///< Among the block's.
  int column;  ///< The first along N that these lanes hold.
};

struct TensorShape {
  DType type;
  bool a_is_mn_major;
  bool b_is_mn_major;
  int rows;     ///< M of one block.
  int columns;  ///< N
  bool uses_half_the_lanes;

  /// Reports what the card refuses, and what the model lacks: sparsity, negation, 16-bit sums, small types.
  explicit TensorShape(const TensorMma& mma) {
    const auto field = [&](int first, int bits) {
      return static_cast<int>(mma.descriptor >> first & ((1U << bits) - 1));
    };
    type = mma.is_f8f6f4 ? DType::kFloat8E4m3 : field(7, 3) == 0 ? DType::kFloat16 : DType::kBFloat16;
    a_is_mn_major = field(15, 1) != 0;
    b_is_mn_major = field(16, 1) != 0;
    rows = 16 * field(24, 5) / mma.blocks;
    columns = 8 * field(17, 6);
    uses_half_the_lanes = mma.blocks == 1 && !mma.is_weight_stationary && rows == 64;

    constexpr uint32_t kUnmodelledBits = 0xE080604F;
    const int column_step = 8 * mma.blocks * (mma.is_f8f6f4 && b_is_mn_major ? 2 : 1);
    const bool has_known_types = (mma.descriptor & kUnmodelledBits) == 0 && field(4, 2) == 1 &&
                                 field(7, 3) == field(10, 3) && field(7, 3) <= (mma.is_f8f6f4 ? 0 : 1);
    const bool has_known_shape =
        mma.is_weight_stationary
            ? (rows == 32 || rows == 64 || rows == 128) && (columns == 64 || columns == 128 || columns == 256)
            : (rows == 64 || rows == 128) && columns > 0 && columns <= 256 && columns % column_step == 0;
    if (!has_known_types || !has_known_shape || (mma.a_is_in_tensor_memory && a_is_mn_major)) {
      fault("gives tcgen05.mma an instruction descriptor with a wrong bit: ",
            reinterpret_cast<void*>(uintptr_t{mma.descriptor}));
    }
  }

  /// How many groups of lanes share out the columns.
  int folds() const { return uses_half_the_lanes ? 1 : kTensorLanes / rows; }
  int lane_columns() const { return columns / folds(); }
  int bands() const { return rows * folds() / kLaneGroup; }

  /// Layouts A and D have one fold, B and E two, G four. F takes 16 lanes of each warp's.
  Band band(int index) const {
    const int first = index * kLaneGroup;
    return {uses_half_the_lanes ? 2 * first : first, first % rows, first / rows * lane_columns()};
  }
};

}  // namespace foveal::model
