// What goes into each buffer of the latent kernel's ring, and where its rows lie.
#pragma once

#include "cuda/sm90/latent_pipeline.cuh"

namespace foveal::cuda::sm90::latent {

enum class Content : uint8_t { kNothing, kKeys, kQueries, kEndOfRound };

/// What goes into a buffer, in one byte.
struct Filling {
  uint32_t bits;

  FOVEAL_DEVICE explicit Filling(uint32_t bits) : bits(bits) {}
  FOVEAL_DEVICE Filling(Content content, tile::Encoding encoding = tile::Encoding::k16Bit)
      : bits(static_cast<uint32_t>(content) << 4 | static_cast<uint32_t>(encoding)) {}

  FOVEAL_DEVICE Content content() const { return static_cast<Content>(bits >> 4); }
  FOVEAL_DEVICE tile::Encoding encoding() const { return static_cast<tile::Encoding>(bits & 0xF); }
  FOVEAL_DEVICE bool is_quantised() const { return encoding() != tile::Encoding::k16Bit; }
};

/// Walks a round's tiles: two buffers of queries, then the keys; at the end, one empty buffer. It also writes
/// the headers. A warp has two rows of each pass of 16. Each lane finds one row for a sweep of buffers: eight
/// lanes a buffer, of which six have a row.
template <class S>
class Walk {
 public:
  FOVEAL_DEVICE Walk(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem), gathers_(gathers) {}

  /// Makes `next` the newest buffer.
  FOVEAL_DEVICE void step(Position next) {
    fillings_ = ptx::permute_bytes(fillings_, 0, 0x3200);  // The sweep goes on, unless a new one is found.
    if (++in_sweep_ >= sweep_size()) find_sweep(next);
    // Apart, each half of the search fits under the values.
    if ((in_sweep_ == (sweep_size() == kSweep ? 1 : 0)) & (key_ != kQueriesNext)) fetch_entry();
  }

  /// Of the newest buffer, or of the one so many before it.
  template <int kAge>
  FOVEAL_DEVICE Filling filling() const {
    return Filling(fillings_ >> 8 * kAge & 0xFF);
  }

  FOVEAL_DEVICE const pipeline::RowSource& source() const { return source_; }

  /// The lane whose `source` is the warp's first or second row in a pass of the newest buffer.
  FOVEAL_DEVICE int finder_of(int pass, int row) const { return 8 * in_sweep_ + 2 * pass + row; }
  FOVEAL_DEVICE int finder_of_half(int half, int row) const { return finder_of(2 * half, row); }

  /// Copies the 16-bit row that `finder` found. Queries fill two passes, so the lanes of the other two find
  /// their tails.
  template <class RowLoader, class... Policy>
  FOVEAL_DEVICE void copy_row(const RowLoader& loader, int finder, bool is_query, Policy... policy) const {
    static_assert(kQueryRowsPerBuffer == 2 * 16);
    const uint8_t* const row = source_.row_of(finder);
    if constexpr (Shared<S>::kHasTail) {
      loader.copy_with_tail(
          row, [&] { return is_query ? source_.row_of(finder + 4) : row; }, policy...);
    } else {
      loader.copy(row, S::kKeyDim, policy...);
    }
  }

 private:
  static constexpr int kQueriesNext = -1;
  static constexpr bool kIsSparse = S::kMasking == core::Masking::kNone;

  struct Sweep {
    Filling filling;
    int size;
    int next_key;
  };

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }

  /// Which row of a sweep a lane finds.
  struct Finder {
    unsigned thread = loader_thread();

    FOVEAL_DEVICE int warp() const { return thread / kWarpSize; }
    FOVEAL_DEVICE int buffer() const { return thread % kWarpSize / 8; }
    FOVEAL_DEVICE int row() const { return thread % 8 / 2 * 16 + warp() * 2 + thread % 2; }
    /// In a pair, four lanes stand for each half.
    FOVEAL_DEVICE int key_row() const {
      return S::kIsPaired ? row_of_half(thread % 8 / 4, warp(), thread % 4) : row();
    }
    FOVEAL_DEVICE bool has_key() const { return S::kIsPaired ? thread % 4 < kWarpRowsOfHalf : row() < kKeys; }
    /// Past the sweep for a lane that finds none.
    FOVEAL_DEVICE int key() const { return has_key() ? buffer() * kKeys + key_row() : kSweep * kKeys; }
  };

