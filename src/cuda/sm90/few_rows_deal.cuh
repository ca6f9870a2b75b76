// How a small call is dealt to clusters without a plan: a cluster takes a tile, and its blocks take equal
// pieces of the keys that the tile sees when it runs. A tile may have further clusters, which join in only if
// those keys are many. Every tile has as many, or else the requests share them by their lengths.
//
// The grid's axes are the piece within a cluster, the KV head, and the cluster among those of all tiles.
#pragma once

#include "cuda/pipeline/cluster_merge.cuh"
#include "cuda/sm90/few_rows_variants.cuh"
#include "cuda/tile/block_scan.cuh"

namespace foveal::cuda::sm90::few_rows {

/// With padding: a thread reads each.
inline constexpr int kMostRequests = 2 * kWarpgroupSize;

/// That share clusters by their lengths: one warp reads them all.
inline constexpr int kMostSharingRequests = kWarpSize;

/// Exact up to a dividend of 2^21. Beyond, quotients whose dividends add up to n divisors still add up to at
/// most n.
FOVEAL_HD int small_quotient(int dividend, int divisor) {
  return static_cast<int>((static_cast<float>(dividend) + 0.5F) *
                          core::reciprocal(static_cast<float>(divisor)));
}

struct ClusterDeal {
  core::Divisor tile_rows;  ///< It may leave some of the kernel's rows unused.
  core::Divisor tiles;      ///< For one KV head. A ragged call may have fewer.
  core::Divisor request_tiles;
  int pieces = 1;            ///< In a cluster.
  core::Divisor clusters;    ///< For each tile; 1 for wide ones.
  int spare_clusters = 0;    ///< For one KV head, if each tile has one: they go to the long requests.
  int most_keys = 0;         ///< That one tile can see.
  int joining_blocks = 0;    ///< That take as long as the joining of clusters.
  core::Request full_lists;  ///< What each request of a sparse call would be without lengths.
  bool has_only_full_lists = false;
  bool trims_lists = false;  ///< Whether it pays to look for an invalid tail before the list is cut.

  void expect_full_lists(core::AttentionProblem problem) {
    constexpr int kLongestUntrimmedPiece = 4 * kKeys;
    has_only_full_lists = !problem.lists.lengths.present() && !problem.extra_lists.lengths.present() &&
                          problem.token_counts == nullptr;
    problem.lists.lengths = problem.extra_lists.lengths = {};
    problem.token_counts = nullptr;
    full_lists = problem.request(0);
    trims_lists = piece_of({0, full_lists.keys}, clusters.value(), 0).size() > kLongestUntrimmedPiece;
  }

  FOVEAL_HD core::Range rows_of(int row_tile, int all_rows) const {
    return {row_tile * tile_rows.value(), core::lesser((row_tile + 1) * tile_rows.value(), all_rows)};
  }

  /// For one KV head.
  int all_clusters() const { return tiles.value() * clusters.value() + spare_clusters; }

  FOVEAL_HD int blocks_of(const core::Request& request) const {
    return core::ceil_div(core::lesser(request.keys, most_keys), kKeys);
  }

  /// For a tile with so many of all tiles' blocks.
  FOVEAL_HD int clusters_by_length(int blocks, int all_blocks) const {
    return core::lesser(1 + small_quotient(spare_clusters * blocks, core::greater(all_blocks, 1)),
                        pipeline::kMostPieces);
  }

  FOVEAL_HD int blocks_each(core::Range keys, int among_clusters) const {
    const int among = among_clusters * pieces;
    return small_quotient(core::ceil_div(keys.size(), kKeys) + among - 1, among);
  }

  FOVEAL_HD int clusters_used(core::Range keys, int offered) const {
    return blocks_each(keys, 1) > blocks_each(keys, offered) + joining_blocks ? offered : 1;
  }

  FOVEAL_HD core::Range piece_of(core::Range keys, int offered_clusters, int piece) const {
    const int alone = blocks_each(keys, 1);
    const int joined = blocks_each(keys, offered_clusters);
    const int size = kKeys * (clusters_used(keys, offered_clusters) > 1 ? joined : alone);
    const int begin = core::lesser(piece * size, keys.size());
    return {keys.begin + begin, keys.begin + core::lesser(begin + size, keys.size())};
  }
};

/// Works out the block's piece, with all its threads.
template <class S>
class PieceFinder {
 public:
  FOVEAL_DEVICE PieceFinder(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                            const ClusterDeal& deal)
      : problem_(problem), gathers_(gathers), deal_(deal) {}

