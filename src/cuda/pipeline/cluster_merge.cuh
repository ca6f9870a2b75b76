// Merges a tile whose pieces lie in the shared memory of a cluster's blocks, one in each. Every block reads
// some rows or columns of all pieces, and adds them in an order that follows from their number.
//
// Where several clusters share the tile, each warp leaves its sums in scratch memory. The last of the warps
// with the same place in their clusters adds those up in the same way.
//
// All threads of the cluster meet twice: when the pieces are written, and when they have been read. So each
// calls either `publish_piece` or `ClusterMerge::run`.
#pragma once

#include "cuda/pipeline/arrivals.cuh"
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
  static constexpr int kSpanColumns = 4 * kWarpSize;
  static constexpr int kSpans = core::ceil_div(kColumns, kSpanColumns);

 public:
  /// Of one cluster, in scratch memory.
  struct alignas(128) Sums {
    float sums[kRows][kColumns];
    PieceRow rows[kRows][kSpans];             ///< At a part's first span.
    Arrivals arrivals[kMostPieces * kWarps];  ///< Only the first cluster's count.
  };

  /// Those of the tile: at most `kMostPieces`.
  struct Clusters {
    Sums* sums;
    int own;
    int count;
  };

  FOVEAL_DEVICE ClusterMerge(const core::AttentionProblem& problem, const core::Tile& tile,
                             const Piece<kRows, kColumns>& piece, int pieces, Clusters clusters)
      : problem_(problem),
        tile_(tile),
        piece_(piece),
        pieces_(pieces),
        clusters_(clusters),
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
    const int parts = rows_ << part_bits;
    const bool is_joint = (clusters_.count > 1) & (first_part < parts);
    if (is_joint) clusters_.sums->arrivals[first_part].announce();
    if (first_part >= parts) ptx::cluster_wait();
    bool of_clusters = false;
#pragma unroll 1
    for (int part = first_part; part < parts;) {
      const int row = tile_.rows.begin + (part >> part_bits);
      const int first_column = (part << span_bits_) % kSpans * kSpanColumns;
      const int end_column = min(first_column + (kSpanColumns << span_bits_), problem_.value_dim);
      const int column = first_column + 4 * lane_index();
      const core::QueryRow query = problem_.query_row(tile_.request, tile_.kv_head, row);
      const core::RowEnding ending = problem_.ending(tile_.request, tile_.kv_head, query);
      uint8_t* const target = ptx::opaque(problem_.out.row(query.token, query.head) + 2 * column);
      if ((part == first_part) & !of_clusters) ptx::cluster_wait();

      float4 sums[kSpans] = {};
      const core::SoftmaxState state = add(part >> part_bits, column, of_clusters, sums);
      if (is_joint & !of_clusters) {
        leave(part >> part_bits, column, state, sums);
        part += pieces_ * kWarps;
        of_clusters = part >= parts && clusters_.sums->arrivals[first_part].arrive(clusters_.count);
        if (of_clusters) part = first_part;
        continue;
      }
      const core::RowResult result = ending.finish(tile::distrust_if_huge(state));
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
      part += pieces_ * kWarps;
    }
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }

 private:
  static constexpr int kRowBits = kSpans / 2;
  static constexpr int kLoadsAtOnce = 8;
  static_assert(kSpans == 1 << kRowBits && kSpans <= 4);

  FOVEAL_DEVICE void leave(int row, int column, const core::SoftmaxState& state,
                           const float4 (&sums)[kSpans]) const {
    Sums& own = clusters_.sums[clusters_.own];
    if (lane_index() == 0) own.rows[row][column / kSpanColumns] = {state.max, state.sum, state.peak, 1};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if ((span >> span_bits_ == 0) & (column < kColumns))
        reinterpret_cast<float4&>(own.sums[row][column + span * kSpanColumns]) = sums[span];
    }
  }

  template <class Combine>
  static FOVEAL_DEVICE float over_pieces(float value, const Combine& combine) {
#pragma unroll
    for (int distance = 1; distance < kMostPieces; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  /// Adds up the cluster's pieces, or what the clusters have left. Returns the row's joint state. The part's
  /// spans end up in the first of `sums`.
  FOVEAL_DEVICE core::SoftmaxState add(int row, int column, bool of_clusters, float4 (&sums)[kSpans]) const {
    const int pieces = of_clusters ? clusters_.count : pieces_;
    // Past the last piece, another stands in.
    const auto in_cluster = [&](SharedAddress own, int piece) {
      return ptx::load_in_cluster(ptx::in_block(own, piece < pieces ? piece : ptx::rank_in_cluster()));
    };
    const auto in_memory = [&](unsigned offset, int cluster) {
      offset += min(cluster, pieces - 1) * static_cast<unsigned>(sizeof(Sums));
      return *reinterpret_cast<const uint4*>(reinterpret_cast<const uint8_t*>(clusters_.sums) + offset);
    };
    const int own_piece = lane_index() % kMostPieces;
    const auto own = core::bit_cast<PieceRow>(
        of_clusters
            ? in_memory(offsetof(Sums, rows) + (row * kSpans + column / kSpanColumns) * sizeof(PieceRow),
                        own_piece)
            : in_cluster(shared_address(&piece_.rows[row]), own_piece));
    const SharedAddress first_sum = shared_address(&piece_.sums[row][column % kColumns]);
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    core::SoftmaxState state;
#pragma unroll 1
    for (int first = 0; first < pieces; first += kLoadsAtOnce >> span_bits_) {
      float4 loaded[kLoadsAtOnce];
      const auto load = [&](const auto& read) {
#pragma unroll
        for (int i = 0; i < kLoadsAtOnce; ++i) {
          const unsigned offset = (i & ((1 << span_bits_) - 1)) * kSpanColumns * sizeof(float);
          loaded[i] = core::bit_cast<float4>(read(offset, first + (i >> span_bits_)));
        }
      };
      if (of_clusters) {
        load([&](unsigned offset, int cluster) {
          return in_memory((row * kColumns + column % kColumns) * sizeof(float) + offset, cluster);
        });
      } else {
        load([&](unsigned offset, int piece) { return in_cluster(first_sum + offset, piece); });
      }
      // Inside the loop, this doesn't hold back the first loads.
      state.max = over_pieces(own.max, larger);
      const float share = own_piece < pieces ? core::rescale_factor(own.max, state.max) : 0;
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
  Clusters clusters_;
  int rows_;
  int span_bits_;  ///< A part has 2 ** span_bits_ spans.
};

}  // namespace foveal::cuda::pipeline
