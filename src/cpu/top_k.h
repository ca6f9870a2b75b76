// Exact top-k of one row.
#pragma once

#include "core/portable.h"
#include "cpu/scratch.h"
#include "foveal/types.h"

namespace foveal::cpu {

/// One pass keeps the scores that reach a bound guessed from a sample. A radix search among those finds the
/// rank of the last winner, and a pass in order takes the winners. A guess that was too high only costs time.
class RowSelector {
 public:
  RowSelector(Scratch& scratch, int columns);

  /// Writes `count` ascending positions from `range`, padded with -1. Reads no score if all of them win.
  void select(const uint8_t* scores, DType type, core::Range range, int count, int32_t* chosen);

 private:
  /// Lists the positions and ranks of the scores that reach `bound`, or of all if it is NaN.
  int collect(const uint8_t* scores, DType type, core::Range range, float bound);

  int32_t* positions_;
  uint32_t* ranks_;
};

}  // namespace foveal::cpu