  /// Leaves it in the table. Returns false, alike in the whole cluster, if it has no part in any tile.
  FOVEAL_DEVICE bool find() const {
    const bool goes_by_length = S::kRows == kNarrowRows && deal_.spare_clusters > 0;
    const bool reads_all = problem_.batch.is_ragged() | goes_by_length;
    const int number = deal_.clusters.quotient(blockIdx.z);
    const auto index = static_cast<int>(reads_all ? threadIdx.x : deal_.request_tiles.quotient(number));
    core::Tile tile{
        .kv_head = static_cast<int>(blockIdx.y), .partial_row = core::kWhole, .result_row = core::kWhole};
    const bool trims = S::kIsLatent && deal_.trims_lists;
    const bool is_last_warp = threadIdx.x >= S::kThreads - kWarpSize;
    if (S::kIsLatent && deal_.has_only_full_lists) {
      tile.request = deal_.full_lists;
      tile.request.index = tile.request.first_token = index;
    } else if (reads_all ? index < problem_.batch.requests_with_padding() : trims | is_last_warp) {
      tile.request =
          S::kIsLatent ? problem_.template request<S::kMasking>(index) : problem_.batch.request(index);
    }
    const int rows = tile.request.queries * problem_.group.value();

    int row_tile = deal_.request_tiles.remainder(number);
    bool writes = (threadIdx.x == S::kThreads - 1) & (rows > 0);
    int offered = S::kRows == kNarrowRows ? deal_.clusters.value() : 1;
    int cluster = deal_.clusters.remainder(blockIdx.z);
    int end = core::kMaxInt;
    if (reads_all) {
      const int tiles =
          index < problem_.batch.requests ? deal_.tile_rows.quotient(rows + deal_.tile_rows.value() - 1) : 0;
      const int padding = index - problem_.batch.requests;
      if ((padding == 0) | (padding == 1))
        table().padding[padding] = {tile.request.first_token,
                                    tile.request.first_token + tile.request.queries};
      row_tile = number;
      if ((problem_.batch.requests > 1) | goes_by_length) {
        if (goes_by_length) {
          const int blocks = deal_.blocks_of(tile.request);
          offered = deal_.clusters_by_length(blocks, __reduce_add_sync(kAllLanes, blocks * tiles));
        }
        const int before = tile::BlockScan(table().warp_values)(tiles * offered).before;
        const int place = static_cast<int>(blockIdx.z) - before;
        row_tile = S::kRows == kNarrowRows ? small_quotient(place, offered) : place;
        cluster = place - row_tile * offered;
        // Offsets that overlap could leave a tile without some of its clusters.
        if ((place < 0) | (blockIdx.z - cluster + offered > gridDim.z)) row_tile = core::kMaxInt;
      }
      writes = row_tile < tiles;
    } else if (trims) {
      end = end_of_present_keys(tile);
    }

    if (writes) {
      tile.rows = deal_.rows_of(row_tile, rows);
      const core::Range seen =
          problem_.mask.keys_of_any<S::kMasking>(tile.request, problem_.queries_of(tile.rows))
              .intersect({0, end});
      tile.keys = deal_.piece_of(seen, offered, cluster * deal_.pieces + static_cast<int>(blockIdx.x));
      table().cluster = cluster;
      table().clusters = deal_.clusters_used(seen, offered);
      writes = cluster < table().clusters;
      __builtin_assume(S::kIsLatent || !problem_.is_sparse);
      table().tile = pipeline::ListedTile::of<S::kMasking>(problem_, tile);
    }
    return __any_sync(kAllLanes, __syncthreads_or(writes)) != 0;
  }

  /// After `find`, by the first warpgroup of every block: ragged tokens of no request see no keys.
  FOVEAL_DEVICE void clear_padding() const {
    if (!problem_.batch.is_ragged()) return;
    if (__any_sync(kAllLanes, !table().padding[lane_index() % 2].empty())) clear_tokens(problem_);
  }

 private:
  static FOVEAL_DEVICE OneTile& table() { return shared<S>().tiles; }

  static FOVEAL_RARE_DEVICE void clear_tokens(const core::AttentionProblem& problem) {
    const int own_heads = problem.group.value();
    const int step = static_cast<int>(gridDim.x * gridDim.z) * kWarpgroupSize / kWarpSize;
    const int first = static_cast<int>(blockIdx.x + gridDim.x * blockIdx.z) * 4 + warp_index();
#pragma unroll 1
    for (const core::Range& tokens : table().padding) {
#pragma unroll 1
      for (int row = first; row < warp_uniform(tokens.size()) * own_heads; row += step) {
        const core::QueryRow query = problem.query_row({.first_token = tokens.begin}, blockIdx.y, row);
        auto* const chunks = reinterpret_cast<uint4*>(problem.out.row(query.token, query.head));
#pragma unroll 1
        for (int chunk = lane_index(); 8 * chunk < problem.value_dim; chunk += kWarpSize) chunks[chunk] = {};
        if (lane_index() == 0) problem.store_statistics(query, problem.ending({}, 0, query).finish({}));
      }
    }
    __syncwarp();
  }

  /// Without the invalid tail of the last list. This also brings the list into the block's cache.
  FOVEAL_DEVICE int end_of_present_keys(core::Tile tile) const {
    constexpr int kDepth = 6;
    const core::Request& request = tile.request;
    tile.keys = {request.keys > request.extra_begin ? request.extra_begin : 0, request.keys};
    const auto listed = pipeline::ListedTile::of<core::Masking::kWindow>(problem_, tile);
    const pipeline::KeySpan list(gathers_, listed, tile.keys.begin, core::kMaxInt);
    int size = 0;
#pragma unroll 1
    for (int first = 0; first < warp_uniform(tile.keys.size()); first += kDepth * S::kThreads) {
      const auto own_key = [&](int i) { return first + i * S::kThreads + thread_index(); };
      int entries[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) entries[i] = list.fetch_index(own_key(i));
#pragma unroll
      for (int i = 0; i < kDepth; ++i) size = list.may_lead_to_row(entries[i]) ? own_key(i) + 1 : size;
    }
    int(&sizes)[kWarpSize] = table().warp_values[0];
    sizes[threadIdx.x / kWarpSize] = __reduce_max_sync(kAllLanes, size);
    __syncthreads();
    return tile.keys.begin + __reduce_max_sync(kAllLanes, sizes[lane_index() % (S::kThreads / kWarpSize)]);
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const ClusterDeal& deal_;
};

}  // namespace foveal::cuda::sm90::few_rows
