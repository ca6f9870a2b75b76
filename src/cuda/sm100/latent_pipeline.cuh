// What the latent kernel's warps share: its sizes, its rings, and how a row is dealt to the tensor cores.
//
// 64 query rows fill only half the lanes. So a row's columns are dealt to two halves: lanes 0 to 63 hold the
// queries' first half and meet the keys' first half, and lanes 64 to 127 the second. The halves' scores are
// then added. A lone block's buffers hold both halves of 64 keys; in a pair, block h holds half h.
#pragma once

#include "cuda/pipeline/key_walk.cuh"
#include "cuda/pipeline/tile_queue.cuh"
#include "cuda/sm100/operands.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::sm100::latent {

inline constexpr int kRows = 64;
inline constexpr int kKeys = 64;
inline constexpr int kValueDim = 512;
inline constexpr int kPanelBytes = kKeys * tile::kLineBytes;
/// Of a product along a panel's lines, and along the tail's.
inline constexpr int kPanelSteps = tile::kLineBytes / tile::kStepBytes;
inline constexpr int kTailSteps = kPanelSteps / 2;
/// Without the tail.
inline constexpr int kHalfPanels = kValueDim / tile::kPanelColumns / 2;

// The warps, in their order.
inline constexpr int kSoftmaxWarps = 4;
inline constexpr int kMoverWarps = 8;
inline constexpr int kScoresWarp = kSoftmaxWarps + kMoverWarps;
inline constexpr int kValuesWarp = kScoresWarp + 1;
inline constexpr int kWalkerWarp = kValuesWarp + 1;
inline constexpr int kThreads = (kWalkerWarp + 1) * kWarpSize;

// The columns of tensor memory.
inline constexpr int kOutputCells = 0;
inline constexpr int kScoreCells = kOutputCells + kValueDim / 2;
inline constexpr int kQueryCells = kScoreCells + kKeys;
inline constexpr int kStepCells = tile::kStepBytes / 4;
inline constexpr int kQueryTailCells = kQueryCells + kHalfPanels * kPanelSteps * kStepCells;
inline constexpr int kAllCells = 512;
static_assert(kQueryTailCells + kTailSteps * kStepCells <= kAllCells);

/// The output comes from two products of this many columns. Each half of the lanes gets half of each.
inline constexpr int kProductColumns = 256;

/// 64 rows: the columns from 512 on (the tail), and then whole panels.
struct Buffer {
  SharedAddress base;

  /// The second half's rows follow the first's.
  FOVEAL_DEVICE Panel<64> tail() const { return {base}; }
  FOVEAL_DEVICE Panel<128> panel(int slot) const { return {base + (1 + slot) * kPanelBytes}; }
  /// The tail is no part of the values, so the softmax takes its place once the keys have been scored.
  FOVEAL_DEVICE Panel<128> weights() const { return {base}; }
};

/// Which columns a buffer holds. Two neighbouring panels that are read as one of 128 rows are the two halves.
struct Share {
  int first_column;
  int to_odd_slot;
  int to_next_two;
  unsigned tail_halves;  ///< A bit for each.

  FOVEAL_DEVICE int column(int slot) const {
    return first_column + slot % 2 * to_odd_slot + slot / 2 * to_next_two;
  }

  static FOVEAL_DEVICE Share of_whole_rows(bool has_tail) { return {0, 64, 128, has_tail ? 3U : 0}; }
  /// The columns whose output lies in that half of the lanes.
  static FOVEAL_DEVICE Share of_half(int half, bool has_tail) {
    return {half * kProductColumns / 2, 64, kProductColumns, has_tail ? 1U << half : 0};
  }
  /// A pair's queries take two buffers, each with two panels of both halves.
  static FOVEAL_DEVICE Share of_both_halves(int part, bool has_tail) {
    return {part * kProductColumns, kProductColumns / 2, 64, has_tail && part == 0 ? 3U : 0};
  }
};

enum class Content : uint8_t { kKeys, kQueries, kEnd };

/// What the walker tells all other warps. Queries start a tile, and so end the one before.
struct alignas(16) Step {
  int rows[kKeys];  ///< For gather4, or else slots; -1 for a key that isn't there.
  pipeline::BlockHeader<kKeys> header;
  Content content;
  uint8_t tile;
  uint8_t list;
};

template <int kBlocks>
struct Shared {
  static constexpr int kSlots = 2 * kHalfPanels / kBlocks;
  static constexpr int kStages = kBlocks == 1 ? 3 : 5;
  static constexpr int kSteps = kStages + 2;
  /// The softmax holds on to a tile until it has seen the next.
  static constexpr int kTiles = kSteps + 1;
  using Position = tile::RingPosition<kStages>;

  uint8_t buffers[kStages][(1 + kSlots) * kPanelBytes];
  uint8_t exchange[kPanelBytes];  ///< Between the softmax warps that share rows.
  Step steps[kSteps];
  pipeline::ListedTile tiles[kTiles];
  pipeline::TileQueue<> queue;
  tile::BarrierRing<kSteps> step_ready;
  tile::BarrierRing<kSteps> step_free;
  tile::BarrierRing<kStages> keys_ready;
  tile::BarrierRing<kStages> keys_free;
  // These four have a phase for each block of keys.
  tile::Barrier scores_ready;
  tile::Barrier scores_free;
  tile::Barrier weights_ready;
  tile::Barrier values_done;
  ptx::TensorAddress cells;

  /// The first block of a pair also waits for its peer's issuers.
  FOVEAL_DEVICE void init(int peers) {
    step_ready.init(1);
    step_free.init(kWalkerWarp);
    keys_ready.init(kMoverWarps + peers);
    keys_free.init(1);
    scores_ready.init(1);
    scores_free.init(kSoftmaxWarps + peers);
    weights_ready.init(kSoftmaxWarps + peers);
    values_done.init(1);
  }

  FOVEAL_DEVICE Buffer buffer(Position position) const { return {shared_address(buffers[position.stage()])}; }
};

template <int kBlocks>
FOVEAL_DEVICE Shared<kBlocks>& shared() {
  static_assert(sizeof(Shared<kBlocks>) <= kSharedLimit);
  return dynamic_shared<Shared<kBlocks>>();
}

/// Calls `take(step, content, release)` for each step but the last, and returns at that. By a whole warp,
/// which calls `release()` once it has read the step.
template <int kBlocks, class Take>
FOVEAL_DEVICE void for_each_step(const Take& take) {
  for (tile::RingPosition<Shared<kBlocks>::kSteps> position;; position.advance()) {
    shared<kBlocks>().step_ready.wait(position, "step_ready");
    const Step& step = shared<kBlocks>().steps[position.stage()];
    const auto content = static_cast<Content>(warp_uniform(static_cast<int>(step.content)));
    if (content == Content::kEnd) return;
    take(step, content, [&] { shared<kBlocks>().step_free[position].arrive_as_warp(); });
  }
}

}  // namespace foveal::cuda::sm100::latent
