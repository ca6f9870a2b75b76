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
    // Taking an empty sweep only finds the first, which saves the code for that.
    Sweep sweep;
    do {
      if constexpr (S::kOnlyCopies) {
        sweep = copy(sweep);
      } else if constexpr (S::kRepertoire == tile::Repertoire::kUsualFormat) {
        sweep = expand<tile::usual_encoding(S::kKeyDim)>(sweep);
      } else if (const auto encoding =
                     static_cast<tile::Encoding>(warp_uniform(static_cast<int>(sweep.encoding)));
                 encoding == tile::Encoding::k16Bit) {
        sweep = copy(sweep);
      } else {
        tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
            encoding, [&]<tile::Encoding kEncoding>() { sweep = expand<kEncoding>(sweep); });
      }
    } while (warp_uniform(sweep.blocks) > 0);
  }

 private:
  using Cursor = few_rows::Cursor<S>;
  using Sweep = typename Cursor::Sweep;

  FOVEAL_DEVICE Sweep find_sweep() {
    if (!cursor_.has_sweep()) return {};
    const Sweep sweep = cursor_.find_rows();
    cursor_.move_on();
    return sweep;
  }

  FOVEAL_DEVICE typename S::Keys open_buffer(const Sweep& sweep, int block) const {
    Cursor::wait_for_buffer(sweep.position + block);
    if (!S::kHasOneTile && __any_sync(kAllLanes, sweep.brings_queries & (block == 0)))
      cursor_.copy_queries(sweep);
    return shared<S>().keys(sweep.position + block);
  }

  /// Returns the next sweep, like `expand`.
  FOVEAL_DEVICE Sweep copy(const Sweep& sweep) {
    const int blocks = warp_uniform(sweep.blocks);
    const Sweep next = find_sweep();
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      open_buffer(sweep, block);
      Cursor::copy_block(sweep.position + block,
                         [&](int row) { return sweep.keys.row_of(block * Cursor::kWarpRows + row); });
    }
    return next;
  }

  /// A block, among those of its sweep.
  struct Later {
    pipeline::RowSource keys;
    int block;
  };

  /// `block` may count on into the `next` sweep.
  static FOVEAL_DEVICE Later later(const Sweep& sweep, const Sweep& next, int block) {
    return block < sweep.blocks ? Later{sweep.keys, block} : Later{next.keys, block - sweep.blocks};
  }

  /// Takes sweeps for as long as they have this encoding. While a block is expanded, the next one is read
  /// and the one after that is prefetched.
  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE Sweep expand(Sweep sweep) {
    using HeldRow = tile::HeldRow<S::kType, S::kKeyDim, kEncoding>;
    static_assert(Cursor::kWarpRows * HeldRow::kLanesPerRow == kWarpSize);
    const int row = lane_index() / HeldRow::kLanesPerRow;
    const auto read = [&](const Later& rows) {
      const int finder = rows.block * Cursor::kWarpRows + row;
      const uint8_t* const source = rows.keys.row_of(finder);
      return HeldRow(source, rows.keys.template scales_of<kEncoding>(source, finder));
    };
    constexpr bool kMayStartEmpty = S::kRepertoire == tile::Repertoire::kUsualFormat;
    HeldRow arriving;
    if constexpr (!kMayStartEmpty) arriving = read({sweep.keys, 0});
    bool is_reading = false;
    for (bool goes_on = true; goes_on;) {
      const int blocks = warp_uniform(sweep.blocks);
      if (kMayStartEmpty && !is_reading && blocks > 0) arriving = read({sweep.keys, 0});
      is_reading = blocks > 0;
      const Sweep next = find_sweep();
      goes_on = __any_sync(kAllLanes, (next.blocks > 0) & (next.encoding == kEncoding));
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        const HeldRow held = arriving;
        if ((block + 1 < blocks) | goes_on) arriving = read(later(sweep, next, block + 1));
        const Later wanted = later(sweep, next, block + 2);
        if (Cursor::own_block() == wanted.block) wanted.keys.template prefetch<kEncoding, S::kKeyDim>();
        __syncwarp();  // Keeps ptxas from holding back the last loads until the first have landed.
        held.store(open_buffer(sweep, block), Cursor::kWarpRows * Cursor::warp(), row);
        Cursor::publish(sweep.position + block);
      }
      sweep = next;
    }
    return sweep;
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
    while (cursor_.has_sweep()) {
      const typename Cursor::Sweep sweep = cursor_.find_rows();
#pragma unroll 1
      for (int block = 0; block < sweep.blocks; ++block) {
        const auto position = sweep.position + block;
        Cursor::wait_for_buffer(position);
        copy(sweep.keys, block, shared<S>().keys(position), problem_.key_dim);
        copy(sweep.values, block, shared<S>().values(position), problem_.value_dim);
        if (sweep.brings_queries & (block == 0)) cursor_.copy_queries(sweep);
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
