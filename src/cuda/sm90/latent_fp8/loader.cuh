// The FP8 latent kernel's first warpgroup. One warp brings the queries, and the others take the blocks of
// keys in turn, so that each has time to find its rows before their buffer is free.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/latent_fp8/pipeline.cuh"

namespace foveal::cuda::sm90::latent_fp8 {

class Loader {
 public:
  FOVEAL_DEVICE Loader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem),
        gathers_(gathers),
        warp_(warp_index()),
        count_(warp_ % kKeyWarps),
        skipped_(count_) {}

  /// A round's tiles.
  FOVEAL_DEVICE void run() {
#pragma unroll 1
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const pipeline::ListedTile& tile = shared().tiles[index];
      if (warp_ == kKeyWarps) {
        load_queries(tile, {count_++});
        continue;
      }
      const int blocks = blocks_of(tile);
#pragma unroll 1
      for (; skipped_ < blocks; skipped_ += kKeyWarps, count_ += kKeyWarps)
        load_keys(tile, tile.keys.begin + skipped_ * kKeys, {count_});
      skipped_ -= blocks;
    }
  }

 private:
  static constexpr int kKeyWarps = 3;
  using Sources = pipeline::RowSource[kKeys / kWarpSize];

  FOVEAL_DEVICE void load_queries(const core::Tile& tile, tile::RingPosition<1> position) const {
    const Sources sources = {pipeline::query_source(problem_, tile, lane_index()),
                             pipeline::query_source(problem_, tile, lane_index() + kWarpSize)};
    const Sources tails = {pipeline::query_source(problem_, tile, lane_index(), true),
                           pipeline::query_source(problem_, tile, lane_index() + kWarpSize, true)};
    // The buffer is free only just before it is needed.
    for (const auto& source : sources) source.prefetch<tile::Encoding::kE4m3, kValueDim>();
    shared().queries_free.wait_for_last_lap(position, "queries free");
    // A prefill reads its queries once, and they should not push its keys out of L2.
    copy<true>(shared().queries(), sources, tails, shared().queries_ready[position], ptx::cache_policy(true));
  }

  FOVEAL_DEVICE void load_keys(const pipeline::ListedTile& tile, int first_key, Position position) const {
    const pipeline::KeySpan span(gathers_, tile, first_key, kKeys);
    const int entries[2] = {span.fetch_entry(problem_, lane_index()),
                            span.fetch_entry(problem_, kWarpSize + lane_index())};
    Sources sources;
    uint8_t readers[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const pipeline::FoundKey key = span.find(problem_, i * kWarpSize + lane_index(), entries[i]);
      sources[i] = {span.cache(), key.place, tile.kv_head};
      readers[i] = key.readers;
    }
    shared().keys_free.wait_for_last_lap(position, "keys free");
    auto& header = shared().headers[position.stage()];
#pragma unroll
    for (int i = 0; i < 2; ++i) header.readers[i * kWarpSize + lane_index()] = readers[i];
    if (lane_index() == 0) header.facts = span.facts(0, kKeys);
    copy<false>(shared().keys(position), sources, sources, shared().keys_ready[position]);
  }

  /// Eight lanes share a row, and four its tail. Zeros stand for a row or a tail that isn't there.
  template <bool kTailsLieApart, class... Policy>
  FOVEAL_DEVICE void copy(Buffer buffer, const Sources& sources, const Sources& tails, tile::Barrier& ready,
                          Policy... policy) const {
    const int chunk = lane_index() % tile::kLineChunks;
    const bool has_tail = problem_.key_dim > kValueDim;
    pipeline::RowSource source = sources[0];
    pipeline::RowSource tail = tails[0];
#pragma unroll 2
    for (int first = 0; first < kKeys; first += 8) {
      if (first == kWarpSize) source = sources[1];
      if (first == kWarpSize) tail = tails[1];
      const int upper = first + lane_index() / tile::kLineChunks;
      const uint8_t* const rows[2] = {source.row_of(upper), source.row_of(upper + 4)};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int panel = 0; panel < Head::kPanels; ++panel) {
          ptx::copy_async(buffer.head.from_panel(panel).chunk(upper + 4 * i, chunk),
                          rows[i] + panel * tile::kLineBytes + chunk * tile::kChunkBytes, rows[i] != nullptr,
                          policy...);
        }
      }
      const uint8_t* const row = kTailsLieApart ? tail.row_of(upper + chunk / 4 * 4)
                                 : chunk < 4    ? rows[0]
                                                : rows[1];
      ptx::copy_async(buffer.tail_chunk(upper + chunk / 4 * 4, chunk % 4),
                      row + kValueDim + chunk % 4 * tile::kChunkBytes, (row != nullptr) & has_tail,
                      policy...);
    }
    ptx::mbarrier_expect_copies(ready.address());
    ready.arrive_as_warp();
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const int warp_;
  uint32_t count_;  ///< This warp's next position in its ring.
  int skipped_;     ///< The tile's blocks before this warp's next.
};

}  // namespace foveal::cuda::sm90::latent_fp8
