// How the few-rows kernel's ring is filled.
#pragma once

#include <type_traits>

#include "cuda/sm90/few_rows_cursor.cuh"
#include "cuda/tile/held_row.cuh"

namespace foveal::cuda::sm90::few_rows {

/// For latent rows, which leave room for two buffers only. Quantised ones wait for theirs in registers.
template <class S>
class LatentLoader {
 public:
  FOVEAL_DEVICE LatentLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                             bool /*quantised*/)
      : cursor_(problem, gathers) {}

  FOVEAL_DEVICE void run() {
    cursor_.start_round();
    // Copying an empty batch only finds the first, which saves the code for that.
    Batch batch = S::kRepertoire == tile::Repertoire::kUsual ? find_batch() : Batch{};
    do {
      if constexpr (S::kRepertoire == tile::Repertoire::k16Bit) {
        batch = copy(batch);
      } else if constexpr (S::kRepertoire == tile::Repertoire::kUsual) {
        batch = expand<tile::usual_encoding(S::kKeyDim)>(batch);
      } else if (const auto encoding =
                     static_cast<tile::Encoding>(warp_uniform(static_cast<int>(batch.encoding)));
                 encoding == tile::Encoding::k16Bit) {
        batch = copy(batch);
      } else {
        tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
            encoding, [&]<tile::Encoding kEncoding>() { batch = expand<kEncoding>(batch); });
      }
    } while (warp_uniform(batch.blocks) > 0);
  }

 private:
  using Cursor = few_rows::Cursor<S>;
  using Batch = typename Cursor::Batch;

  FOVEAL_DEVICE Batch find_batch() {
    if (!cursor_.has_batch()) return {};
    const Batch batch = cursor_.find_rows();
    cursor_.move_on();
    return batch;
  }

  FOVEAL_DEVICE typename S::Keys open_buffer(const Batch& batch, int block) const {
    Cursor::wait_for_buffer(batch.position + block);
    if (__any_sync(kAllLanes, batch.brings_queries & (block == 0))) cursor_.copy_queries(batch);
    return dynamic_shared<Shared<S>>().keys(batch.position + block);
  }

  /// Returns the next batch, like `expand`.
  FOVEAL_DEVICE Batch copy(const Batch& batch) {
    const int blocks = warp_uniform(batch.blocks);
    const Batch next = find_batch();
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      Cursor::template for_each_row<4>(open_buffer(batch, block), [&](auto loader, int row) {
        loader.copy(batch.keys.row_of(block * Cursor::kWarpRows + row));
      });
      Cursor::publish(batch.position + block);
    }
    return next;
  }

  /// A block, among those of its batch.
  struct Later {
    pipeline::RowSource keys;
    int block;
  };

  /// `block` may count on into the `next` batch.
  static FOVEAL_DEVICE Later later(const Batch& batch, const Batch& next, int block) {
    return block < batch.blocks ? Later{batch.keys, block} : Later{next.keys, block - batch.blocks};
  }

  /// Takes batches for as long as they have this encoding. While a block is expanded, the next one is read
  /// and the one after that is prefetched.
  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE Batch expand(Batch batch) {
    using HeldRow = tile::HeldRow<S::kType, S::kKeyDim, kEncoding>;
    static_assert(Cursor::kWarpRows * HeldRow::kLanesPerRow == kWarpSize);
    const int row = lane_index() / HeldRow::kLanesPerRow;
    const auto read = [&](const Later& rows) {
      const int finder = rows.block * Cursor::kWarpRows + row;
      const uint8_t* const source = rows.keys.row_of(finder);
      return HeldRow(source, rows.keys.template scales_of<kEncoding>(source, finder));
    };
    HeldRow arriving = read({batch.keys, 0});
    for (bool goes_on = true; goes_on;) {
      const Batch next = find_batch();
      const int blocks = warp_uniform(batch.blocks);
      goes_on = __any_sync(kAllLanes, (next.blocks > 0) & (next.encoding == kEncoding));
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        const HeldRow held = arriving;
        if ((block + 1 < blocks) | goes_on) arriving = read(later(batch, next, block + 1));
        const Later wanted = later(batch, next, block + 2);
        if (Cursor::own_block() == wanted.block) wanted.keys.template prefetch<kEncoding, S::kKeyDim>();
        __syncwarp();  // Keeps ptxas from holding back the last loads until the first have landed.
        held.store(open_buffer(batch, block), Cursor::kWarpRows * Cursor::warp(), row);
        Cursor::publish(batch.position + block);
      }
      batch = next;
    }
    return batch;
  }

  Cursor cursor_;
};

/// For keys and values that lie apart. If they are quantised they are e4m3, and expand in place.
template <class S>
class PairLoader {
 public:
  FOVEAL_DEVICE PairLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                           bool quantised)
      : problem_(problem), cursor_(problem, gathers), quantised_(quantised) {}

  FOVEAL_DEVICE void run() {
    cursor_.start_round();
    int unexpanded = 0;
    Position oldest;
    while (cursor_.has_batch()) {
      const typename Cursor::Batch block = cursor_.find_rows();
      Cursor::wait_for_buffer(block.position);
      copy(block.keys, shared().keys(block.position), problem_.key_dim);
      copy(block.values, shared().values(block.position), problem_.value_dim);
      if (block.brings_queries) cursor_.copy_queries(block);
      if (!quantised_) Cursor::publish(block.position);
      cursor_.move_on();
      if (!quantised_) continue;
      ptx::commit_copies();
      if (unexpanded++ == 0) oldest = block.position;
      if (unexpanded <= kLag) continue;
      ptx::wait_for_copies<kLag>();
      expand(oldest);
      oldest.advance(S::kTeams);
      --unexpanded;
    }
    ptx::wait_for_copies();
    for (; unexpanded > 0; --unexpanded, oldest.advance(S::kTeams)) expand(oldest);
  }

 private:
  using Cursor = few_rows::Cursor<S>;
  using Position = typename Cursor::Position;
  static constexpr auto kE4m3 = tile::Encoding::kE4m3;

  /// How many later blocks a team starts copying before it expands one.
  static constexpr int kLag = (S::kStages - 1) / S::kTeams;

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }

  template <class Tile>
  FOVEAL_DEVICE void copy(const pipeline::RowSource& source, Tile matrix, int columns) const {
    if (quantised_) {
      Cursor::template for_each_row<4>(matrix, [&](auto loader, int lane) {
        loader.template copy_quantised<kE4m3>(source.row_of(lane), nullptr, columns);
      });
    } else {
      Cursor::template for_each_row<8>(
          matrix, [&](auto loader, int lane) { loader.copy(source.row_of(lane), columns); });
    }
  }

  /// Later copies are under way, so the barrier must not wait for them.
  static FOVEAL_DEVICE void expand(Position position) {
    const auto expand_row = [](auto loader, int) { loader.template expand<kE4m3>(); };
    __syncwarp();
    Cursor::template for_each_row<2>(shared().keys(position), expand_row);
    Cursor::template for_each_row<2>(shared().values(position), expand_row);
    shared().keys_ready[position].arrive_as_warp(1 + kWarpSize);
  }

  const core::AttentionProblem& problem_;
  Cursor cursor_;
  bool quantised_;
};

template <class S>
using Loader = std::conditional_t<S::kIsLatent, LatentLoader<S>, PairLoader<S>>;

}  // namespace foveal::cuda::sm90::few_rows
