// What the latent kernel's warps share: its sizes and its ring of buffers.
#pragma once

#include "cuda/sm90/tile_table.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm90::latent {

inline constexpr int kRows = 64;
inline constexpr int kKeys = 48;
inline constexpr int kStages = 4;
inline constexpr int kValueDim = 512;
inline constexpr int kHalfColumns = kValueDim / 2;
inline constexpr int kQueryRowsPerBuffer = kRows / 2;

using tile::Repertoire;
using Position = tile::RingPosition<kStages>;
using KeyBuffer = tile::Swizzled<kKeys>;

/// The weights replace the keys' last 64 columns, which are no part of the values.
inline constexpr int kWeightsPanel = kValueDim / tile::kPanelColumns;
inline constexpr int kBufferBytes = (kWeightsPanel + 1) * KeyBuffer::kPanelBytes;

/// Rows are found for so many buffers at once.
inline constexpr int kBatch = 4;

/// A buffer is filled in passes of 16 rows. The scorer, which has time to spare, expands the last one.
inline constexpr int kScorersPass = kKeys / 16 - 1;

/// How many chunks of codes a lane holds while it expands a row: as many as its registers allow.
template <tile::Encoding kEncoding>
inline constexpr int kChunksAtOnce = tile::kLayoutOf<kEncoding, kValueDim>.code_bits == 4 ? 2 : 4;

enum class Content : uint8_t { kNothing, kKeys, kQueries, kEndOfRound };

struct alignas(8) Facts {
  int first_key = 0;
  bool is_last = false;  ///< Of its tile's blocks, or of the round if it is no block.
  bool is_on_edge = false;
  tile::Encoding encoding = tile::Encoding::k16Bit;
  uint8_t tiles_done = 0;  ///< If not 0, the output of tile `tiles_done - 1` leaves through this buffer.

  /// A tile's last block may be empty too, but no output leaves through it.
  FOVEAL_DEVICE bool ends_round() const { return is_last & (tiles_done != 0); }
};

/// What a buffer holds.
struct alignas(16) Header {
  uint64_t present;  ///< Bit 8 w + 2 i + j says that row 16 i + 2 w + j, which loader warp w fills, is a key.
  Facts facts;
};

inline constexpr uint64_t kAllPresent = 0x3F3F3F3F3F3F3F3F;

template <int kKeyDim>
struct Shared {
  static constexpr bool kHasTail = kKeyDim > kValueDim;

  uint8_t buffers[kStages][kBufferBytes];
  uint8_t query_tail[kHasTail ? kRows * tile::kLineBytes : 16];
  float factors[kStages][kRows];  ///< What the output is multiplied by, before a block or at its end.
  Header headers[kStages + kBatch];
  tile::BarrierRing<kStages> keys_ready;
  TileTable<kHasTail ? 19 : 96, true> tiles;
  bool needs_repair;

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % (kStages + kBatch)]; }
  FOVEAL_DEVICE KeyBuffer keys(Position position) const {
    return {shared_address(buffers[position.stage()])};
  }
  FOVEAL_DEVICE tile::Chunked weights(Position position) const {
    return {keys(position).line(0, kWeightsPanel)};
  }
};

/// The named barrier at which the scorer hands a buffer to the accumulators.
FOVEAL_DEVICE int handover(Position position) { return kFirstFreeBarrier + position.stage(); }

FOVEAL_DEVICE int first_row_of_warp() { return tile::kWarpRows * warp_in_group(); }

}  // namespace foveal::cuda::sm90::latent
