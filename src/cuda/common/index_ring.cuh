// A scorer's ring of keys, and how rows reach shared memory. Needs Hopper.
#pragma once

#include "cuda/common/index_schedule.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::indexer {

using tile::kChunkBytes;
using tile::kLineBytes;

inline constexpr int kMaxDim = 128;

static_assert(kKeyBlock == kWarpgroupSize, "a thread loads a row");

using Rows = tile::Swizzled<kWarpgroupSize>;

/// In shared memory, aligned to 1,024 bytes.
template <DType kType>
struct KeyRing {
  static constexpr int kPanels = kMaxDim * core::element_bytes(kType) / kLineBytes;
  static constexpr int kStages = kPanels == 1 ? 8 : 3;
  using Position = tile::RingPosition<kStages>;

  uint8_t keys[kStages][kPanels * Rows::kPanelBytes];
  float scales[kStages][kKeyBlock];  ///< NaN for a key whose page isn't there.
  tile::BarrierRing<kStages> keys_ready;
  tile::BarrierRing<kStages> keys_free;

  /// By one thread. So many arrivals free a block of keys.
  FOVEAL_DEVICE void init(int readers) {
    keys_ready.init(kWarpgroupSize + kWarpgroupSize / kWarpSize);
    keys_free.init(readers);
  }
};

FOVEAL_DEVICE int thread_in_warpgroup() { return static_cast<int>(threadIdx.x % kWarpgroupSize); }

/// Each thread of a warpgroup names the source of one row, or null for zeros; its warp copies `kBytes` a
/// lane.
template <int kPanels, int kBytes>
FOVEAL_DEVICE void copy_rows(Rows rows, const uint8_t* own_source, int row_bytes) {
  constexpr int kRowLanes = kLineBytes / kBytes;
  constexpr int kUnroll = kBytes == kChunkBytes ? kRowLanes : 1;
  const auto thread = static_cast<int>(fresh_thread_index() % kWarpgroupSize);
  const int byte = thread % kRowLanes * kBytes;
#pragma unroll kUnroll
  for (int first = 0; first < kWarpSize; first += kWarpSize / kRowLanes) {
    const int owner = first + thread % kWarpSize / kRowLanes;
    const uint8_t* const source = from_lane(own_source, owner);
    const int row = thread / kWarpSize * kWarpSize + owner;
    const SharedAddress target = rows.chunk(row, byte / kChunkBytes) + byte % kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int offset = panel * kLineBytes + byte;
      ptx::copy_async<kBytes>(target + panel * Rows::kPanelBytes, source + offset,
                              source != nullptr && offset < row_bytes);
    }
  }
}

}  // namespace foveal::cuda::indexer
