// The layout (see tile/layout.cuh) of scores that come from tensor memory: 64 rows by 64 keys, in four warps.
// A lane holds 32 neighbouring keys of one row, and the same lane of the warp two away holds the others.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/layout.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm100 {

/// The block's shared memory is a `Shared`, whose `exchange` has a line for each row. Both warps of a row
/// call the last four functions, and meet at named barrier 1 or 2.
template <class Shared>
struct LaneLayout {
  static constexpr int kOwnRows = 1;
  static constexpr int kOwnKeys = 32;

  static __host__ __device__ constexpr int index(int /*row*/, int key) { return key; }
  static __host__ __device__ constexpr int own_row_of(int /*index*/) { return 0; }
  static __host__ __device__ constexpr int own_key_of(int index) { return index; }

  static FOVEAL_DEVICE int half() { return thread_index() / 64; }
  static FOVEAL_DEVICE int row(int /*own*/ = 0) { return thread_index() % 64; }
  static FOVEAL_DEVICE int key(int own) { return kOwnKeys * half() + own; }

  static FOVEAL_DEVICE uint32_t keys_below(int limit) {
    return __funnelshift_lc(~0U, 0, core::greater(limit, key(0)) - key(0));
  }

  template <int kCount>
  static FOVEAL_DEVICE uint32_t keys_listed(const uint8_t* bytes, int bit) {
    constexpr uint32_t kGatherBits = 0x10204080;  // Moves the lowest bit of each byte to the top four.
    const auto* const words = reinterpret_cast<const uint32_t*>(bytes + key(0));
    uint32_t listed = 0;
#pragma unroll
    for (int word = kCount / 4 - 1; word >= 0; --word)
      listed = __funnelshift_lc((words[word] >> bit & 0x01010101) * kGatherBits, listed, 4);
    return listed;
  }

  /// The lines of `exchange` that this warp shares with the other.
  static FOVEAL_DEVICE SharedAddress own_lines() {
    return shared_address(dynamic_shared<Shared>().exchange) +
           row() / kWarpSize * kWarpSize * tile::kLineBytes;
  }

  static FOVEAL_DEVICE void meet() { ptx::sync_threads(barrier(), 2 * kWarpSize); }
  static FOVEAL_DEVICE bool any(bool vote) { return ptx::sync_threads_any(barrier(), 2 * kWarpSize, vote); }

  static FOVEAL_DEVICE void spread_maxima(float (&values)[1]) {
    values[0] = fmaxf(values[0], swap({values[0], 0}).x);
  }

  static FOVEAL_DEVICE core::SoftmaxState total(const float (&maxima)[1], const float (&sums)[1],
                                                const float (&peaks)[1]) {
    const float2 other = swap({sums[0], peaks[0]});
    return {maxima[0], sums[0] + other.x, fmaxf(peaks[0], other.y)};
  }

 private:
  static FOVEAL_DEVICE int barrier() { return 1 + row() / kWarpSize; }

  static FOVEAL_DEVICE float2 swap(float2 own) {
    const SharedAddress place = own_lines() + (2 * lane_index() + half()) * sizeof(float2);
    ptx::store_shared(place, own);
    meet();
    const auto other = ptx::load_shared<float2>(place ^ sizeof(float2));
    meet();
    return other;
  }
};

}  // namespace foveal::cuda::sm100
