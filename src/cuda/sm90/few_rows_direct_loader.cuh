// Fills the ring from one tile of latent rows that have one encoding.
#pragma once

#include "cuda/sm90/few_rows_loaders.cuh"

namespace foveal::cuda::sm90::few_rows {

/// Four lanes find each row, block by block. That takes more instructions than a `Cursor`'s sweeps do, but
/// far fewer before the first block is on its way.
template <class S>
class DirectLoader {
 public:
  FOVEAL_DEVICE DirectLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : problem_(problem), gathers_(gathers), tile_(shared<S>().tiles[0]) {}

  FOVEAL_DEVICE void run() const {
    const int blocks = warp_uniform(max(core::ceil_div(tile_.keys.size(), kKeys), 1));
    if constexpr (S::kOnlyCopies) {
      copy(blocks);
    } else {
      expand(blocks);
    }
  }

 private:
  using Cursor = few_rows::Cursor<S>;
  using Position = typename Cursor::Position;
  static constexpr int kLanesPerRow = kWarpSize / Cursor::kWarpRows;

  static FOVEAL_DEVICE int own_key() { return static_cast<int>(threadIdx.x / kLanesPerRow % kKeys); }

  FOVEAL_DEVICE pipeline::KeySpan span(int block) const {
    return {gathers_, tile_, tile_.keys.begin + min(block * kKeys, tile_.keys.size()), kKeys};
  }

  FOVEAL_DEVICE int fetch_entry(int block) const { return span(block).fetch_entry(problem_, own_key()); }

  /// Also writes the block's header.
  FOVEAL_DEVICE pipeline::RowSource find_row(int block, int entry) const {
    const pipeline::KeySpan own = span(block);
    const auto [place, readers] = own.find(problem_, own_key(), entry);
    Header& header = shared<S>().header(Position{} + block);
    header.readers[own_key()] = readers;
    if (own_key() == 0) header.facts = own.facts(0, kKeys);
    return {own.cache(), place, tile_.kv_head};
  }

  FOVEAL_DEVICE void copy(int blocks) const {
    int entry = fetch_entry(0);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const pipeline::RowSource rows = find_row(block, entry);
      entry = fetch_entry(block + 1);
      Cursor::wait_for_buffer(Position{} + block);
      Cursor::copy_block(Position{} + block, [&](int row) { return rows.row_of(row * kLanesPerRow); });
    }
  }

  /// While a block is expanded, the next one is read.
  FOVEAL_DEVICE void expand(int blocks) const {
    constexpr tile::Encoding kEncoding = tile::usual_encoding(S::kKeyDim);
    using HeldRow = tile::HeldRow<S::kType, S::kKeyDim, kEncoding>;
    static_assert(S::kRepertoire == tile::Repertoire::kUsualFormat && HeldRow::kLanesPerRow == kLanesPerRow);
    int entry = fetch_entry(0);
    HeldRow arriving;
#pragma unroll 1
    for (int block = -1; block < blocks; ++block) {
      const HeldRow held = arriving;
      if (block + 1 < blocks) {
        const pipeline::RowSource rows = find_row(block + 1, entry);
        const uint8_t* const source = rows.row_of(lane_index());
        arriving = HeldRow(source, rows.template scales_of<kEncoding>(source, lane_index()));
        entry = fetch_entry(block + 2);
      }
      if (block < 0) continue;
      const Position position = Position{} + block;
      Cursor::wait_for_buffer(position);
      held.store(shared<S>().keys(position), Cursor::kWarpRows * Cursor::warp(), lane_index() / kLanesPerRow);
      Cursor::publish(position);
    }
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const pipeline::ListedTile tile_;
};

template <class S>
using OneTileLoader =
    std::conditional_t<S::kIsLatent && S::kRepertoire != tile::Repertoire::kAll, DirectLoader<S>, Loader<S>>;

}  // namespace foveal::cuda::sm90::few_rows
