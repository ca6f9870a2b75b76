// Blackwell's copy engine can gather rows.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace foveal::cuda::ptx {

/// Copies a box's width from `column` on of any four rows, to four neighbouring rows at `target`. The map has
/// two axes and a box one row high. A row outside the tensor arrives as zeros, and its bytes count too.
FOVEAL_DEVICE void gather_rows(SharedAddress target, const CUtensorMap& map, SharedAddress barrier,
                               int column, int4 rows) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(column), "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w)
      : "memory");
}

}  // namespace foveal::cuda::ptx
