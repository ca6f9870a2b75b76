// How the latent kernel's accumulators refill its ring.
#pragma once

#include "cuda/sm90/key_blocks.cuh"
#include "cuda/sm90/latent_pipeline.cuh"

namespace foveal::cuda::sm90::latent {

/// Fills the ring with a round's tiles: two buffers of queries, then the keys; at the end, one empty buffer.
/// Finding a row takes a long chain of instructions, so each lane finds one for a batch of buffers: eight
/// lanes a buffer, of which six have a row.
template <DType kType, int kKeyDim, bool kQuantised>
class Loader {
 public:
  FOVEAL_DEVICE explicit Loader(const core::AttentionProblem& problem) : problem_(problem) {}

  /// Before the barrier that precedes `load(position)`.
  FOVEAL_DEVICE void prepare(Position position) {
    if (next_in_batch_ < batch_size_) return;
    const Batch batch = key_ == kQueriesNext ? find_queries(position) : find_keys(position);
    if (batch.next_key != kQueriesNext) fetch_entry(batch.next_key);
    // Taken from one lane, all of the cursor can stay in uniform registers.
    next_in_batch_ = 0;
    batch_size_ = warp_uniform(batch.size);
    key_ = warp_uniform(batch.next_key);
    tile_ += key_ == kQueriesNext ? 1 : 0;
  }

  /// As soon as the buffer is free.
  FOVEAL_DEVICE void load(Position position) {
    ++next_in_batch_;
    const Flags flags = shared().flags(position);
    if (kQuantised && flags.encoding != tile::Encoding::k16Bit) {
      tile::visit_quantised<kKeyDim>(flags.encoding, [&]<tile::Encoding kEncoding>() {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          source_.copy_quantised<kEncoding>(rows(position, pass), finder_of(pass), kKeyDim);
        }
      });
    } else {
      copy_passes<0, kEarlyPasses>(position, flags.content);
    }
    if constexpr (kQuantised) ptx::commit_copies();
  }

  /// Copies the rest of the last buffer that was loaded, if the cache is 16-bit.
  FOVEAL_DEVICE void complete(Position position) const {
    const Content content = shared().flags(position).content;
    if (content == Content::kNothing) return;
    copy_passes<kEarlyPasses, kPasses>(position, content);
    shared().keys_ready[position].arrive_after_copies();
    shared().keys_ready[position].arrive_as_warp();
  }

  /// Makes ready the last but one buffer that was loaded, if a cache is quantised.
  static FOVEAL_DEVICE void expand(Position position) {
    const Flags flags = shared().flags(position);
    if (flags.content == Content::kNothing) return;
    ptx::wait_for_copies<1>();
    __syncwarp();
    if (flags.encoding != tile::Encoding::k16Bit) {
      tile::visit_quantised<kKeyDim>(flags.encoding, [&]<tile::Encoding kEncoding>() {
        const RowLoader first = rows(position, 0);
#pragma unroll 1
        for (int pass = 0; pass < kPasses; ++pass) first.below(16 * pass).template expand<kEncoding, 4>();
      });
    }
    ptx::fence_async_proxy();
    shared().keys_ready[position].arrive_as_warp();
  }

 private:
  using RowLoader = tile::RowLoader<kType, kKeys, kKeyDim>;
  static constexpr int kQueriesNext = -1;

  /// A warp that starts many copies stalls until the first have landed. So that this doesn't hold up the next
  /// product, most rows of a 16-bit buffer are copied once that product has been issued.
  static constexpr int kEarlyPasses = kQuantised ? kPasses : 1;

  struct Batch {
    int size;
    int next_key;
  };

  static FOVEAL_DEVICE Shared<kKeyDim>& shared() { return dynamic_shared<Shared<kKeyDim>>(); }
  static FOVEAL_DEVICE int thread() { return thread_index() - kWarpgroupSize; }
  static FOVEAL_DEVICE int own_buffer() { return lane_index() / 8; }
  static FOVEAL_DEVICE int own_row() {
    return lane_index() % 8 / 2 * 16 + thread() / kWarpSize * 2 + lane_index() % 2;
  }
  static FOVEAL_DEVICE int own_key() { return own_buffer() * kKeys + own_row(); }
  static FOVEAL_DEVICE bool finds_one_of(core::Range keys) {
    return own_row() < kKeys && own_key() < keys.size();
  }

