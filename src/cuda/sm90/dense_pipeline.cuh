// What the dense kernel's warps share: its shapes, its arguments and its buffers.
#pragma once

#include <cuda.h>

#include "core/plan.h"
#include "cuda/pipeline/block_header.cuh"
#include "cuda/pipeline/early_reads.cuh"
#include "cuda/pipeline/tile_queue.cuh"
#include "cuda/sm90/dense_order.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/row_store.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::sm90::dense {

inline constexpr int kConsumerWarps = kWarpgroupSize / kWarpSize;

/// The depths of the rings.
struct Stages {
  int queries;
  int keys;
  int values;
};

template <int kKeyColumns, int kValueColumns, int kWarpgroups, int kKeys, Stages kRings, int kPanels>
struct TileShape {
  static constexpr auto kMasking = kKeys > 64 ? core::Masking::kWindow : core::Masking::kAll;
  static constexpr int kKeyWidth = kKeyColumns;
  static constexpr int kValueWidth = kValueColumns;
  static constexpr int kConsumers = kWarpgroups;
  static constexpr int kBlock = kKeys;  ///< Keys in one step.
  static constexpr int kQueryStages = kRings.queries;
  static constexpr int kKeyStages = kRings.keys;
  static constexpr int kValueStages = kRings.values;
  /// Of the queries; wgmma reads the others from shared memory.
  static constexpr int kRegisterPanels = kPanels;
  static constexpr bool kReadsSharedQueries = kRegisterPanels * tile::kPanelColumns < kKeyWidth;
  static constexpr int kShortBlock = core::round_up(kBlock / 2, 16);
  static constexpr int kRows = kConsumers * kConsumerRows;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
};

struct Arguments {
  CUtensorMap key_map;
  CUtensorMap value_map;
  core::AttentionProblem problem;
  core::PlanView plan;
  core::Partials partials;
  pipeline::EarlyReads early_reads;
  int box_rows;                 ///< Of both maps; 0 if there are none.
  core::Divisor key_alignment;  ///< Blocks start at its multiples, so that no box leaves its page.
  bool fences_every_step;       ///< Whether threads copy every block, and leave the fence to the consumers.
};

/// A work item that has rows. One without keys has one block, which is masked.
struct Job {
  core::Tile tile;
  core::Range unmasked;  ///< The keys that every row sees.
  core::Range readable;  ///< The keys that some query of the request sees: their values are numbers.
  int first_query;
  int first_key;
  int blocks;           ///< 0 ends the list.
  int short_consumers;  ///< So many warpgroups see no more than `kShortBlock` keys of the last block.
  float scale;
};

/// Readers are written only for a block that has holes, which its mark then says: keys of the tile whose page
/// number is out of range.
template <int kKeys>
struct BlockNote : pipeline::BlockHeader<kKeys> {
  // Both count from the start of the block.
  core::Range keys;    ///< Of the tile.
  core::Range window;  ///< Of the tile's first query. The next query's lies one further.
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

template <DType kType, class Shape>
struct Shared {
  using Queries = tile::SharedTile<kType, kConsumerRows, Shape::kKeyWidth>;
  using Keys = tile::SharedTile<kType, Shape::kBlock, Shape::kKeyWidth>;
  using Values = tile::SharedTile<kType, Shape::kBlock, Shape::kValueWidth>;
  using Note = BlockNote<Shape::kBlock>;
  static constexpr int kJobSlots = 4;
  static constexpr int kLoaderWarps = 3;
  using JobPosition = tile::RingPosition<kJobSlots>;
  using QueryPosition = tile::RingPosition<Shape::kQueryStages>;
  using KeyPosition = tile::RingPosition<Shape::kKeyStages>;
  using ValuePosition = tile::RingPosition<Shape::kValueStages>;

  typename Queries::Memory queries[Shape::kQueryStages][Shape::kConsumers];
  typename Keys::Memory keys[Shape::kKeyStages];
  typename Values::Memory values[Shape::kValueStages];
  Job jobs[kJobSlots];
  pipeline::TileQueue<ItemOrder, Shape::kMasking> tiles;
  JobPosition next_job;               ///< To be posted.
  Note notes[2 * Shape::kKeyStages];  ///< One is written before its buffer is free.
  RingBarriers<kJobSlots> job_barriers;
  RingBarriers<Shape::kQueryStages> query_barriers[Shape::kConsumers];
  RingBarriers<Shape::kKeyStages> key_barriers;
  RingBarriers<Shape::kValueStages> value_barriers;

  FOVEAL_DEVICE void init_barriers() {
    constexpr int kWarps = Shape::kConsumers * kConsumerWarps;
    job_barriers.init(kWarps + kLoaderWarps);
    for (auto& barriers : query_barriers) barriers.init(kConsumerWarps);
    key_barriers.init(kWarps);
    value_barriers.init(kWarps);
  }

  FOVEAL_DEVICE Note& note(uint32_t block) { return notes[block % (2 * Shape::kKeyStages)]; }

  FOVEAL_DEVICE const Job& wait_for_job(JobPosition position) {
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
