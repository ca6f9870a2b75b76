// What the latent kernel's warps share: its sizes and its ring of buffers.
#pragma once

#include "cuda/sm90/roles.cuh"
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
using Header = pipeline::BlockHeader<kKeys>;

/// The weights replace the keys' last 64 columns, which are no part of the values.
inline constexpr int kWeightsPanel = kValueDim / tile::kPanelColumns;

/// Rows are found for so many buffers at once.
inline constexpr int kSweep = 4;

/// A buffer is filled in passes of 16 rows. The scorer, which has time to spare, expands the last one.
inline constexpr int kScorersPass = kKeys / 16 - 1;

/// Each block of a pair fills half of a buffer, and each of its warps three rows of that.
inline constexpr int kHalfKeys = kKeys / 2;
inline constexpr int kWarpRowsOfHalf = kHalfKeys / kLoaderWarps;

FOVEAL_DEVICE int row_of_half(int half, int warp, int own) {
  return kHalfKeys * half + kWarpRowsOfHalf * warp + own;
}

/// How many chunks of codes a lane holds while it expands a row: as many as its registers allow.
template <tile::Encoding kEncoding>
inline constexpr int kChunksAtOnce = tile::kLayoutOf<kEncoding, kValueDim>.code_bits == 4 ? 2 : 4;

/// The mark of a buffer with nothing to multiply. Keys have 0. With any other mark m, the output of tile m -
/// 1 leaves through the buffer, and `is_last` says that the round ends.
inline constexpr uint8_t kNoProduct = 0xFF;

/// What one instantiation fixes.
struct Variant {
  DType type;
  int key_dim;
  core::Masking masking;
  Repertoire repertoire;
  bool is_paired = false;  ///< Whether two blocks of a cluster share their rows, which are all packed.
  bool may_add_tail = false;
};

template <Variant kVariant>
struct Shape {
  static constexpr DType kType = kVariant.type;
  static constexpr int kKeyDim = kVariant.key_dim;
  static constexpr core::Masking kMasking = kVariant.masking;
  static constexpr Repertoire kRepertoire = kVariant.repertoire;
  static constexpr bool kIsPaired = kVariant.is_paired;
  static constexpr bool kMayAddTail = kVariant.may_add_tail;
};

template <class S>
struct Shared {
  static constexpr bool kHasTail = S::kKeyDim > kValueDim;
  static constexpr bool kHasBounds = core::includes(S::kMasking, core::Masking::kBounds);
  static_assert(!kHasBounds || S::kMasking == core::Masking::kBounds, "`visible` must be all of the mask");
  using Buffer = tile::SharedTile<S::kType, kKeys, kValueDim + tile::kPanelColumns>;
  using Keys = tile::SharedTile<S::kType, kKeys, S::kKeyDim>;
  using QueryTail = tile::SharedTile<S::kType, kHasTail ? kRows : 8, tile::kPanelColumns>;

  typename Buffer::Memory buffers[kStages];
  typename QueryTail::Memory query_tail;
  float factors[kStages][kRows];  ///< What the output is multiplied by, before a block or at its end.
  Header headers[kStages + kSweep];
  tile::BarrierRing<kStages> keys_ready;
  tile::BarrierRing<kStages> half_received;
  tile::BarrierRing<kStages> partner_received;
  TileTable<kHasTail ? (kHasBounds ? 9 : 15) : 64, S::kMasking, true> tiles;
  bool needs_repair;
  /// By each row of the scorer's tile. Beside the queries it has no registers to work bounds out.
  core::Range visible[kHasBounds ? kRows : 1];

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % (kStages + kSweep)]; }
  FOVEAL_DEVICE Keys keys(Position position) const {
    return buffers[position.stage()].tile().template part<S::kKeyDim>();
  }
  FOVEAL_DEVICE tile::Chunked weights(Position position) const {
    return {keys(position).line(0, kWeightsPanel)};
  }
};

/// The named barrier at which the scorer hands a buffer to the accumulators.
FOVEAL_DEVICE int handover(Position position) { return kFirstFreeBarrier + position.stage(); }

/// Among the loaders.
FOVEAL_DEVICE unsigned loader_thread() { return fresh_thread_index() - kWarpgroupSize; }

FOVEAL_DEVICE int first_row_of_warp() { return tile::kWarpRows * warp_in_group(); }

}  // namespace foveal::cuda::sm90::latent
