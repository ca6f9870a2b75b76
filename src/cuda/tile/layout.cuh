// A layout says which rows and keys of a block a lane's scores belong to. The mask, the modifier and the
// softmax are written once over it. It has:
//
//   kOwnRows                    how many rows a lane holds part of; it has the same keys of each
//   index(row, key)             the score of an own row and an own key
//   row(own), key(own)          their places in the tile (from the caller's first row) and in the block
//   keys_below(limit)           a bit for each own key whose place is below the limit
//   keys_listed<n>(bytes, bit)  a bit for each of the n own keys whose byte has that bit
//   any(vote)                   over all lanes that rescale their sums together
//   spread_maxima(values)       gives each own row the largest value of the lanes that share it
//   total(states)               the state of the one row that this lane finishes
#pragma once

#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

/// A warp's 16 rows of a product, as in fragment.cuh. To save registers, a lane can work out its places anew
/// wherever it needs them.
template <bool kSavesRegisters>
struct QuadLayoutThat {
  static constexpr int kOwnRows = 2;

  static __host__ __device__ constexpr int index(int row, int key) {
    return 4 * (key / 2) + 2 * row + key % 2;
  }
  static __host__ __device__ constexpr int own_row_of(int index) { return half_of(index); }
  static __host__ __device__ constexpr int own_key_of(int index) { return index / 4 * 2 + index % 2; }

  static FOVEAL_DEVICE int lane() {
    return kSavesRegisters ? fresh_thread_index() % kWarpSize : lane_index();
  }
  static FOVEAL_DEVICE int row(int own) { return lane() / 4 + 8 * own; }
  static FOVEAL_DEVICE int key(int own) { return 8 * (own / 2) + 2 * (lane() % 4) + own % 2; }

  static FOVEAL_DEVICE uint32_t keys_below(int limit) {
    const int first = key(0);
    const int reach = core::greater(limit, first) - first;
    return __funnelshift_lc(~0U, 0, 2 * (reach >> 3) + core::lesser(reach & 7, 2));
  }

  template <int kOwnKeys, int kUnroll = kOwnKeys>
  static FOVEAL_DEVICE uint32_t keys_listed(const uint8_t* bytes, int bit) {
    static_assert(kOwnKeys % 4 == 0 && kOwnKeys <= 32);
    constexpr uint32_t kGatherBits = 0x10204080;  // Moves the lowest bit of each byte to the top four.
    const auto* const pairs = reinterpret_cast<const uint16_t*>(bytes + key(0));
    uint32_t listed = 0;
#pragma unroll kUnroll
    for (int first = kOwnKeys - 4; first >= 0; first -= 4) {
      const uint32_t four = ptx::permute_bytes(pairs[2 * first], pairs[2 * first + 4], 0x5410);
      listed = __funnelshift_lc((four >> bit & 0x01010101) * kGatherBits, listed, 4);
    }
    return listed;
  }

  static FOVEAL_DEVICE bool any(bool vote) { return __any_sync(kAllLanes, vote); }

  static FOVEAL_DEVICE void spread_maxima(float (&values)[2]) {
    values[0] = quad_max(values[0]);
    values[1] = quad_max(values[1]);
  }

  /// Of `row_of_lane`.
  static FOVEAL_DEVICE core::SoftmaxState total(const float (&maxima)[2], const float (&sums)[2],
                                                const float (&peaks)[2]) {
    const bool is_lower = lane_index() % 2 != 0;
    const auto over_row = [&](const float(&parts)[2], const auto& combine) {
      const float other = __shfl_xor_sync(kAllLanes, is_lower ? parts[0] : parts[1], 1);
      const float pair = combine(is_lower ? parts[1] : parts[0], other);
      return combine(pair, __shfl_xor_sync(kAllLanes, pair, 2));
    };
    return {is_lower ? maxima[1] : maxima[0], over_row(sums, [](float a, float b) { return a + b; }),
            over_row(peaks, [](float a, float b) { return fmaxf(a, b); })};
  }
};

using QuadLayout = QuadLayoutThat<false>;

/// Calls `visit(row, its scores)` for each own row, in one copy of the code: each turn takes the first row's
/// scores, and rotates them to the end.
template <class Layout, int kCount, class Visitor>
FOVEAL_DEVICE void for_each_own_row(float (&scores)[kCount], const Visitor& visit) {
  constexpr int kOwnKeys = kCount / Layout::kOwnRows;
#pragma unroll 1
  for (int own = 0; own < Layout::kOwnRows; ++own) {
    float first[kOwnKeys];
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key) first[key] = scores[Layout::index(0, key)];
    visit(Layout::row(own), first);
#pragma unroll
    for (int row = 0; row < Layout::kOwnRows; ++row) {
#pragma unroll
      for (int key = 0; key < kOwnKeys; ++key) {
        scores[Layout::index(row, key)] =
            row + 1 < Layout::kOwnRows ? scores[Layout::index(row + 1, key)] : first[key];
      }
    }
  }
}

/// For sums that are laid out like scores.
template <class Layout = QuadLayout, int kCount>
FOVEAL_DEVICE void scale_rows(float (&sums)[kCount], const float (&factors)[Layout::kOwnRows]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[Layout::own_row_of(i)];
}

}  // namespace foveal::cuda::tile
