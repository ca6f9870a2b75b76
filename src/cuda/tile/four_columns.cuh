// Four neighbouring columns of a row's weighted sums, as a lane joins and stores them.
#pragma once

#include "cuda/tile/repair.cuh"

namespace foveal::cuda::tile {

FOVEAL_DEVICE float4 join(core::Shares shares, float4 own, float4 other) {
  return {shares(own.x, other.x), shares(own.y, other.y), shares(own.z, other.z), shares(own.w, other.w)};
}

/// The first `count` of them, times `factor`, at any even address. Returns whether they need repair.
template <DType kType>
FOVEAL_DEVICE bool store_columns(uint8_t* target, float4 sums, float factor, int count) {
  ResultWatch<kType> watch;
  const uint2 pairs{watch(ptx::pack<kType>(sums.x * factor, sums.y * factor)),
                    watch(ptx::pack<kType>(sums.z * factor, sums.w * factor))};
  if (count >= 4 && reinterpret_cast<uintptr_t>(target) % sizeof(pairs) == 0) {
    *reinterpret_cast<uint2*>(target) = pairs;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) reinterpret_cast<uint16_t*>(target)[i] = (i < 2 ? pairs.x : pairs.y) >> 16 * (i % 2);
    }
  }
  return count > 0 && watch.needs_repair();
}

}  // namespace foveal::cuda::tile
