// What the few-rows kernels' two kinds of loader share: walking through a round's blocks.
#pragma once

#include "cuda/sm90/few_rows_pipeline.cuh"

namespace foveal::cuda::sm90::few_rows {

/// The loading warps form `S::kTeams` teams, which take sweeps of `S::kSweep` blocks in turn. A warp has the
/// same rows of each block, and its lanes find them block after block.
template <class S>
class Cursor {
 public:
  using Position = typename Shared<S>::Position;
  static constexpr int kWarpRows = kKeys / S::kTeamWarps;

  struct Sweep {
    Position position;
    int blocks = 0;
    int tile = 0;
    bool brings_queries = false;
    tile::Encoding encoding = tile::Encoding::k16Bit;
    pipeline::RowSource keys;
    pipeline::RowSource values;
    pipeline::RowSource queries;
  };

  FOVEAL_DEVICE Cursor(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem), gathers_(gathers) {}

  FOVEAL_DEVICE void start_round() {
    if constexpr (!S::kHasOneTile) tile_count_ = warp_uniform(shared<S>().tiles.size());
    tile_ = 0;
    key_ = warp_uniform(shared<S>().tiles[0].keys.begin);
    if (S::kTeams > 1 && sweeps_ % S::kTeams != warpgroup_index() - 1) step();
    fetch_entry();
  }

  FOVEAL_DEVICE bool has_sweep() const { return tile_ < tile_count_; }

  /// Also writes the blocks' headers.
  FOVEAL_DEVICE Sweep find_rows() const {
    const core::Tile& tile = shared<S>().tiles[tile_];
    const pipeline::KeySpan own = span();
    const auto [place, readers] = own.find(problem_, own_key(), entry_);
    Sweep sweep{position_,
                blocks_of(own),
                tile_,
                !S::kHasOneTile && __all_sync(kAllLanes, (key_ == tile.keys.begin) & !has_queries(tile)) != 0,
                own.encoding(),
                {own.cache(), place, tile.kv_head},
                {problem_.v, place, tile.kv_head}};
    if (sweep.brings_queries) {
      const int row = kWarpQueries * warp() + lane_index() % kTailLane;
      sweep.queries = pipeline::query_source(problem_, tile, row, S::kHasTail && lane_index() >= kTailLane);
    }

    if (const int block = own_block(); block < sweep.blocks) {
      Header& header = shared<S>().header(position_ + block);
      header.readers[own_key() % kKeys] = readers;
      const pipeline::BlockFacts facts = own.facts(block, kKeys);
      if (warp() == 0) header.facts = facts;
    }
    return sweep;
  }

  /// To this team's next sweep.
  FOVEAL_DEVICE void move_on() {
#pragma unroll
    for (int team = 0; team < S::kTeams; ++team) step();
    fetch_entry();
  }

  /// Of the sweep: the one in which this lane finds a row.
  static FOVEAL_DEVICE int own_block() { return lane_index() / kWarpRows; }

  /// Within its team.
  static FOVEAL_DEVICE int warp(unsigned thread = threadIdx.x) { return thread / kWarpSize % S::kTeamWarps; }

  /// Calls `visit(loader, lane that found the row)` for each of the warp's rows that this lane helps with.
  template <int kUnroll, class Tile, class Visitor>
  static FOVEAL_DEVICE void for_each_row(Tile matrix, const Visitor& visit) {
    using RowLoader = tile::RowLoader<Tile>;
    constexpr int kShare = Tile::kRows / S::kTeamWarps;
    const unsigned thread = S::kIsLatent ? fresh_thread_index() : threadIdx.x;
#pragma unroll kUnroll
    for (int first = 0; first < kShare; first += kWarpSize / RowLoader::kLanesPerRow) {
      const int row = first + thread % kWarpSize / RowLoader::kLanesPerRow;
      visit(RowLoader(matrix, warp(thread) * kShare + row, thread), row);
    }
  }

  static FOVEAL_DEVICE void wait_for_buffer(Position position) {
    shared<S>().keys_free.wait_for_last_lap(position, "keys_free");
  }