  static FOVEAL_DEVICE RowLoader rows(Position position, int pass) {
    return RowLoader(shared().keys(position), 2 * warp_index() - kLoaderWarps + lane_index() / 16)
        .below(16 * pass);
  }

  FOVEAL_DEVICE int finder_of(int pass) const {
    return 8 * (next_in_batch_ - 1) + 2 * pass + lane_index() / 16;
  }

  template <int kFirst, int kEnd>
  FOVEAL_DEVICE void copy_passes(Position position, Content content) const {
#pragma unroll
    for (int pass = kFirst; pass < kEnd; ++pass) {
      const bool has_rows =
          content == Content::kKeys || (content == Content::kQueries && 16 * pass < kQueryRowsPerBuffer);
      if (has_rows) source_.copy(rows(position, pass), finder_of(pass), kKeyDim);
    }
  }

  FOVEAL_DEVICE Batch find_queries(Position position) {
    const int tiles_left = shared().tiles.size() - tile_;
    if (thread() < kBatch) {
      Flags flags;
      if (tiles_left > 0) flags.content = Content::kQueries;
      if (tiles_left == 0 && thread() == 0) flags.content = Content::kEndOfRound;
      if (thread() == (tiles_left > 0 ? 1 : 0)) flags.tiles_done = static_cast<uint8_t>(tile_);
      shared().header(position + thread()) = {0, 0, flags};
    }
    if (tiles_left <= 0) return {kBatch, kQueriesNext};
    const core::Tile& tile = shared().tiles[tile_];
    source_ = query_source(problem_, tile, own_buffer() * kQueryRowsPerBuffer + own_row());
    return {kRows / kQueryRowsPerBuffer, tile.keys.begin};
  }

  FOVEAL_DEVICE void fetch_entry(int key) {
    const core::Tile& tile = shared().tiles[tile_];
    if (finds_one_of(block_at<kBatch * kKeys>(tile, key)))
      entry_ = problem_.fetch_entry(tile.request, key + own_key());
  }

  FOVEAL_DEVICE Batch find_keys(Position position) {
    const core::Tile& tile = shared().tiles[tile_];
    const core::Range keys = block_at<kBatch * kKeys>(tile, key_);
    const core::KvCache& cache = cache_of(problem_, tile, key_);
    source_ = {cache,
               finds_one_of(keys) ? problem_.place(tile.request, key_ + own_key(), entry_) : core::Place{},
               tile.kv_head};

    const unsigned present = __ballot_sync(kAllLanes, source_.exists());
    if (lane_index() < kBatch) {
      Header& header = shared().header(position + lane_index());
      reinterpret_cast<uint8_t*>(&header.present)[thread() / kWarpSize] = present >> 8 * lane_index();
      if (thread() < kBatch) {
        const core::Range block = block_at<kKeys>(tile, key_ + min(thread() * kKeys, keys.size()));
        header.first_key = block.begin;
        header.flags = {Content::kKeys, tile::encoding_of(cache), block.end == tile.keys.end,
                        is_on_edge(problem_, tile, block)};
      }
    }
    return {max(core::ceil_div(keys.size(), kKeys), 1), keys.end == tile.keys.end ? kQueriesNext : keys.end};
  }

  const core::AttentionProblem& problem_;
  int tile_ = 0;  ///< With `key_`, where the next batch starts.
  int key_ = kQueriesNext;
  core::IndexEntry entry_;  ///< Of this lane's key in the next batch.
  RowSource source_;        ///< This lane's row in the present batch.
  int batch_size_ = 0;
  int next_in_batch_ = 0;
};

}  // namespace foveal::cuda::sm90::latent
