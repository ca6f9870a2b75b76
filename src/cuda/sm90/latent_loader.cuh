// How the latent kernel's accumulators refill its ring.
#pragma once

#include "cuda/sm90/latent_pipeline.cuh"

namespace foveal::cuda::sm90::latent {

/// Fills the ring with a round's tiles: two buffers of queries, then the keys; at the end, one empty buffer.
/// A buffer is copied in passes of 16 rows. Each lane finds one row for a batch of buffers: eight lanes a
/// buffer, of which six have a row.
template <DType kType, int kKeyDim, Repertoire kRepertoire>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem), gathers_(gathers) {}

  /// Copies the last pass of the buffer before `next`, and finds the rows of `next`. Under the values.
  FOVEAL_DEVICE void finish_previous(Position next) {
    const Position newest = next + -1;
    copy_any(newest, kScorersPass, thread());
    if (filling<0>().content() != Content::kNothing) shared().keys_ready[newest].arrive_after_copies();
    fillings_ = ptx::permute_bytes(fillings_, 0, 0x3200);  // The batch goes on, unless a new one is found.
    if (++in_batch_ >= batch_size()) find_batch(next);
    // Apart, each half of the search fits under the values.
    if ((in_batch_ == (batch_size() == kBatch ? 1 : 0)) & (key_ != kQueriesNext)) fetch_entry();
  }

  /// Copies the other passes, and expands those of the buffer before. This runs under the scores: under the
  /// softmax, so many copies would hold up its stores.
  FOVEAL_DEVICE void start(Position newest) const {
    copy_and_expand(newest);
    if (filling<1>().content() == Content::kNothing) return;
    shared().keys_ready[newest + -1].arrive_as_warp();
  }

 private:
  using RowLoader = tile::RowLoader<typename Shared<kType, kKeyDim, kRepertoire>::Keys>;
  static constexpr bool kQuantised = kRepertoire != Repertoire::k16Bit;
  static constexpr int kQueriesNext = -1;

  enum class Content : uint8_t { kNothing, kKeys, kQueries, kEndOfRound };

  /// What goes into a buffer, in one byte.
  struct Filling {
    uint32_t bits;

    FOVEAL_DEVICE explicit Filling(uint32_t bits) : bits(bits) {}
    FOVEAL_DEVICE Filling(Content content, tile::Encoding encoding = tile::Encoding::k16Bit)
        : bits(static_cast<uint32_t>(content) << 4 | static_cast<uint32_t>(encoding)) {}

    FOVEAL_DEVICE Content content() const { return static_cast<Content>(bits >> 4); }
    FOVEAL_DEVICE tile::Encoding encoding() const { return static_cast<tile::Encoding>(bits & 0xF); }
    FOVEAL_DEVICE bool is_quantised() const { return kQuantised && encoding() != tile::Encoding::k16Bit; }
  };

  struct Batch {
    Filling filling;
    int size;
    int next_key;
  };

  static FOVEAL_DEVICE Shared<kType, kKeyDim, kRepertoire>& shared() {
    return dynamic_shared<Shared<kType, kKeyDim, kRepertoire>>();
  }
  /// Among the loaders.
  static FOVEAL_DEVICE unsigned thread() { return fresh_thread_index() - kWarpgroupSize; }

  /// Which row of a batch a lane finds.
  struct Finder {
    unsigned thread = Loader::thread();

    FOVEAL_DEVICE int warp() const { return thread / kWarpSize; }
    FOVEAL_DEVICE int buffer() const { return thread % kWarpSize / 8; }
    FOVEAL_DEVICE int row() const { return thread % 8 / 2 * 16 + warp() * 2 + thread % 2; }
    /// Past the batch for a lane that finds none.
    FOVEAL_DEVICE int key() const { return row() < kKeys ? buffer() * kKeys + row() : kBatch * kKeys; }
  };

  static FOVEAL_DEVICE RowLoader rows(Position position, int pass, unsigned thread) {
    return RowLoader(shared().keys(position), thread / RowLoader::kLanesPerRow, thread).below(16 * pass);
  }

  /// Of the newest buffer, or of the one so many before it.
  template <int kAge>
  FOVEAL_DEVICE Filling filling() const {
    return Filling(fillings_ >> 8 * kAge & 0xFF);
  }

  FOVEAL_DEVICE int batch_size() const { return static_cast<int>(fillings_ >> 16); }

  FOVEAL_DEVICE int finder_of(int pass, unsigned thread) const {
    return 8 * in_batch_ + 2 * pass + thread / 16 % 2;
  }

  FOVEAL_DEVICE void copy_and_expand(Position newest) const {
    const unsigned own = thread();
    if constexpr (kQuantised) {
      if (filling<0>().bits == filling<1>().bits && filling<0>().is_quantised()) {
        tile::visit_quantised<kKeyDim, kRepertoire>(filling<0>().encoding(), [&]<tile::Encoding kEncoding>() {
          for_each_landed([&](int pass) {
            // The longer kernel has no registers to keep addresses from pass to pass, or many chunks.
            const unsigned index = kRepertoire == Repertoire::kAll ? thread() : own;
            constexpr int kChunks =
                kRepertoire == Repertoire::kAll && !Shared<kType, kKeyDim, kRepertoire>::kHasTail
                    ? 2
                    : kChunksAtOnce<kEncoding>;
            rows(newest + -1, pass, index).template expand<kEncoding, kChunks>([&] {
              copy<kEncoding>(newest, pass, index);
            });
          });
        });
        return;
      }
      for_each_landed([&](int pass) {
        copy_any(newest, pass, own);
        if (!filling<1>().is_quantised()) return;
        tile::visit_quantised<kKeyDim, kRepertoire>(filling<1>().encoding(), [&]<tile::Encoding kEncoding>() {
          rows(newest + -1, pass, own).template expand<kEncoding, 2>();
        });
      });
    } else if (filling<0>().content() == Content::kKeys) {
#pragma unroll
      for (int pass = 0; pass < kScorersPass; ++pass)
        rows(newest, pass, own).copy(source_.row_of(finder_of(pass, own)));
    } else {
#pragma unroll
      for (int pass = 0; pass < kScorersPass; ++pass) copy_any(newest, pass, own);
    }
  }

  /// Each pass is a group of copies. `step` starts the next, after the same pass of the last buffer has
  /// landed.
  template <class Step>
  static FOVEAL_DEVICE void for_each_landed(const Step& step) {
#pragma unroll 1
    for (int pass = 0; pass < kScorersPass; ++pass) {
      ptx::wait_for_copies<kScorersPass - 1>();
      __syncwarp();
      step(pass);
      ptx::commit_copies();
    }
  }

  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE void copy(Position newest, int pass, unsigned own) const {
    const int finder = finder_of(pass, own);
    const uint8_t* const row = source_.row_of(finder);
    rows(newest, pass, own)
        .template copy_quantised<kEncoding>(row, source_.scales_of<kEncoding>(row, finder));
  }

  FOVEAL_DEVICE void copy_any(Position newest, int pass, unsigned own) const {
    const Filling wanted = filling<0>();
    if (wanted.is_quantised()) {
      tile::visit_quantised<kKeyDim, kRepertoire>(
          wanted.encoding(), [&]<tile::Encoding kEncoding>() { copy<kEncoding>(newest, pass, own); });
    } else if (wanted.content() == Content::kKeys ||
               (wanted.content() == Content::kQueries && 16 * pass < kQueryRowsPerBuffer)) {
      const uint8_t* const row = source_.row_of(finder_of(pass, own));
      if constexpr (kQuantised) {
        rows(newest, pass, own).copy(row);
      } else {
        // A prefill reads its queries once, and they should not push its keys out of L2.
        rows(newest, pass, own).copy(row, kKeyDim, ptx::cache_policy(wanted.content() == Content::kQueries));
      }
    }
  }

  FOVEAL_DEVICE void find_batch(Position first) {
    const Batch batch = key_ == kQueriesNext ? find_queries(first) : find_keys(first);
    // Taken from one lane, all of the cursor can stay in uniform registers.
    in_batch_ = 0;
    fillings_ = ptx::permute_bytes(warp_uniform(batch.filling.bits | batch.size << 16), fillings_, 0x3250);
    key_ = warp_uniform(batch.next_key);
    tile_ += key_ == kQueriesNext ? 1 : 0;
  }

  FOVEAL_DEVICE void fetch_entry() {
    entry_ = pipeline::KeySpan(gathers_, shared().tiles[tile_], key_, kBatch * kKeys)
                 .fetch_entry(problem_, Finder().key());
  }

  FOVEAL_DEVICE Batch find_queries(Position first) {
    const Finder own;
    constexpr int kBuffers = kRows / kQueryRowsPerBuffer;
    const int tiles_left = shared().tiles.size() - tile_;
    if (tiles_left < 0) return {Content::kNothing, kBatch, kQueriesNext};
    if (own.thread < kBuffers) {
      const bool takes_output = (own.thread == (tiles_left > 0 ? 1 : 0)) & (tile_ > 0);
      shared().header(first + own.thread).facts = {
          .is_last = tiles_left == 0, .mark = takes_output ? static_cast<uint8_t>(tile_) : kNoProduct};
    }
    if (tiles_left == 0) return {Content::kEndOfRound, 1, kQueriesNext};
    const pipeline::ListedTile& tile = shared().tiles[tile_];
    source_ = pipeline::query_source(problem_, tile, own.buffer() * kQueryRowsPerBuffer + own.row());
    return {Content::kQueries, kBuffers, tile.keys.begin};
  }

  FOVEAL_DEVICE Batch find_keys(Position first) {
    const Finder own;
    const pipeline::ListedTile tile = shared().tiles[tile_];
    const pipeline::KeySpan span(gathers_, tile, key_, kBatch * kKeys);
    const core::Range keys = span.keys();
    const pipeline::FoundKey found = span.find(problem_, own.key(), entry_);
    source_ = {span.cache(), found.place, tile.kv_head};

    Header& header = shared().header(first + own.buffer());
    if (own.row() < kKeys) header.readers[own.row()] = found.readers;
    const pipeline::BlockFacts facts = span.facts(own.buffer(), kKeys);
    if (own.warp() == 0) header.facts = facts;

    const auto buffers = static_cast<int>(static_cast<unsigned>(keys.size() + kKeys - 1) / kKeys);
    return {{Content::kKeys, span.encoding()}, buffers, keys.end == tile.keys.end ? kQueriesNext : keys.end};
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  int tile_ = 0;  ///< With `key_`, where the next batch starts.
  int key_ = kQueriesNext;
  int entry_ = 0;               ///< Of this lane's key in the next batch.
  pipeline::RowSource source_;  ///< This lane's row in the present batch.
  int in_batch_ = 0;            ///< The newest buffer's place.
  uint32_t fillings_ = 0;  ///< A byte each, to save registers: the newest, the one before, the batch's size.
};

}  // namespace foveal::cuda::sm90::latent
