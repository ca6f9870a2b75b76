// What the dense kernel's warps share: jobs, notes, buffers and barriers.
#pragma once

#include "cuda/pipeline/block_header.cuh"
#include "cuda/pipeline/tile_queue.cuh"
#include "cuda/sm90/dense/arguments.cuh"
#include "cuda/sm90/dense/item_order.cuh"
#include "cuda/sm90/dense/score_exchange.cuh"
#include "cuda/tile/barrier.cuh"

namespace foveal::cuda::sm90::dense {

inline constexpr int kConsumerWarps = kWarpgroupSize / kWarpSize;

/// A work item that has rows. One without keys has one block, which is masked.
struct Job {
  core::Tile tile;
  const uint8_t* pages;  ///< The request's row of the page table, if there is one.
  core::Range readable;  ///< The keys that some query of the request sees: their values are numbers.
  StagedKeys staged;
  int first_key;
  int blocks;           ///< 0 ends the list.
  int short_consumers;  ///< So many warpgroups see no more than a short block's keys of the last block.
  float scale;          ///< Of the scores as the softmax gets them.
  float cap_factor;     ///< For `tile::SoftCap`.
  core::Mask::RequestPart mask;
  /// By query, round and round: whether it sees any of the tile's keys. The keys' loader knows that anyway.
  mutable uint8_t sees_keys[std::bit_ceil(unsigned{kMostRows})];
};

/// The columns of a block that a query sees.
struct alignas(2) QueryWindow {
  uint8_t begin;
  uint8_t end;
};

/// What the loader of a block's keys has found out about it. Windows are written only for a block on an edge,
/// and readers only for one that has holes, which its mark then says: keys whose page number is out of range.
template <int kKeys, int kRows>
struct BlockNote : pipeline::BlockHeader<kKeys> {
  static constexpr unsigned kWindows = std::bit_ceil(unsigned{kRows});

  QueryWindow windows[kWindows];  ///< By query, round and round.

  /// For a block on an edge. `first_row` is the warp's, counted like a tile's `rows`. `kept` has a bit for
  /// each key of the lane's two rows.
  template <int kCount>
  FOVEAL_DEVICE void mask(float (&scores)[kCount], const core::Divisor& group, int first_row,
                          uint2 kept = {~0U, ~0U}) const {
    using Layout = tile::QuadLayout;
    uint32_t present = ~0U;
    if (this->facts.mark != 0) [[unlikely]]
      present = Layout::keys_listed<kCount / 2, 1>(this->readers, 0);
#pragma unroll
    for (int own = 0; own < Layout::kOwnRows; ++own) {
      tile::hide<Layout>(
          scores, own,
          keys_of(group.quotient(first_row + Layout::row(own))) & present & (own == 0 ? kept.x : kept.y));
    }
  }

  /// A bit for each of the lane's keys in the query's window.
  FOVEAL_DEVICE uint32_t keys_of(int query) const {
    const QueryWindow window = windows[query % kWindows];
    return tile::keys_in<tile::QuadLayout>({window.begin, window.end});
  }
};

template <int kStages>
struct RingBarriers {
  tile::BarrierRing<kStages> ready;
  tile::BarrierRing<kStages> free;

  FOVEAL_DEVICE void init(int readers) {
    ready.init(1);
    free.init(readers);
  }
};

/// The first of the columns that this block of the grid multiplies.
template <Shape kShape>
FOVEAL_DEVICE int first_column() {
  static_assert(kShape.cluster == 1 || kShape.key_width == kShape.value_width);
  return kShape.cluster == 1 ? 0 : ptx::rank_in_cluster() * kShape.key_width;
}

template <Shape kShape>
struct Shared {
  static_assert(kShape.block <= kLongestBlock && kShape.rows() <= kMostRows);
  static constexpr int kJobSlots = 4;
  static constexpr int kLoaderWarps = 3;
  static constexpr int kWarps = kShape.consumers * kConsumerWarps;
  static constexpr Stages kStages = kShape.stages;
  using JobPosition = tile::RingPosition<kJobSlots>;
  using QueryPosition = tile::RingPosition<kStages.queries>;
  using KeyPosition = tile::RingPosition<kStages.keys>;
  using ValuePosition = tile::RingPosition<kStages.values>;
  using Note = BlockNote<kShape.block, kShape.rows()>;
  using Exchange = ScoreExchange<kShape.cluster == 1 ? 0 : kWarps, kShape.block / 2>;

  /// Of any type, in whole panels. The products leave out the columns past the shape's width.
  template <int kRows, int kPanels>
  using Buffer = typename tile::SharedTile<DType::kBFloat16, kRows, kPanels * tile::kPanelColumns>::Memory;

  Buffer<kConsumerRows, kShape.key_panels()> queries[kStages.queries][kShape.consumers];
  Buffer<kShape.block, kShape.key_panels()> keys[kStages.keys];
  Buffer<kShape.block, kShape.value_panels()> values[kStages.values];
  Job jobs[kJobSlots];
  pipeline::TileQueue<ItemOrder> tiles;
  JobPosition next_job;  ///< To be posted.
  Note notes[kStages.keys];
  RingBarriers<kJobSlots> job_barriers;
  RingBarriers<kStages.queries> query_barriers[kShape.consumers];
  RingBarriers<kStages.keys> key_barriers;
  RingBarriers<kStages.values> value_barriers;
  tile::Barrier landed[2];  ///< A block that its loader has yet to work on.
  Exchange exchange;

  FOVEAL_DEVICE void init_barriers() {
    job_barriers.init(kWarps + kLoaderWarps);
    for (auto& barriers : query_barriers) barriers.init(kConsumerWarps);
    key_barriers.init(kWarps);
    value_barriers.init(kWarps);
    for (tile::Barrier& barrier : landed) barrier.init(1);
    exchange.init();
  }

  FOVEAL_DEVICE Job& wait_for_job(JobPosition position) {
    job_barriers.ready.wait(position, "job ready");
    return jobs[position.stage()];
  }

  /// Calls `visit(job, position)` for each job of the list, by a whole warp.
  template <class Visitor>
  FOVEAL_DEVICE void for_each_job(const Visitor& visit) {
    for (JobPosition position;; position.advance()) {
      const Job& job = wait_for_job(position);
      if (warp_uniform(job.blocks) == 0) return;
      visit(job, position);
      job_barriers.free[position].arrive_as_warp();
    }
  }
};

}  // namespace foveal::cuda::sm90::dense
