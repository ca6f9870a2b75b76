// What the few-rows kernels' warps share: their shapes and their ring of buffers.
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

/// What a kernel is compiled for.
struct Variant {
  DType ring_type;  ///< That of the queries, or e4m3 for codes that stay as they are.
  Sizes sizes;
  tile::Repertoire repertoire = tile::Repertoire::k16Bit;  ///< Of the rows that become `ring_type`.
  core::Masking masking = core::Masking::kAll;
  bool takes_any_scores = masking == core::Masking::kAll;  ///< And values short of the full width.

  constexpr bool is_usual() const { return !takes_any_scores; }
  constexpr bool may_add_tail() const {
    return sizes.key_dim == core::kTailColumn && repertoire != tile::Repertoire::kUsualFormat;
  }
  constexpr bool takes_dropout() const { return masking == core::Masking::kAll; }
};

/// One scorer can't keep up with rows of up to 128 bytes, nor with a small call's of 256. Such blocks are
/// half the size, so that a multiprocessor holds two.
constexpr bool has_twins(const Variant& variant, bool has_one_tile) {
  const bool is_short = has_one_tile || variant.ring_type == DType::kFloat8E4m3;
  return variant.sizes.key_dim <= (is_short ? 128 : 64);
}

/// A kernel with `kOneTile` has one tile in each block, whose queries the scorer fetches.
template <Variant kVariant, int kTileRows, bool kOneTile>
struct Shape {
  static constexpr bool kHasOneTile = kOneTile;
  static constexpr bool kHoldsCodes = kVariant.ring_type == DType::kFloat8E4m3;
  /// Of the products.
  static constexpr DType kType = kHoldsCodes ? DType::kFloat16 : kVariant.ring_type;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeyDim = kVariant.sizes.key_dim;
  static constexpr int kValueDim = kVariant.sizes.value_dim;
  static constexpr int kValuePanels = kValueDim / tile::kPanelColumns;
  static constexpr bool kIsLatent = kVariant.sizes.is_latent;
  static constexpr bool kHasTail = kKeyDim > core::kTailColumn;
  static constexpr bool kMayAddTail = kVariant.may_add_tail();
  static constexpr auto kRepertoire = kVariant.repertoire;
  static constexpr bool kIsUsual = kVariant.is_usual();
  static constexpr bool kTakesDropout = kVariant.takes_dropout() && !kOneTile;
  /// With bounds, a small call's kernel would be too long to start warm.
  static constexpr auto kMasking = kOneTile ? core::without_bounds(kVariant.masking) : kVariant.masking;
  /// Whether rows reach the ring as they are in memory.
  static constexpr bool kOnlyCopies = kRepertoire == tile::Repertoire::k16Bit;
  static_assert(kOnlyCopies || (kIsLatent && !kHoldsCodes));

  static constexpr int kResidents = has_twins(kVariant, kOneTile) ? 2 : 1;
  static constexpr int kLoaderWarps = sm90::kLoaderWarps / kResidents;
  static constexpr int kThreads = kWarpgroupSize + kLoaderWarps * kWarpSize;
  static constexpr int kScorerRegisters = kResidents == 1 ? 248 : 152;
  static constexpr int kLoaderRegisters = kResidents == 1 ? 128 : 104;
  /// Each block also takes a kilobyte for the system.
  static constexpr int kSharedBytes = (kSharedLimit + 1024) / kResidents - 1024;

  /// Blocks of short rows pass too quickly for eight warps to find rows in all of them.
  static constexpr int kTeamWarps = kIsLatent ? kLoaderWarps : 4;
  static constexpr int kTeams = kLoaderWarps / kTeamWarps;
  /// Rows are found for so many blocks at once.
  static constexpr int kSweep = kIsLatent ? 4 : kHoldsCodes || kTeams == 1 ? 2 : 1;

  /// To the loaders, two codes are one element.
  static constexpr int kCodesPerElement = kHoldsCodes ? 2 : 1;
  template <int kColumns>
  using Part =
      tile::SharedTile<kType, kKeys, core::round_up(kColumns / kCodesPerElement, tile::kPanelColumns)>;
  using Keys = Part<kKeyDim>;
  using Values = Part<kValueDim>;
  using Buffer = tile::SharedTile<kType, kKeys, Keys::kColumns + (kIsLatent ? 0 : Values::kColumns)>;
  using Queries = tile::SharedTile<kType, kRows, kKeyDim>;
  using Weights = tile::SharedTile<kType, kRows, kKeys>;

