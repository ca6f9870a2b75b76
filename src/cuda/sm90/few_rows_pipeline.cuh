// What the few-rows kernel's warps share: its shapes and its ring of buffers.
#pragma once

#include "cuda/sm90/roles.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/transposed_layout.cuh"

namespace foveal::cuda::sm90::few_rows {

inline constexpr int kKeys = 64;

struct Sizes {
  int key_dim;
  int value_dim;
  bool is_latent;
};

/// A kernel for the usual calls has plain scores, values of the full width and one encoding.
template <DType kElement, int kQueryRows, Sizes kSizes, tile::Repertoire kEncodings>
struct Shape {
  static constexpr DType kType = kElement;
  static constexpr int kRows = kQueryRows;
  static constexpr int kKeyDim = kSizes.key_dim;
  static constexpr int kValueDim = kSizes.value_dim;
  static constexpr bool kIsLatent = kSizes.is_latent;
  static constexpr bool kIsUsual = kEncodings != tile::Repertoire::kAll;
  static constexpr auto kMasking = kIsUsual ? core::Masking::kWindow : core::Masking::kAll;
  static constexpr auto kRepertoire = kEncodings;

  /// Blocks of short rows pass too quickly for each warp to find rows in all of them.
  static constexpr int kTeams = kIsLatent ? 1 : 2;
  static constexpr int kBatch = kIsLatent ? 4 : 1;  ///< Rows are found for so many blocks at once.
  static constexpr int kTeamWarps = kLoaderWarps / kTeams;

  using Buffer = tile::SharedTile<kType, kKeys, kKeyDim + (kIsLatent ? 0 : kValueDim)>;
  using Keys = tile::SharedTile<kType, kKeys, kKeyDim>;
  using Queries = tile::SharedTile<kType, kRows, kKeyDim>;
  using Weights = tile::SharedTile<kType, kRows, kKeys>;
  static constexpr int kStages =
      core::lesser(8, (kSharedLimit - 11 * 1024) / (Buffer::kBytes + Queries::kBytes));
};

using Header = pipeline::BlockHeader<kKeys>;

/// Where a row's result goes, and what it is multiplied by.
struct alignas(16) RowTarget {
  void* address;
  float factor;
  float leg_factor;  ///< For the sums of a leg, before they are folded in.
};

template <class S>
struct Shared {
  using Position = tile::RingPosition<S::kStages>;

  static constexpr int kHeaders = 16;  ///< They are written before their buffers are free.
  static_assert(kHeaders >= S::kStages + S::kTeams + 2 * S::kBatch);

  typename S::Buffer::Memory buffers[S::kStages];
  /// One for each tile in turn. A tile has at least one block, so a free buffer implies a free one of these.
  typename S::Queries::Memory query_buffers[S::kStages];
  typename S::Weights::Memory weight_buffer;
  tile::RowExchange<S::kRows> exchange;
  RowTarget targets[S::kRows];
  core::Shares shares[S::kRows];
  Header headers[kHeaders];
  tile::BarrierRing<S::kStages> keys_ready;
  tile::BarrierRing<S::kStages> keys_free;
  TileTable<32, S::kMasking> tiles;

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % kHeaders]; }
  FOVEAL_DEVICE auto keys(Position position) const {
    return buffers[position.stage()].tile().template part<S::kKeyDim>();
  }
  FOVEAL_DEVICE auto values(Position position) const {
    return buffers[position.stage()].tile().template part<S::kValueDim>(S::kIsLatent ? 0 : S::Keys::kPanels);
  }
  FOVEAL_DEVICE auto queries(int tile) const { return query_buffers[tile % S::kStages].tile(); }
  FOVEAL_DEVICE auto weights() const { return weight_buffer.tile(); }
};

}  // namespace foveal::cuda::sm90::few_rows