  FOVEAL_DEVICE int sweep_size() const { return static_cast<int>(fillings_ >> 16); }

  FOVEAL_DEVICE void find_sweep(Position first) {
    const Sweep sweep = key_ == kQueriesNext ? find_queries(first) : find_keys(first);
    // Taken from one lane, all of the cursor can stay in uniform registers.
    in_sweep_ = 0;
    fillings_ = ptx::permute_bytes(warp_uniform(sweep.filling.bits | sweep.size << 16), fillings_, 0x3250);
    key_ = warp_uniform(sweep.next_key);
    tile_ += key_ == kQueriesNext ? 1 : 0;
  }

  FOVEAL_DEVICE void fetch_entry() {
    const pipeline::KeySpan span(gathers_, shared().tiles[tile_], key_, kSweep * kKeys);
    entry_ = kIsSparse ? span.fetch_index(Finder().key()) : span.fetch_entry(problem_, Finder().key());
  }

  FOVEAL_DEVICE Sweep find_queries(Position first) {
    const Finder own;
    constexpr int kBuffers = kRows / kQueryRowsPerBuffer;
    const int tiles_left = shared().tiles.size() - tile_;
    if (tiles_left < 0) return {Content::kNothing, kSweep, kQueriesNext};
    if (own.thread < kBuffers) {
      const bool takes_output = (own.thread == (tiles_left > 0 ? 1 : 0)) & (tile_ > 0);
      shared().header(first + own.thread).facts = {
          .is_last = tiles_left == 0, .mark = takes_output ? static_cast<uint8_t>(tile_) : kNoProduct};
    }
    if (tiles_left == 0) return {Content::kEndOfRound, 1, kQueriesNext};
    const pipeline::ListedTile& tile = shared().tiles[tile_];
    const bool of_tail = Shared<S>::kHasTail && own.row() >= kQueryRowsPerBuffer;
    const int row = (own.buffer() - int{of_tail}) * kQueryRowsPerBuffer + own.row();
    source_ = pipeline::query_source(problem_, tile, row, of_tail);
    return {Content::kQueries, kBuffers, tile.keys.begin};
  }

  FOVEAL_DEVICE Sweep find_keys(Position first) {
    const Finder own;
    const pipeline::ListedTile tile = shared().tiles[tile_];
    const pipeline::KeySpan span(gathers_, tile, key_, kSweep * kKeys);
    const core::Range keys = span.keys();
    __builtin_assume(!kIsSparse || problem_.is_sparse);
    const pipeline::FoundKey found = span.find(problem_, own.key(), entry_);
    source_ = {span.cache(), found.place, tile.kv_head};

    Header& header = shared().header(first + own.buffer());
    if (own.has_key()) header.readers[own.key_row()] = found.readers;
    pipeline::BlockFacts facts = span.facts(own.buffer(), kKeys);
    if constexpr (kIsSparse) facts = {.is_last = facts.is_last, .encoding = facts.encoding};
    if (own.warp() == 0) header.facts = facts;

    const auto buffers = static_cast<int>(static_cast<unsigned>(keys.size() + kKeys - 1) / kKeys);
    return {{Content::kKeys, span.encoding()}, buffers, keys.end == tile.keys.end ? kQueriesNext : keys.end};
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  int tile_ = 0;  ///< With `key_`, where the next sweep starts.
  int key_ = kQueriesNext;
  int entry_ = 0;               ///< Of this lane's key in the next sweep.
  pipeline::RowSource source_;  ///< This lane's row in the present sweep.
  int in_sweep_ = 0;            ///< The newest buffer's place.
  uint32_t fillings_ = 0;  ///< A byte each, to save registers: the newest, the one before, the sweep's size.
};

}  // namespace foveal::cuda::sm90::latent
