// How the few-rows kernels' ring is filled.
#pragma once

#include <type_traits>

#include "cuda/sm90/few_rows_cursor.cuh"
#include "cuda/tile/held_row.cuh"

namespace foveal::cuda::sm90::few_rows {

/// For latent rows, which leave room for few buffers. Those to be expanded wait for theirs in registers.
template <class S>
class LatentLoader {
 public:
  FOVEAL_DEVICE LatentLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : cursor_(problem, gathers) {}

  FOVEAL_DEVICE void run() {
    cursor_.start_round();
    // Taking an empty batch only finds the first, which saves the code for that.
    Batch batch;
    do {
      if constexpr (S::kOnlyCopies) {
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
    if (!S::kHasOneTile && __any_sync(kAllLanes, batch.brings_queries & (block == 0)))
      cursor_.copy_queries(batch);
    return shared<S>().keys(batch.position + block);
  }

  /// Returns the next batch, like `expand`.
  FOVEAL_DEVICE Batch copy(const Batch& batch) {
    const int blocks = warp_uniform(batch.blocks);
    const Batch next = find_batch();
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      open_buffer(batch, block);
      Cursor::copy_block(batch.position + block,
                         [&](int row) { return batch.keys.row_of(block * Cursor::kWarpRows + row); });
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
    constexpr bool kMayStartEmpty = S::kRepertoire == tile::Repertoire::kUsual;
    HeldRow arriving;
    if constexpr (!kMayStartEmpty) arriving = read({batch.keys, 0});
    bool is_reading = false;
    for (bool goes_on = true; goes_on;) {
      const int blocks = warp_uniform(batch.blocks);
      if (kMayStartEmpty && !is_reading && blocks > 0) arriving = read({batch.keys, 0});
      is_reading = blocks > 0;
      const Batch next = find_batch();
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

/// For keys and values that lie apart.
template <class S>
class PairLoader {
 public:
  FOVEAL_DEVICE PairLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem), cursor_(problem, gathers) {}

  FOVEAL_DEVICE void run() {
    cursor_.start_round();
    while (cursor_.has_batch()) {
      const typename Cursor::Batch batch = cursor_.find_rows();
#pragma unroll 1
      for (int block = 0; block < batch.blocks; ++block) {
        const auto position = batch.position + block;
        Cursor::wait_for_buffer(position);
        copy(batch.keys, block, shared<S>().keys(position), problem_.key_dim);
        copy(batch.values, block, shared<S>().values(position), problem_.value_dim);
        if (batch.brings_queries & (block == 0)) cursor_.copy_queries(batch);
        Cursor::publish(position);
        if (block == 0) cursor_.move_on();
      }
    }
  }

 private:
  using Cursor = few_rows::Cursor<S>;

  template <class Tile>
  static FOVEAL_DEVICE void copy(const pipeline::RowSource& source, int block, Tile matrix, int columns) {
    Cursor::template for_each_row<8>(matrix, [&](auto loader, int row) {
      loader.copy(source.row_of(block * Cursor::kWarpRows + row), columns / S::kCodesPerElement);
    });
  }

  const core::AttentionProblem& problem_;
  Cursor cursor_;
};

template <class S>
using Loader = std::conditional_t<S::kIsLatent, LatentLoader<S>, PairLoader<S>>;

}  // namespace foveal::cuda::sm90::few_rows
