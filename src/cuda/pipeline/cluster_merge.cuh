// Merges a tile whose pieces lie in the shared memory of a cluster's blocks, one in each. Every block reads
// some rows or columns of all pieces, and adds them in an order that follows from their number.
//
// All threads of the cluster meet twice: when the pieces are written, and when they have been read. So each
// calls either `publish_piece` or `ClusterMerge::run`.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/four_columns.cuh"

namespace foveal::cuda::pipeline {

inline constexpr int kMostPieces = 16;

struct alignas(16) PieceRow {
  float max;  ///< These three are a `core::SoftmaxState`.
  float sum;
  float peak;
  float correction;  ///< For its sums.
};

template <int kRows, int kColumns>
struct alignas(16) Piece {
  /// The lanes of a quad write every second row, and those then lie eight banks apart.
  static constexpr int kStride = kColumns + 4;

  float sums[kRows][kStride];
  PieceRow rows[kRows];
};

FOVEAL_DEVICE void publish_piece() {
  ptx::fence_shared_for_cluster();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
}

/// By `kWarps` neighbouring warps of each block, for calls with `tile::has_aligned_output`. A warp takes a
/// part of a row at a time: one, two or four spans of 128 columns, as few as keep all warps busy.
template <int kRows, int kColumns, int kWarps>
class ClusterMerge {
 public:
  FOVEAL_DEVICE ClusterMerge(const core::AttentionProblem& problem, const core::Tile& tile,
                             const Piece<kRows, kColumns>& piece, int pieces)
      : problem_(problem),
        tile_(tile),
        piece_(piece),
        pieces_(pieces),
        rows_(warp_uniform(tile.rows.size())) {
    const int spans = rows_ * kSpans;
    span_bits_ = min((spans > pieces * kWarps ? 1 : 0) + (spans > 2 * pieces * kWarps ? 1 : 0), kRowBits);
  }

  /// `pack` is like `few_rows::ResultPacker`.
  template <class Packer>
  FOVEAL_DEVICE void run(const Packer& packer) const {
    ptx::cluster_arrive_relaxed();
    const int part_bits = kRowBits - span_bits_;
    const int first_part = ptx::rank_in_cluster() + pieces_ * (warp_index() % kWarps);
    if (first_part >= rows_ << part_bits) ptx::cluster_wait();
#pragma unroll 1
    for (int part = first_part; part < rows_ << part_bits; part += pieces_ * kWarps) {
      const int row = tile_.rows.begin + (part >> part_bits);
      const int first_column = (part << span_bits_) % kSpans * kSpanColumns;
      const int end_column = min(first_column + (kSpanColumns << span_bits_), problem_.value_dim);
      const int column = first_column + 4 * lane_index();
      const core::QueryRow query = problem_.query_row(tile_.request, tile_.kv_head, row);
      const core::RowEnding ending = problem_.ending(tile_.request, tile_.kv_head, query);
      uint8_t* const target = ptx::opaque(problem_.out.row(query.token, query.head) + 2 * column);
      if (part == first_part) ptx::cluster_wait();

      float4 sums[kSpans] = {};
      const core::RowResult result =
          ending.finish(tile::distrust_if_huge(add(part >> part_bits, column, sums)));
      Packer pack = packer;
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        if (column + span * kSpanColumns >= end_column) continue;
        *reinterpret_cast<uint2*>(target + 2 * span * kSpanColumns) = {
            pack(sums[span].x * result.factor, sums[span].y * result.factor),
            pack(sums[span].z * result.factor, sums[span].w * result.factor)};
      }
      if ((lane_index() == 0) & (first_column == 0)) problem_.store_statistics(query, result);
      tile::repair_if(pack.needs_repair(), problem_, tile_, {row, row + 1}, {first_column, end_column});
    }
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }

 private:
  static constexpr int kSpanColumns = 4 * kWarpSize;
  static constexpr int kSpans = core::ceil_div(kColumns, kSpanColumns);
  static constexpr int kRowBits = kSpans / 2;
  static constexpr int kLoadsAtOnce = 8;
  static_assert(kSpans == 1 << kRowBits && kSpans <= 4);

  /// Past the last piece the block's own stands in.
  template <class T>
  FOVEAL_DEVICE T read(SharedAddress own, int piece) const {
    return core::bit_cast<T>(
        ptx::load_in_cluster(ptx::in_block(own, piece < pieces_ ? piece : ptx::rank_in_cluster())));
  }

  template <class Combine>
  static FOVEAL_DEVICE float over_pieces(float value, const Combine& combine) {
#pragma unroll
    for (int distance = 1; distance < kMostPieces; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  /// Returns the row's joint state. The part's spans end up in the first of `sums`.
  FOVEAL_DEVICE core::SoftmaxState add(int row, int column, float4 (&sums)[kSpans]) const {
    const int own_piece = lane_index() % kMostPieces;
    const auto own = read<PieceRow>(shared_address(&piece_.rows[row]), own_piece);
    const SharedAddress first_sum = shared_address(&piece_.sums[row][column % kColumns]);
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    core::SoftmaxState state;
#pragma unroll 1
    for (int first = 0; first < pieces_; first += kLoadsAtOnce >> span_bits_) {
      float4 loaded[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int span = i & ((1 << span_bits_) - 1);
        loaded[i] = read<float4>(first_sum + span * kSpanColumns * sizeof(float), first + (i >> span_bits_));
      }
      // Inside the loop, this doesn't hold back the first loads.
      state.max = over_pieces(own.max, larger);
      const float share = own_piece < pieces_ ? core::rescale_factor(own.max, state.max) : 0;
      state.sum = own.sum * share;
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const float factor = __shfl_sync(kAllLanes, share * own.correction, first + (i >> span_bits_));
        sums[i % kSpans] = tile::join({1, factor}, sums[i % kSpans], loaded[i]);
      }
    }
#pragma unroll
    for (int bits = kRowBits - 1; bits >= 0; --bits) {
#pragma unroll
      for (int i = 0; i < 1 << bits; ++i) {
        if (span_bits_ <= bits) sums[i] = tile::join({1, 1}, sums[i], sums[i + (1 << bits)]);
      }
    }
    return {state.max, over_pieces(state.sum, [](float a, float b) { return a + b; }),
            over_pieces(own.peak, larger)};
  }

  const core::AttentionProblem& problem_;
  const core::Tile& tile_;
  const Piece<kRows, kColumns>& piece_;
  int pieces_;
  int rows_;
  int span_bits_;  ///< A part has 2 ** span_bits_ spans.
};

}  // namespace foveal::cuda::pipeline
