// The latent kernel's last warp: from the plan to steps. Both blocks of a pair find the same ones.
#pragma once

#include "cuda/sm100/latent_pipeline.cuh"
#include "cuda/sm100/latent_reading.cuh"

namespace foveal::cuda::sm100::latent {

template <int kBlocks>
class Walker {
 public:
  FOVEAL_DEVICE Walker(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                       const Readings& readings)
      : problem_(problem), gathers_(gathers), readings_(readings) {}

  FOVEAL_DEVICE void run(const core::PlanView& plan, const core::Partials& partials) {
    auto& memory = shared<kBlocks>();
    memory.queue.start(problem_, plan);
    for (;; tile_ = (tile_ + 1) % Shared<kBlocks>::kTiles) {
      Step& step = free_step();
      pipeline::ListedTile& tile = memory.tiles[tile_];
      bool has_tile = false;
      if (lane_index() == 0) {
        has_tile = memory.queue.next(problem_, plan, partials, tile);
        if (has_tile) tile = pipeline::ListedTile::of(problem_, tile);
      }
      has_tile = __any_sync(kAllLanes, has_tile);
      publish(step, has_tile ? Content::kQueries : Content::kEnd);
      if (!has_tile) return;
      for (int key = tile.keys.begin; key < tile.keys.end;) key = walk_batch(tile, key);
    }
  }

 private:
  /// Entries are read for so many blocks at once.
  static constexpr int kBatch = 4;
  static constexpr int kLaneKeys = kKeys / kWarpSize;

  FOVEAL_DEVICE Step& free_step() const {
    shared<kBlocks>().step_free.wait_for_last_lap(position_, "step_free");
    __syncwarp();
    return shared<kBlocks>().steps[position_.stage()];
  }

  FOVEAL_DEVICE void publish(Step& step, Content content) {
    step.content = content;
    step.tile = static_cast<uint8_t>(tile_);
    shared<kBlocks>().step_ready[position_].arrive_as_warp();
    position_.advance();
  }

  /// Returns where it ends. Blocks without keys are left out.
  FOVEAL_DEVICE int walk_batch(const pipeline::ListedTile& tile, int first) {
    const pipeline::KeySpan span(gathers_, tile, first, kBatch * kKeys);
    const int list = first >= tile.request.extra_begin && problem_.has_extra_cache() ? 1 : 0;
    const Reading& reading = readings_.of_list[list];
    int entries[kBatch * kLaneKeys];
#pragma unroll
    for (int i = 0; i < kBatch * kLaneKeys; ++i)
      entries[i] = span.fetch_entry(problem_, i * kWarpSize + lane_index());
#pragma unroll 1
    for (int block = 0; block * kKeys < span.keys().size(); ++block) {
      pipeline::FoundKey found[kLaneKeys];
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i)
        found[i] = span.find(problem_, block * kKeys + i * kWarpSize + lane_index(), entries[i]);
#pragma unroll
      for (int i = kLaneKeys; i < kBatch * kLaneKeys; ++i) entries[i - kLaneKeys] = entries[i];
      if (!__any_sync(kAllLanes, (found[0].readers | found[1].readers) != 0)) continue;

      Step& step = free_step();
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        const core::Place place = found[i].place;
        const int row =
            place.page * reading.page_rows + place.row * reading.row_rows + tile.kv_head * reading.head_rows;
        step.rows[i * kWarpSize + lane_index()] = place.exists() ? row : -1;
        step.header.readers[i * kWarpSize + lane_index()] = found[i].readers;
        if (!reading.gathers) prefetch(span.cache(), place, tile.kv_head, reading.layout);
      }
      step.header.facts = span.facts(block, kKeys);
      step.list = static_cast<uint8_t>(list);
      publish(step, Content::kKeys);
    }
    return span.keys().end;
  }

  /// The movers' registers hold one block, which is too little to cover device memory's latency.
  static FOVEAL_DEVICE void prefetch(const core::KvCache& cache, core::Place place, int head,
                                     const core::PackedLayout& layout) {
    const uint8_t* const row = cache.row(place, head);
    const int bytes = layout.tail_offset() + 2 * (layout.width - layout.codes);
#pragma unroll 1
    for (int byte = 0; byte < bytes + tile::kLineBytes - tile::kChunkBytes; byte += tile::kLineBytes)
      ptx::prefetch_to_l2_if(place.exists(), row + min(byte, bytes - 1));
    ptx::prefetch_to_l2_if(place.exists() & layout.scales_follow_page, cache.scales(place, head));
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const Readings& readings_;
  tile::RingPosition<Shared<kBlocks>::kSteps> position_;
  int tile_ = 0;
};

}  // namespace foveal::cuda::sm100::latent