  /// A tile has at least one block, so their buffer is free once the block so many before has been scored.
  FOVEAL_DEVICE void copy_queries(const Sweep& sweep) const {
    constexpr int kLater = S::kStages - S::kQueryBuffers;
    if constexpr (kLater > 0) wait_for_buffer(sweep.position + kLater);
    for_each_row<1>(shared<S>().queries(sweep.tile), [&](auto loader, int lane) {
      if constexpr (S::kHasTail) {
        loader.copy_with_tail(sweep.queries.row_of(lane),
                              [&] { return sweep.queries.row_of(kTailLane + lane); });
      } else {
        loader.copy(sweep.queries.row_of(lane), S::query_elements(problem_));
      }
    });
  }

  /// Copies and publishes the warp's latent rows, which `row_at(row)` finds.
  template <class RowAt>
  static FOVEAL_DEVICE void copy_block(Position position, const RowAt& row_at) {
    for_each_row<4>(shared<S>().keys(position), [&](auto loader, int row) {
      loader.copy(row_at(row), S::kKeyDim / S::kCodesPerElement);
    });
    publish(position);
  }

  /// The scorer gets the buffer once this warp's copies have landed.
  static FOVEAL_DEVICE void publish(Position position) {
    shared<S>().keys_ready[position].arrive_after_copies();
    shared<S>().keys_ready[position].arrive_as_warp();
  }

 private:
  static constexpr int kSweepKeys = S::kSweep * kKeys;
  static constexpr int kWarpQueries = S::kRows / S::kTeamWarps;
  /// The lanes from this one on find the queries' tails.
  static constexpr int kTailLane = S::kHasTail ? kWarpSize / 2 : kWarpSize;
  static_assert(kWarpQueries <= kTailLane);

  /// Whether its buffer still holds the same ones, as it does for most legs of a run.
  FOVEAL_DEVICE bool has_queries(const core::Tile& tile) const {
    if (S::kHoldsCodes || (S::kMayAddTail && problem_.adds_tail))
      return false;  // The scorer has changed them.
    const core::Tile& earlier = shared<S>().tiles[max(tile_ - S::kQueryBuffers, 0)];
    return (tile_ >= S::kQueryBuffers) & tile.leg.follows &
           (earlier.request.first_token == tile.request.first_token) & (earlier.kv_head == tile.kv_head) &
           (earlier.rows.begin == tile.rows.begin);
  }

  /// Past the sweep for a lane that finds none.
  static FOVEAL_DEVICE int own_key() {
    return own_block() * kKeys + kWarpRows * warp() + lane_index() % kWarpRows;
  }

  FOVEAL_DEVICE pipeline::KeySpan span(int most = kSweepKeys) const {
    return {gathers_, shared<S>().tiles[tile_], key_, most};
  }

  /// A tile without keys has one block.
  static FOVEAL_DEVICE int blocks_of(const pipeline::KeySpan& span) {
    return S::kSweep == 1 ? 1 : warp_uniform(max(core::ceil_div(span.keys().size(), kKeys), 1));
  }

  FOVEAL_DEVICE void step() {
    if (!has_sweep()) return;
    const core::Tile& tile = shared<S>().tiles[tile_];
    const pipeline::KeySpan own = span();
    key_ = warp_uniform(own.keys().end);
    position_.advance(blocks_of(own));
    ++sweeps_;
    if (key_ == warp_uniform(tile.keys.end) && ++tile_ < tile_count_)
      key_ = warp_uniform(shared<S>().tiles[tile_].keys.begin);
  }

  FOVEAL_DEVICE void fetch_entry() {
    if (!has_sweep()) return;
    entry_ = span().fetch_entry(problem_, own_key());
    // A wait for rows that are read into registers is also one for this load.
    if constexpr (S::kIsLatent) span(2 * kSweepKeys).prefetch_entry(kSweepKeys + own_key());
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  Position position_;
  unsigned sweeps_ = 0;
  int tile_count_ = 1;
  int tile_ = 0;
  int key_ = 0;
  int entry_ = 0;
};

}  // namespace foveal::cuda::sm90::few_rows
