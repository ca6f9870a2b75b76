// The few-rows kernel's two loading warpgroups, which take the blocks in turn.
#pragma once

#include "cuda/sm90/few_rows_pipeline.cuh"
#include "cuda/tile/held_row.cuh"

namespace foveal::cuda::sm90::few_rows {

/// Each warp copies 16 rows of its warpgroup's blocks; lane l finds the l-th of them.
template <class S>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const core::AttentionProblem& problem, const Gathers& gathers, bool quantised)
      : problem_(problem), gathers_(gathers), quantised_(quantised), turn_(warpgroup_index() - 1) {}

  FOVEAL_DEVICE void run() {
    tile_count_ = warp_uniform(shared().tiles.size());
    tile_ = 0;
    key_ = warp_uniform(shared().tiles[0].keys.begin);
    if (position_.count % 2 != turn_) step();
    fetch_entry();
    while (tile_ < tile_count_) load();
    if constexpr (!kHoldsRows) {
      ptx::wait_for_copies();
      while (unexpanded_ > 0) expand_oldest();
    }
  }

 private:
  using Position = typename Shared<S>::Position;

  /// How many later blocks a loader starts copying before it expands one.
  static constexpr int kLag = (S::kStages - 1) / 2;

  /// Latent rows leave room for two buffers only, so quantised ones wait for theirs in registers.
  /// Other rows can only be e4m3, and expand in place.
  static constexpr bool kHoldsRows = S::kIsLatent;
  static constexpr auto kE4m3 = tile::Encoding::kE4m3;

  static constexpr int kQueryShare = S::kRows / 4;  ///< Of each warp.

  struct Block {
    Position position;
    int tile;
    bool is_first;      ///< Of its tile.
    RowSource queries;  ///< If so.
  };

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  /// Past the block for a lane that finds none.
  static FOVEAL_DEVICE int own_row() {
    return lane_index() < tile::kWarpRows ? tile::kWarpRows * warp_in_group() + lane_index() : kKeys;
  }
  FOVEAL_DEVICE Stretch own_block() const { return {gathers_, shared().tiles[tile_], key_, kKeys}; }

  /// Calls `visit(loader, lane that found the row)` for each of the warp's `kWarpShare` rows that this lane
  /// helps with.
  template <int kWidth, int kWarpShare, int kUnroll, int kMatrixRows, class Visitor>
  static FOVEAL_DEVICE void for_each_row(tile::Swizzled<kMatrixRows> matrix, const Visitor& visit) {
    using RowLoader = tile::RowLoader<S::kType, kMatrixRows, kWidth>;
    const unsigned thread = S::kIsLatent ? fresh_thread_index() : threadIdx.x;
#pragma unroll kUnroll
    for (int first = 0; first < kWarpShare; first += kWarpSize / RowLoader::kLanesPerRow) {
      const int row = first + thread % kWarpSize / RowLoader::kLanesPerRow;
      visit(RowLoader(matrix, thread % kWarpgroupSize / kWarpSize * kWarpShare + row, thread), row);
    }
  }

  FOVEAL_DEVICE void step() {
    if (tile_ == tile_count_) return;
    const core::Tile& tile = shared().tiles[tile_];
    key_ = warp_uniform(own_block().keys().end);
    position_.advance();
    if (key_ == warp_uniform(tile.keys.end) && ++tile_ < tile_count_)
      key_ = warp_uniform(shared().tiles[tile_].keys.begin);
  }

  FOVEAL_DEVICE void fetch_entry() {
    if (tile_ < tile_count_) entry_ = own_block().fetch_entry(problem_, own_row());
  }

  /// To this loader's next block.
  FOVEAL_DEVICE void move_on() {
    step();
    step();
    fetch_entry();
  }

  template <int kWidth>
  FOVEAL_DEVICE void copy(const RowSource& source, tile::Swizzled<kKeys> matrix, int columns) const {
    if (kHoldsRows || !quantised_) {
      for_each_row<kWidth, tile::kWarpRows, 8>(
          matrix, [&](auto loader, int lane) { loader.copy(source.row_of(lane), columns); });
    } else {
      for_each_row<kWidth, tile::kWarpRows, 4>(matrix, [&](auto loader, int lane) {
        loader.template copy_quantised<kE4m3>(source.row_of(lane), nullptr, columns);
      });
    }
  }

  template <int kWidth>
  static FOVEAL_DEVICE void expand(tile::Swizzled<kKeys> matrix) {
    for_each_row<kWidth, tile::kWarpRows, 2>(matrix,
                                             [&](auto loader, int) { loader.template expand<kE4m3>(); });
  }

  FOVEAL_DEVICE void load() {
    const core::Tile& tile = shared().tiles[tile_];
    const Stretch stretch = own_block();
    const core::Place place = stretch.place(problem_, own_row(), entry_);
    const RowSource keys(stretch.cache(), place, tile.kv_head);
    Block block{position_, tile_, key_ == warp_uniform(tile.keys.begin)};
    if (block.is_first)
      block.queries = query_source(problem_, tile, kQueryShare * warp_in_group() + lane_index());
    write_header(tile, stretch, __ballot_sync(kAllLanes, place.exists()));

    if constexpr (kHoldsRows) {
      const auto encoding = static_cast<tile::Encoding>(warp_uniform(static_cast<int>(stretch.encoding())));
      move_on();
      if (encoding == tile::Encoding::k16Bit) {
        wait_for_buffer(block);
        copy<S::kKeyDim>(keys, shared().keys(block.position), S::kKeyDim);
        copy_queries(block);
      } else {
        tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
            encoding, [&]<tile::Encoding kEncoding>() { load_through_registers<kEncoding>(block, keys); });
      }
      quantised_ ? wait_and_publish(block.position) : publish_on_landing(block.position);
    } else {
      wait_for_buffer(block);
      copy<S::kKeyDim>(keys, shared().keys(position_), problem_.key_dim);
      copy<S::kValueDim>({problem_.v, place, tile.kv_head}, shared().values(position_), problem_.value_dim);
      copy_queries(block);
      if (!quantised_) publish_on_landing(position_);
      move_on();
      if (quantised_) expand_with_lag(block.position);
    }
  }

  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE void load_through_registers(const Block& block, const RowSource& keys) const {
    using HeldRow = tile::HeldRow<S::kType, S::kKeyDim, kEncoding>;
    constexpr int kRowsAtOnce = kWarpSize / HeldRow::kLanesPerRow;
    const int row = fresh_thread_index() % kWarpSize / HeldRow::kLanesPerRow;
    HeldRow held[tile::kWarpRows / kRowsAtOnce];
#pragma unroll
    for (int first = 0; first < tile::kWarpRows; first += kRowsAtOnce) {
      const uint8_t* const source = keys.row_of(first + row);
      held[first / kRowsAtOnce].fetch(source, keys.scales_of<kEncoding>(source, first + row));
    }
    wait_for_buffer(block);
    copy_queries(block);
    const tile::Swizzled<kKeys> own =
        shared().keys(block.position).from_row(tile::kWarpRows * warp_in_group());
#pragma unroll
    for (int first = 0; first < tile::kWarpRows; first += kRowsAtOnce)
      held[first / kRowsAtOnce].store(own.from_row(first), row);
  }

  static FOVEAL_DEVICE void wait_for_buffer(const Block& block) {
    shared().keys_free.wait_for_last_lap(block.position, "keys_free");
  }

  FOVEAL_DEVICE void copy_queries(const Block& block) const {
    if (!block.is_first) return;
    for_each_row<S::kKeyDim, kQueryShare, 1>(shared().queries(block.tile), [&](auto loader, int lane) {
      loader.copy(block.queries.row_of(lane), S::kIsLatent ? S::kKeyDim : problem_.key_dim);
    });
  }

  FOVEAL_DEVICE void write_header(const core::Tile& tile, const Stretch& stretch, unsigned present) const {
    const core::Range keys = stretch.keys();
    const Facts facts{keys.begin, keys.end == tile.keys.end, stretch.is_on_edge(keys)};
    Header& header = shared().header(position_);
    reinterpret_cast<uint16_t*>(&header.present)[warp_in_group()] = present;
    if (warp_in_group() == 0) header.facts = facts;
  }

  static FOVEAL_DEVICE void publish(Position position) {
    ptx::fence_async_proxy();
    shared().keys_ready[position].arrive_as_warp();
  }

  /// Returns at once.
  static FOVEAL_DEVICE void publish_on_landing(Position position) {
    shared().keys_ready[position].arrive_after_copies();
    shared().keys_ready[position].arrive_as_warp();
  }

  static FOVEAL_DEVICE void wait_and_publish(Position position) {
    ptx::commit_copies();
    ptx::wait_for_copies();
    publish(position);
  }

  FOVEAL_DEVICE void expand_with_lag(Position newest) {
    ptx::commit_copies();
    if (unexpanded_++ == 0) oldest_ = newest;
    if (unexpanded_ <= kLag) return;
    ptx::wait_for_copies<kLag>();
    expand_oldest();
  }

  FOVEAL_DEVICE void expand_oldest() {
    __syncwarp();
    expand<S::kKeyDim>(shared().keys(oldest_));
    expand<S::kValueDim>(shared().values(oldest_));
    publish(oldest_);
    oldest_.advance(2);
    --unexpanded_;
  }

  const core::AttentionProblem& problem_;
  const Gathers& gathers_;
  bool quantised_;
  uint32_t turn_;
  Position position_;
  int tile_count_ = 0;
  int tile_ = 0;
  int key_ = 0;
  core::IndexEntry entry_;
  int unexpanded_ = 0;  ///< Blocks from `oldest_` on.
  Position oldest_;
};

}  // namespace foveal::cuda::sm90::few_rows
