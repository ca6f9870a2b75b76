// The shapes that the dense kernel is built in.
#pragma once

#include "core/kernel.h"
#include "cuda/sm90/roles.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm90::dense {

inline constexpr int kConsumerRows = 64;
inline constexpr int kMostRows = 3 * kConsumerRows;
inline constexpr int kLongestBlock = 128;

/// What becomes of a dot product.
enum class Scores : uint8_t {
  kPlain,    ///< It is scaled by a positive number.
  kCapped,   ///< The same, under a soft cap of up to `tile::SoftCap::kLargest`.
  kMatrix,   ///< The same, under the caller's matrix of booleans.
  kGeneral,  ///< Anything.
};

/// The depths of the rings.
struct Stages {
  int queries;
  int keys;
  int values;
};

struct Shape {
  Scores scores = Scores::kPlain;
  int key_width;  ///< The columns that one block of the grid multiplies.
  int value_width;
  int consumers = 2;
  int block;  ///< Keys in one step.
  Stages stages;
  int register_columns;   ///< Of the queries; wgmma reads the others from shared memory.
  int cluster = 1;        ///< So many blocks share each tile's columns.
  int element_bytes = 2;  ///< Of the operands in shared memory.

  FOVEAL_HD constexpr int rows() const { return consumers * kConsumerRows; }
  FOVEAL_HD constexpr int threads() const { return (consumers + 1) * kWarpgroupSize; }
  /// Whether a last block may be scored by half. The others lack the registers, or would gain too little for
  /// the code.
  FOVEAL_HD constexpr bool has_short_step() const {
    return scores == Scores::kPlain && value_width <= 128 && element_bytes == 2;
  }
  /// So many of a lane's exponentials run under the values. The others then hide the weights' packing.
  FOVEAL_HD constexpr int scores_under_values() const {
    if (scores != Scores::kPlain) return block / 2;
    return key_width == 64 ? 8 : key_width == 96 || key_width == 128 ? 24 : block / 2;
  }
  /// Whether its consumers read `Job::sees_keys`, which knows nothing of a matrix.
  FOVEAL_HD constexpr bool notes_seen_keys() const {
    return (scores == Scores::kPlain || scores == Scores::kCapped) && element_bytes == 2;
  }
  /// Whether the boxes of a narrower head may end with its rows.
  FOVEAL_HD constexpr bool takes_short_boxes() const { return key_width <= 128 && element_bytes == 2; }
  FOVEAL_HD constexpr int short_block() const { return core::round_up(block / 2, 16); }
  FOVEAL_HD constexpr int key_panels() const {
    return core::ceil_div(key_width * element_bytes, tile::kLineBytes);
  }
  FOVEAL_HD constexpr int value_panels() const {
    return core::ceil_div(value_width * element_bytes, tile::kLineBytes);
  }
};

/// A call takes the first that can do it. General scores need more registers, so their blocks are shorter.
// clang-format off
inline constexpr Shape kShapes[] = {
    // scores         key  value  consumers  block  stages  in registers  cluster
    {Scores::kPlain,    64,  64, 3,  96, {2, 4, 4},  64},
    {Scores::kPlain,    80,  80, 3,  96, {1, 3, 4},  64},
    {Scores::kPlain,    96,  96, 2, 128, {2, 2, 3},  96},
    {Scores::kPlain,   128, 128, 2, 128, {2, 2, 3}, 128},
    {Scores::kPlain,   192, 128, 2, 128, {1, 2, 2}, 128},
    {Scores::kPlain,   256, 256, 2,  80, {1, 2, 2},  64},
    {Scores::kPlain,   256, 256, 2,  64, {1, 2, 2},  64, 2},
    {Scores::kGeneral,  64,  64, 3,  64, {2, 4, 4},  64},
    {Scores::kCapped,  128, 128, 2, 128, {2, 2, 3},  64},
    {Scores::kCapped,  256, 256, 2,  80, {1, 2, 2},  64},
    {Scores::kMatrix,  128, 128, 2, 128, {2, 2, 3}, 128},
    {Scores::kGeneral, 128, 128, 2,  64, {2, 4, 4}, 128},
    {Scores::kGeneral, 256, 256, 2,  48, {1, 3, 3},  64},
    {Scores::kGeneral, 256, 256, 2,  32, {1, 4, 4},  64, 2},
};
// clang-format on

struct Arguments;

/// Starts the kernel of `kShapes[shape]`. Each kind of scores is compiled in a file of its own.
template <Scores kScores>
void launch_kernel_of(size_t shape, const Arguments& arguments, const core::Target& target);

}  // namespace foveal::cuda::sm90::dense
