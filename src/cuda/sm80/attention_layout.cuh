// The portable attention kernel's compiled shapes, and what a launch chooses on top of one.
#pragma once

#include "core/kernel.h"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm80 {

/// What one instantiation fixes.
struct Shape {
  int width;           ///< Of a buffer's rows; keys and values may be narrower.
  int value_width;     ///< The most output columns.
  int key_block;       ///< Rows in a buffer.
  int row_fragments;   ///< A warp holds 16 query rows for each.
  int column_warps;    ///< That share those rows, each with a part of the columns.
  int register_steps;  ///< Of 16 query columns, that a warp keeps in registers; the rest wait in shared
                       ///< memory.
  int most_warps;      ///< In a block.
  int least_rows = 1;  ///< Of a tile, for it to be worth more than the shape before it.

  FOVEAL_HD constexpr int warp_rows() const { return 16 * row_fragments; }
  FOVEAL_HD constexpr int query_steps() const { return width / 16 / column_warps; }
  FOVEAL_HD constexpr int buffer_bytes() const { return key_block * width * 2; }
  /// The one with the most scores beside so many sums has no registers for them.
  FOVEAL_HD constexpr bool takes_biases() const { return column_warps == 1 || key_block < 64; }
  /// Of one warp, like the next.
  FOVEAL_HD constexpr int query_bytes() const { return (query_steps() - register_steps) * warp_rows() * 32; }
  FOVEAL_HD constexpr int exchange_bytes() const {
    return column_warps > 1 ? warp_rows() * key_block * 4 : 0;
  }
};

/// By width. A call takes the first that holds it, or a second of that width if it has the rows and the card
/// the room.
inline constexpr Shape kShapes[] = {
    {64, 64, 64, 2, 1, 4, 4},      {128, 128, 32, 1, 1, 8, 1},  {128, 128, 64, 2, 1, 0, 4, 17},
    {256, 256, 32, 1, 1, 12, 8},   {576, 512, 32, 1, 2, 12, 8}, {576, 512, 64, 1, 2, 8, 8, 33},
    {1024, 1024, 16, 1, 4, 12, 8},
};

/// The shape of this width copies the packed latent formats.
inline constexpr int kPackedWidth = 576;

/// With 255 registers a thread, a multiprocessor holds no more.
inline constexpr int kMostWarps = 8;
inline constexpr int kMostBuffers = 4;

/// Shared memory starts with so many bytes of bookkeeping, and the buffers follow.
inline constexpr int kControlBytes = 1024;
/// A thread's entry in the table of row addresses.
inline constexpr int kTableEntryBytes = 16;

/// How one cache's rows reach a buffer.
struct Source {
  enum Index : uint8_t { kKeys, kValues, kExtra, kCount };

  bool is_copied;           ///< Else it is read an element at a time.
  tile::Encoding encoding;  ///< Of the bytes that land in the buffer.
  core::KvCache cache;
};

struct AttentionLayout {
  int shape;  ///< In `kShapes`.
  int warps;
  int buffers;
  int blocks_per_processor;
  int table_offset;  ///< In shared memory, like the next two.
  int queries_offset;
  int exchange_offset;
  int shared_bytes;
  bool has_plain_windows;  ///< Scores are plain, and all rows are copied as they are.
  bool is_contiguous;      ///< A request's rows follow each other at one stride.
  Source sources[Source::kCount];
};

/// Whether blocks that all rows see need no more than the softmax.
FOVEAL_HD bool is_scaled_late(const core::AttentionProblem& problem) {
  return problem.scores.is_plain() && !problem.dropout.enabled();
}

/// Compiled for bf16 and for fp16, in a file each.
template <DType kType>
void launch_attention(const core::AttentionProblem& problem, const core::PlanView& plan,
                      const core::Partials& partials, const AttentionLayout& layout,
                      const core::Target& target);

}  // namespace foveal::cuda::sm80
