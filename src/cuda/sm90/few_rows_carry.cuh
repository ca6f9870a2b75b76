// Where the few-rows kernel's scorer keeps the sums of a run's earlier legs.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::sm90::few_rows {

/// In registers if there are enough, since the legs of an invariant list are only a few blocks each.
template <int kPanels, int kCount>
class Carry {
 public:
  /// Sets both the carry and `sums` to `fold(index in a panel, carried, sum)`. Unless the leg `follows`
  /// another, zeros are carried.
  template <class Fold>
  FOVEAL_DEVICE void update(const core::Partials& partials, bool follows, float (&sums)[kPanels][kCount],
                            const Fold& fold) {
    float4* const slots = reinterpret_cast<float4*>(partials.row(partials.slot(block_index(), 0)));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float4& kept = kIsInRegisters ? registers_[i] : slots[i * kWarpgroupSize + thread_index()];
      const float4 carried = follows ? kept : float4{};
      const int first = 4 * i % kCount;
      float* const own = sums[4 * i / kCount] + first;
      kept = {own[0] = fold(first, carried.x, own[0]), own[1] = fold(first + 1, carried.y, own[1]),
              own[2] = fold(first + 2, carried.z, own[2]), own[3] = fold(first + 3, carried.w, own[3])};
    }
  }

 private:
  static constexpr int kVectors = kPanels * kCount / 4;
  static constexpr bool kIsInRegisters = kVectors <= 16;

  float4 registers_[kIsInRegisters ? kVectors : 1] = {};
};

}  // namespace foveal::cuda::sm90::few_rows
