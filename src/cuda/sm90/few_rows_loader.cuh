// The few-rows kernel's two loading warpgroups, which take the blocks in turn.
#pragma once

#include "cuda/sm90/few_rows_pipeline.cuh"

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
    key_ = shared().tiles[0].keys.begin;
    if (position_.count % 2 != turn_) step();
    fetch_entry();
    int unexpanded = 0;
    Position oldest = position_;
    while (tile_ < tile_count_) {
      load();
      step();
      step();
      fetch_entry();
      if (quantised_ && ++unexpanded > kLag) {
        ptx::wait_for_copies<kLag>();
        expand(oldest, kLag);
        oldest.advance(2);
        --unexpanded;
      }
    }
    if constexpr (kLag > 0) {
      ptx::wait_for_copies();
      for (; unexpanded > 0; --unexpanded, oldest.advance(2)) expand(oldest, unexpanded - 1);
    }
  }

 private:
  using Position = typename Shared<S>::Position;

  /// How many later blocks a loader starts copying before it expands one.
  static constexpr int kLag = (S::kStages - 1) / 2;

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
#pragma unroll kUnroll
    for (int first = 0; first < kWarpShare; first += kWarpSize / RowLoader::kLanesPerRow) {
      const int row = first + lane_index() / RowLoader::kLanesPerRow;
      visit(RowLoader(matrix, kWarpShare * warp_in_group() + row), row);
    }
  }

  FOVEAL_DEVICE void step() {
    if (tile_ == tile_count_) return;
    const core::Tile& tile = shared().tiles[tile_];
    key_ = warp_uniform(own_block().keys().end);
    position_.advance();
    if (key_ == warp_uniform(tile.keys.end) && ++tile_ < tile_count_) key_ = shared().tiles[tile_].keys.begin;
  }

  FOVEAL_DEVICE void fetch_entry() {
    if (tile_ < tile_count_) entry_ = own_block().fetch_entry(problem_, own_row());
  }

  template <int kWidth>
  static FOVEAL_DEVICE void copy(const RowSource& source, tile::Swizzled<kKeys> matrix,
                                 tile::Encoding encoding, int columns) {
    if (encoding == tile::Encoding::k16Bit) {
      for_each_row<kWidth, tile::kWarpRows, 8>(
          matrix, [&](auto loader, int lane) { source.copy(loader, lane, columns); });
      return;
    }
    tile::visit_quantised<kWidth>(encoding, [&]<tile::Encoding kEncoding>() {
      for_each_row<kWidth, tile::kWarpRows, 4>(
          matrix, [&](auto loader, int lane) { source.copy_quantised<kEncoding>(loader, lane, columns); });
    });
  }

  template <int kWidth>
  static FOVEAL_DEVICE void expand(tile::Swizzled<kKeys> matrix, tile::Encoding encoding) {
    tile::visit_quantised<kWidth>(encoding, [&]<tile::Encoding kEncoding>() {
      for_each_row<kWidth, tile::kWarpRows, 2>(
          matrix, [&](auto loader, int) { loader.template expand<kEncoding>(); });
    });
  }

  FOVEAL_DEVICE void load() {
    const core::Tile& tile = shared().tiles[tile_];
    const Stretch stretch = own_block();
    const core::Range block = stretch.keys();
    const tile::Encoding encoding = stretch.encoding();
    const int key_columns = S::kIsLatent ? S::kKeyDim : problem_.key_dim;
    const bool on_edge = stretch.is_on_edge(block);
    const core::Place place = stretch.place(problem_, own_row(), entry_);
    const RowSource keys(stretch.cache(), place, tile.kv_head);
    const unsigned present = __ballot_sync(kAllLanes, place.exists());

    shared().keys_free.wait_for_last_lap(position_, "keys_free");
    copy<S::kKeyDim>(keys, shared().keys(position_), encoding, key_columns);
    if constexpr (!S::kIsLatent) {
      copy<S::kValueDim>({problem_.v, place, tile.kv_head}, shared().values(position_), encoding,
                         problem_.value_dim);
    }
    if (key_ == tile.keys.begin) {
      constexpr int kShare = S::kRows / 4;
      const RowSource queries = query_source(problem_, tile, kShare * warp_in_group() + lane_index());
      for_each_row<S::kKeyDim, kShare, 1>(
          shared().queries(tile_), [&](auto loader, int lane) { queries.copy(loader, lane, key_columns); });
    }

    Header& header = shared().headers[position_.stage()];
    if (lane_index() == 0) {
      reinterpret_cast<uint16_t*>(&header.present)[warp_in_group()] = present;
      if (warp_in_group() == 0) {
        header.first_key = block.begin;
        header.is_last = block.end == tile.keys.end;
        header.is_on_edge = on_edge;
      }
    }
    if (quantised_) {
      ptx::commit_copies();
      encodings_ = encodings_ << 8 | static_cast<uint32_t>(encoding);
    } else {
      shared().keys_ready[position_].arrive_after_copies();
      shared().keys_ready[position_].arrive_as_warp();
    }
  }

  /// `later` blocks have been loaded since this one.
  FOVEAL_DEVICE void expand(Position position, int later) const {
    __syncwarp();
    const auto encoding = static_cast<tile::Encoding>(encodings_ >> 8 * later & 0xFF);
    if (encoding != tile::Encoding::k16Bit) {
      expand<S::kKeyDim>(shared().keys(position), encoding);
      if constexpr (!S::kIsLatent) expand<S::kValueDim>(shared().values(position), encoding);
    }
    ptx::fence_async_proxy();
    shared().keys_ready[position].arrive_as_warp();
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
  uint32_t encodings_ = 0;  ///< Of the blocks loaded, a byte each, the latest lowest.
};

}  // namespace foveal::cuda::sm90::few_rows