  static constexpr int kMostStages = 8;
  static constexpr int kRingBytes = kSharedBytes - (kHasOneTile ? 9 : 11) * 1024;
  static constexpr int kQueryBuffers =
      kHasOneTile ? 1
      : kIsLatent ? 2
                  : core::lesser(kMostStages, kRingBytes / (Buffer::kBytes + Queries::kBytes));
  static constexpr int kStages =
      core::lesser(kIsLatent || kHasOneTile ? kMostStages : kQueryBuffers,
                   (kRingBytes - kQueryBuffers * Queries::kBytes) / Buffer::kBytes);
  static_assert(kStages >= 2);
  static_assert(kStages > (kTeams - 1) * kSweep, "a team must not wait two laps ahead");

  using Scores = float[kRows / 2];
  using Sums = float[kValuePanels][kRows / 2];

  static FOVEAL_DEVICE bool are_query_codes(DType type) {
    return kHoldsCodes && !kIsLatent && type == DType::kFloat8E4m3;
  }
  /// That the loaders copy for each query row.
  static FOVEAL_DEVICE int query_elements(const core::AttentionProblem& problem) {
    return kIsLatent ? kKeyDim : problem.key_dim >> (are_query_codes(problem.q.type) ? 1 : 0);
  }
};

using Header = pipeline::BlockHeader<kKeys>;

/// Where a row's result goes, and what it is multiplied by.
struct alignas(16) RowTarget {
  void* address;
  float factor;
  float leg_factor;  ///< For the sums of a leg, before they are folded in.
};

/// Stands in for a `TileTable`.
struct OneTile {
  pipeline::ListedTile tile;
  int clusters;            ///< That share the tile.
  int cluster;             ///< The block's own among them.
  core::Range padding[2];  ///< The ragged tokens before the first request and after the last.
  int warp_values[2][kWarpSize];

  FOVEAL_DEVICE const pipeline::ListedTile& operator[](int /*index*/) const { return tile; }
};

template <class S>
struct Shared {
  using Position = tile::RingPosition<S::kStages>;

  static constexpr int kHeaders = 16;  ///< They are written before their buffers are free.
  static_assert(kHeaders >= S::kStages + S::kTeams + 2 * S::kSweep);

  typename S::Buffer::Memory buffers[S::kStages];
  typename S::Queries::Memory query_buffers[S::kQueryBuffers];  ///< One for each tile in turn.
  typename S::Weights::Memory weight_buffer;
  tile::RowExchange<S::kRows> exchange;
  RowTarget targets[S::kRows];
  core::Shares shares[S::kRows];
  Header headers[kHeaders];
  tile::BarrierRing<S::kStages> keys_ready;
  tile::BarrierRing<S::kStages> keys_free;
  std::conditional_t<
      S::kHasOneTile, OneTile,
      pipeline::TileTable<32, S::kThreads, S::kLoaderWarps * kWarpSize, S::kMasking, S::kIsLatent, false>>
      tiles;

  /// By one thread, before a barrier of the whole block.
  FOVEAL_DEVICE void init() {
    keys_ready.init(S::kTeamWarps * (1 + kWarpSize));
    keys_free.init(kWarpgroupSize / kWarpSize);
  }

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % kHeaders]; }
  FOVEAL_DEVICE auto keys(Position position) const {
    return buffers[position.stage()].tile().template part<S::Keys::kColumns>();
  }
  FOVEAL_DEVICE typename S::Values values(Position position) const {
    return {keys(position).from_panel(S::kIsLatent ? 0 : S::Keys::kPanels)};
  }
  FOVEAL_DEVICE auto queries(int tile) const { return query_buffers[tile % S::kQueryBuffers].tile(); }
  FOVEAL_DEVICE auto weights() const { return weight_buffer.tile(); }
};

template <class S>
FOVEAL_DEVICE Shared<S>& shared() {
  static_assert(sizeof(Shared<S>) <= S::kSharedBytes);
  return dynamic_shared<Shared<S>>();
}

template <class S>
using Layout = tile::TransposedLayout<S::kRows, kScorers, Shared<S>>;

}  // namespace foveal::cuda::sm90::few_rows
