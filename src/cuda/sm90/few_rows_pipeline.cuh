// What the few-rows kernel's warps share: its shapes and its ring of buffers.
#pragma once

#include "cuda/sm90/key_blocks.cuh"
#include "cuda/sm90/tile_table.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/column_softmax.cuh"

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
  static constexpr auto kRepertoire = kEncodings;

  /// Blocks of short rows pass too quickly for each warp to find rows in all of them.
  static constexpr int kTeams = kIsLatent ? 1 : 2;
  static constexpr int kBatch = kIsLatent ? 4 : 1;  ///< Rows are found for so many blocks at once.
  static constexpr int kTeamWarps = kLoaderWarps / kTeams;

  static constexpr int kBufferBytes = 2 * kKeys * (kKeyDim + (kIsLatent ? 0 : kValueDim));
  static constexpr int kQueryBytes = 2 * kRows * kKeyDim;
  static constexpr int kStages = core::lesser(8, (kSharedLimit - 11 * 1024) / (kBufferBytes + kQueryBytes));
};

struct alignas(8) Facts {
  int first_key;
  bool is_last;  ///< Of its tile's blocks.
  bool is_on_edge;
};

/// What a buffer holds.
struct alignas(16) Header {
  uint64_t present;  ///< A bit for each row that is a key.
  Facts facts;
};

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

  uint8_t buffers[S::kStages][S::kBufferBytes];
  /// One for each tile in turn. A tile has at least one block, so a free buffer implies a free one of these.
  uint8_t query_buffers[S::kStages][S::kQueryBytes];
  uint8_t weight_buffer[S::kRows * tile::kLineBytes];
  tile::ColumnExchange<S::kRows> exchange;
  RowTarget targets[S::kRows];
  core::Shares shares[S::kRows];
  Header headers[kHeaders];
  tile::BarrierRing<S::kStages> keys_ready;
  tile::BarrierRing<S::kStages> keys_free;
  TileTable<42> tiles;

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % kHeaders]; }
  FOVEAL_DEVICE tile::Swizzled<kKeys> keys(Position position) const {
    return {shared_address(buffers[position.stage()])};
  }
  FOVEAL_DEVICE tile::Swizzled<kKeys> values(Position position) const {
    return keys(position).from_panel(S::kIsLatent ? 0 : S::kKeyDim / tile::kPanelColumns);
  }
  FOVEAL_DEVICE tile::Swizzled<S::kRows> queries(int tile) const {
    return {shared_address(query_buffers[tile % S::kStages])};
  }
  FOVEAL_DEVICE tile::Swizzled<S::kRows> weights() const { return {shared_address(weight_buffer)}; }
};

}  // namespace foveal::cuda::sm90::few_rows
