// What the indexer's warps share: its sizes, its ring of keys, and how rows reach shared memory.
#pragma once

#include "cuda/common/index_schedule.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm90::indexer {

using tile::kChunkBytes;
using tile::kLineBytes;

inline constexpr int kScorers = 3;
inline constexpr int kThreads = (kScorers + 1) * kWarpgroupSize;
inline constexpr int kMaxDim = 128;
inline constexpr int kProductKeys = 64;
inline constexpr int kColumns = 128;
inline constexpr int kQuad = 4;
/// The columns are so ordered that those of one lane are neighbouring heads of one token.
inline constexpr int kLaneHeads = kColumns / kQuad;

static_assert(kKeyBlock == kWarpgroupSize && kColumns == kWarpgroupSize, "a thread loads a row");

using Rows = tile::Swizzled<kWarpgroupSize>;

template <DType kType>
struct SharedMemory {
  static constexpr int kPanels = kMaxDim * core::element_bytes(kType) / kLineBytes;
  static constexpr int kStages = kPanels == 1 ? 8 : 3;
  using Position = tile::RingPosition<kStages>;

  uint8_t queries[kScorers][kPanels * Rows::kPanelBytes];
  uint8_t keys[kStages][kPanels * Rows::kPanelBytes];
  float scales[kStages][kKeyBlock];  ///< NaN for a key whose page isn't there.
  float weights[kScorers][kQuad][kLaneHeads];
  IndexSchedule schedule;
  tile::BarrierRing<kStages> keys_ready;
  tile::BarrierRing<kStages> keys_free;

  FOVEAL_DEVICE uint32_t* lent() {
    static_assert(sizeof(keys) >= kLentBytes);
    return reinterpret_cast<uint32_t*>(keys);
  }
};

FOVEAL_DEVICE int thread_in_warpgroup() { return static_cast<int>(threadIdx.x % kWarpgroupSize); }

/// Each thread of a warpgroup names the source of one row, or null for zeros; its warp copies `kBytes` a
/// lane.
template <int kPanels, int kBytes>
FOVEAL_DEVICE void copy_rows(Rows rows, const uint8_t* own_source, int row_bytes) {
  constexpr int kRowLanes = kLineBytes / kBytes;
  constexpr int kUnroll = kBytes == kChunkBytes ? kRowLanes : 1;
  const int byte = lane_index() % kRowLanes * kBytes;
#pragma unroll kUnroll
  for (int first = 0; first < kWarpSize; first += kWarpSize / kRowLanes) {
    const int owner = first + lane_index() / kRowLanes;
    const uint8_t* const source = from_lane(own_source, owner);
    const int row = thread_in_warpgroup() / kWarpSize * kWarpSize + owner;
    const SharedAddress target = rows.chunk(row, byte / kChunkBytes) + byte % kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int offset = panel * kLineBytes + byte;
      ptx::copy_async<kBytes>(target + panel * Rows::kPanelBytes, source + offset,
                              source != nullptr && offset < row_bytes);
    }
  }
}

}  // namespace foveal::cuda::sm90::indexer
