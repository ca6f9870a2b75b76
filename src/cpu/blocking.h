// How attention is cut up on the CPU, and which tiles a matrix unit takes. All of it follows from the types,
// the heads and a tile's own rows, so it is the same for every batch.
#pragma once

#include "core/attention_problem.h"
#include "cpu/matrix_unit.h"

namespace foveal::cpu {

/// With so few rows to a KV head, reading memory takes much of the time.
inline constexpr int kDecodeRows = 32;

class Blocking {
 public:
  explicit Blocking(const core::AttentionProblem& problem);

  /// The most rows in a tile.
  int tile_rows() const { return tile_rows_; }
  /// Null if no tile uses one.
  const MatrixUnit* unit() const { return unit_; }
  bool uses_unit(int rows) const { return unit_ != nullptr && rows > most_rows_without_unit_; }

  /// The keys in a block, for a tile of so many rows.
  int block_keys(int rows) const;
  int most_block_keys() const { return block_keys(tile_rows_); }

 private:
  const MatrixUnit* unit_;
  int tile_rows_;
  int most_rows_without_unit_;
  int converted_keys_;
  bool has_several_heads_;
};

}  // namespace foveal::cpu
