// The layout of a transposed product: a warpgroup's 64 rows are keys, and its columns are query rows.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/tile/layout.cuh"

namespace foveal::cuda::tile {

struct alignas(16) OfWarps {
  float values[kWarpgroupSize / kWarpSize];
};

template <int kRows>
struct RowExchange {
  OfWarps sums[kRows];
  OfWarps peaks[kRows];
  float maxima[kRows];
};

/// All four warps call its last three functions, and meet at the named barrier `kBarrier`. The block's
/// shared memory is a `Shared`, with a `RowExchange` named `exchange`.
template <int kRows, int kBarrier, class Shared>
struct TransposedLayout {
  static constexpr int kOwnRows = kRows / 4;
  using Values = float[kOwnRows];

  static __host__ __device__ constexpr int index(int row, int key) { return row / 2 * 4 + 2 * key + row % 2; }
  static __host__ __device__ constexpr int own_row_of(int index) { return QuadLayout::own_key_of(index); }
  static __host__ __device__ constexpr int own_key_of(int index) { return QuadLayout::own_row_of(index); }

  static FOVEAL_DEVICE int row(int own) { return QuadLayout::key(own); }
  static FOVEAL_DEVICE int key(int own) { return kWarpRows * warp_in_group() + QuadLayout::row(own); }

  static FOVEAL_DEVICE uint32_t keys_below(int limit) {
    return (key(0) < limit ? 1 : 0) | (key(1) < limit ? 2 : 0);
  }

  template <int kOwnKeys>
  static FOVEAL_DEVICE uint32_t keys_listed(const uint8_t* bytes, int bit) {
    static_assert(kOwnKeys == 2);
    return (bytes[key(0)] >> bit & 1) | (bytes[key(1)] >> bit & 1) << 1;
  }

  /// The warp's 16 keys, all in one lane.
  struct WarpKeys {
    static FOVEAL_DEVICE int key(int own) { return kWarpRows * warp_in_group() + own; }
    static FOVEAL_DEVICE uint32_t keys_below(int limit) {
      return (1U << (core::lesser(core::greater(limit, key(0)), key(kWarpRows)) - key(0))) - 1;
    }
  };

  /// Lane r has a bit for each of the `WarpKeys` of row r. Returns this lane's bits of an own row.
  static FOVEAL_DEVICE uint32_t own_keys_among(uint32_t bits, int own_row) {
    const uint32_t from_first = __shfl_sync(kAllLanes, bits, row(own_row)) >> QuadLayout::row(0);
    return (from_first & 1) | (from_first >> 7 & 2);
  }

  static FOVEAL_DEVICE bool any(bool vote) {
    return __any_sync(kAllLanes, ptx::sync_threads_any(kBarrier, kWarpgroupSize, vote));
  }

  static FOVEAL_DEVICE void spread_maxima(Values& values) {
    publish(exchange().peaks, over_warp(values, larger));
    ptx::sync_threads(kBarrier, kWarpgroupSize);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) values[own] = over_warps(exchange().peaks[row(own)], larger);
  }

  /// Thread t gets that of row t % kRows.
  static FOVEAL_DEVICE core::SoftmaxState total(const Values& maxima, const Values& sums,
                                                const Values& peaks) {
    const auto add = [](float a, float b) { return a + b; };
    publish(exchange().sums, over_warp(sums, add));
    publish(exchange().peaks, over_warp(peaks, larger));
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      if (threadIdx.x < 4) exchange().maxima[row(own)] = maxima[own];
    }
    ptx::sync_threads(kBarrier, kWarpgroupSize);
    const unsigned own = threadIdx.x % kRows;
    return {exchange().maxima[own], over_warps(exchange().sums[own], add),
            over_warps(exchange().peaks[own], larger)};
  }

 private:
  static FOVEAL_DEVICE RowExchange<kRows>& exchange() { return dynamic_shared<Shared>().exchange; }
  static FOVEAL_DEVICE float larger(float a, float b) { return fmaxf(a, b); }

  /// Quad i gets own row i % kOwnRows. At each step a lane passes on half of the rows that it still has.
  template <int kDistance = 4, int kCount, class Combine>
  static FOVEAL_DEVICE float over_warp(const float (&values)[kCount], const Combine& combine) {
    if constexpr (kDistance == kWarpSize) {
      static_assert(kCount == 1);
      return values[0];
    } else {
      const bool keeps_odd = (lane_index() & kDistance) != 0;
      float kept[core::ceil_div(kCount, 2)];
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float even = values[i];
        const float odd = values[core::lesser(i + 1, kCount - 1)];
        kept[i / 2] =
            combine(keeps_odd ? odd : even, __shfl_xor_sync(kAllLanes, keeps_odd ? even : odd, kDistance));
      }
      return over_warp<2 * kDistance>(kept, combine);
    }
  }

  /// What `over_warp` has given this lane.
  static FOVEAL_DEVICE void publish(OfWarps (&rows)[kRows], float value) {
    if (const int own = lane_index() / 4; own < kOwnRows) rows[row(own)].values[warp_in_group()] = value;
  }

  template <class Combine>
  static FOVEAL_DEVICE float over_warps(const OfWarps& row, const Combine& combine) {
    const auto values = reinterpret_cast<const float4&>(row);
    return combine(combine(combine(values.x, values.y), values.z), values.w);
  }
};

}  // namespace foveal::cuda::tile
