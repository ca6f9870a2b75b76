// Which deal to clusters is the quickest for a call, and whether it beats a plan. Only shapes are known.
#pragma once

#include <cmath>
#include <optional>

#include "cuda/cluster_room.cuh"
#include "cuda/sm90/few_rows_deal.cuh"
#include "cuda/sm90/few_rows_variants.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::sm90::few_rows {

/// Estimates in nanoseconds, from an H200, without the start and end that any call has.
class Costs {
 public:
  Costs(const core::AttentionProblem& problem, const core::Target& target, const Variant& variant)
      : problem_(problem), processors_(target.processors), variant_(variant) {}

  /// If clusters of so many `pieces` take `blocks` in each, while `streams` blocks read different keys.
  int64_t clustered(int tile_rows, int pieces, int blocks, int64_t streams) const {
    const bool starts_slowly = tile_rows > kNarrowRows && variant_.sizes.key_dim == k64.key_dim;
    return blocks * block(tile_rows, streams * 8 / 7) + merge(tile_rows, pieces) +
           (starts_slowly ? kSlowStart : 0);
  }

  /// If so many `clusters` share the `blocks` of each of so many `heads`, and fill the card evenly.
  int64_t spread(int tile_rows, int pieces, int clusters, int blocks, int64_t heads) const {
    const int64_t computing = int64_t{core::ceil_div(blocks, pieces * clusters)} * products(tile_rows);
    const int joining = clusters > 1 ? std::max(joining_blocks() * products(tile_rows), kLeastJoining) : 0;
    return std::max(computing, reading(blocks * heads)) + merge(tile_rows, pieces) + joining;
  }

  /// Whether so many blocks read as much as the whole card can.
  bool saturate_memory(int streams) const { return reading(streams) >= products(kNarrowRows); }

  int joining_blocks() const { return kJoining / products(kNarrowRows); }

  /// If so many `requests` have `blocks` each.
  int64_t planned(int requests, int blocks) const {
    const int64_t all_blocks = int64_t{requests} * problem_.kv_heads * blocks;
    if (problem_.usual_rows <= kWideRows) {
      // Twins hide each other's waits. A single request seldom fills its table, and is better off without a
      // plan.
      const bool gains_by_twins = has_twins(variant_, false) && problem_.batch.requests > 1;
      const int computing = products(problem_.usual_rows) * (gains_by_twins ? 2 : 3) / 3;
      return (problem_.is_latent ? kLatentPlanAndMerge : kPlanAndMerge) +
             all_blocks * std::max<int64_t>(computing, reading(processors_)) / processors_;
    }
    const int64_t wide_blocks = all_blocks * core::ceil_div(problem_.usual_rows, 2 * kWideRows);
    return (problem_.is_latent ? kPlanAndMergeOfWideTiles : 2 * kPlanAndMerge) +
           wide_blocks * block(kWideRows, 1) * 3 / 2 / processors_;
  }

 private:
  static constexpr int kBytesEach = 32;    ///< That a multiprocessor reads in a nanosecond, while all do.
  static constexpr int kFloatsMerged = 5;  ///< That it reads from its cluster.
  static constexpr int kJoining = 1600;    ///< Of clusters, of which a slow block hides a part.
  static constexpr int kLeastJoining = 700;
  static constexpr int kSlowStart = 3000;  ///< Of wide tiles at head size 64.
  static constexpr int kPlanAndMerge = 4500;
  static constexpr int kLatentPlanAndMerge = 7500;
  static constexpr int kPlanAndMergeOfWideTiles = 12500;

  static int row_bytes(const core::KvCache& cache) {
    return cache.is_packed() ? cache.packing.token_bytes() : cache.width * core::element_bytes(cache.type);
  }

  int products(int tile_rows) const {
    // Beyond these rows most plans go to the dense kernel, whose estimate leaves that out too.
    const bool modifies_scores = !problem_.scores.is_plain() && problem_.usual_rows <= kWideRows;
    return 500 + (modifies_scores ? 200 : 0) + (problem_.key_dim + problem_.value_dim) * 4 / 5 +
           (tile_rows > kNarrowRows ? 250 : 0) +
           (problem_.k.is_packed() || (problem_.k.is_e4m3() && problem_.is_latent) ? 480 : 0);
  }

  int64_t reading(int64_t blocks) const {
    const int64_t bytes = kKeys * (row_bytes(problem_.k) + (problem_.is_latent ? 0 : row_bytes(problem_.v)));
    return bytes * blocks / (kBytesEach * processors_);
  }

  int64_t block(int tile_rows, int64_t streams) const {
    return std::max<int64_t>(products(tile_rows), reading(streams));
  }

  int merge(int tile_rows, int pieces) const {
    return std::min(tile_rows, problem_.usual_rows) * problem_.value_dim * (pieces - 1) / pieces /
           kFloatsMerged;
  }

  const core::AttentionProblem& problem_;
  int processors_;
  const Variant& variant_;
};

/// That one tile can see.
inline int most_keys(const core::AttentionProblem& problem) {
  return problem.most_keys_seen_by(core::kMaxInt);
}

/// How many requests to expect of the longest kind, with the others empty. Lists are mostly full, and windows
/// often are. Where lengths are free, the longest of many is far above their mean.
inline int count_long_requests(const core::AttentionProblem& problem) {
  const int requests = problem.batch.requests;
  if (problem.is_sparse) return requests;
  const int half = core::ceil_div(requests, 2);
  const bool has_lengths = problem.batch.seqlens_k.present() || problem.batch.cu_seqlens_k.present();
  if (!has_lengths || most_keys(problem) < problem.batch.max_keys) return half;
  return std::min(half, static_cast<int>(std::ceil(std::sqrt(requests))));
}

/// For one KV head. A ragged request may begin a tile for its last row.
inline int64_t most_tiles(const core::AttentionProblem& problem, int tile_rows) {
  const core::Batch& batch = problem.batch;
  const int64_t group = problem.group.value();
  if (!batch.is_ragged()) return batch.requests * core::ceil_div<int64_t>(batch.queries * group, tile_rows);
  return std::min(batch.tokens * core::ceil_div<int64_t>(group, tile_rows),
                  (batch.tokens * group + int64_t{tile_rows - 1} * batch.requests) / tile_rows);
}

struct Spread {
  int pieces;
  int clusters;

  int blocks() const { return pieces * clusters; }
};

/// Clusters for each of so many `tiles` that nearly fill the card. Those of up to 8 start sooner.
inline Spread spread_over_card(const ClusterRoom& room, int64_t tiles, int blocks) {
  const auto spread_of = [&](int pieces) {
    const int wanted = std::min(core::ceil_div(blocks, pieces), pipeline::kMostPieces);
    return Spread{pieces, core::clamp_to_int(room[pieces] / tiles, 0, wanted)};
  };
  const std::array spreads{spread_of(8), spread_of(7), spread_of(6),
                           spread_of(5), spread_of(4), spread_of(16)};
  const int most = std::min(std::ranges::max(spreads, {}, &Spread::blocks).blocks(), blocks);
  return *std::ranges::find_if(spreads, [&](Spread spread) { return 6 * spread.blocks() >= 5 * most; });
}

inline ClusterDeal even_deal(const core::AttentionProblem& problem, const Costs& costs, int rows,
                             Spread spread) {
  return {.tile_rows = core::Divisor(rows),
          .tiles = core::Divisor(static_cast<int>(most_tiles(problem, rows))),
          .request_tiles = core::Divisor(core::ceil_div(problem.usual_rows, rows)),
          .pieces = spread.pieces,
          .clusters = core::Divisor(spread.clusters),
          .most_keys = most_keys(problem),
          .joining_blocks = costs.joining_blocks()};
}

/// A deal of narrow tiles to requests of unknown lengths, in the smallest clusters that keep the memory busy
/// whatever those are. No block sums more than `most_blocks_each`.
inline std::optional<ClusterDeal> deal_by_length(const core::AttentionProblem& problem, const Costs& costs,
                                                 const ClusterRoom& room, int most_blocks_each) {
  if (problem.is_sparse || problem.batch.requests > kMostSharingRequests || problem.usual_rows > kNarrowRows)
    return {};
  if (!problem.k.is_wide()) return {};  // Codes are bound by arithmetic, so an idle block costs its share.
  const int64_t tiles = most_tiles(problem, kNarrowRows);
  const int blocks = core::ceil_div(most_keys(problem), kKeys);
  for (const int pieces : {2, 4, 8}) {
    const int spare = core::clamp_to_int(room[pieces] / problem.kv_heads - tiles, 0, core::kMaxInt);
    const int for_one = std::min(spare, pipeline::kMostPieces) * pieces;
    // Where a multiprocessor holds two blocks, each reads only half as fast.
    const int streams = for_one * problem.kv_heads;
    if (!costs.saturate_memory(streams) || 32 * streams < 15 * room[1] ||
        blocks > for_one * most_blocks_each || tiles * blocks > int64_t{spare} * pieces * most_blocks_each)
      continue;
    ClusterDeal deal = even_deal(problem, costs, kNarrowRows, {pieces, 1});
    deal.spare_clusters = spare;
    return deal;
  }
  return {};
}

/// The quickest whose clusters all run at once. None if a plan is quicker.
inline std::optional<ClusterDeal> choose_deal(const core::AttentionProblem& problem,
                                              const core::Target& target, const ClusterRoom& room,
                                              const Variant& variant) {
  const Costs costs(problem, target, variant);
  const int blocks = core::ceil_div(most_keys(problem), kKeys);
  const int long_requests = count_long_requests(problem);
  const int64_t heads = int64_t{long_requests} * problem.kv_heads;
  const int most_blocks_each = tile::longest_sum(problem.q.type, kKeys) / kKeys;
  int64_t least_cost = costs.planned(long_requests, blocks);
  std::optional<ClusterDeal> best;
  for (const int rows : {kNarrowRows, kWideRows, kNarrowRows / 2, kNarrowRows / 4}) {
    const int64_t tiles = most_tiles(problem, rows);
    int pieces = std::min(blocks, pipeline::kMostPieces);
    while (pieces > 0 && room[pieces] < tiles * problem.kv_heads) --pieces;
    if (rows > most_rows(variant) || pieces == 0) continue;
    const auto consider = [&](Spread spread, int64_t cost) {
      if (cost >= least_cost || core::ceil_div(blocks, spread.blocks()) > most_blocks_each) return;
      least_cost = cost;
      best = even_deal(problem, costs, rows, spread);
    };
    const int each = core::ceil_div(blocks, pieces);
    pieces = core::ceil_div(blocks, each);
    consider({pieces, 1}, costs.clustered(rows, pieces, each, heads * pieces));

    // Among several requests, one long one would leave the others' clusters idle.
    const bool is_one_tile = problem.batch.requests == 1 && tiles == 1;
    if (rows > kNarrowRows || !(problem.is_sparse || is_one_tile)) continue;
    const Spread spread = spread_over_card(room, tiles * problem.kv_heads, blocks);
    if (spread.clusters == 0) continue;
    const int saved = core::ceil_div(blocks, spread.pieces) - core::ceil_div(blocks, spread.blocks());
    if (spread.clusters > 1 ? saved > costs.joining_blocks() : !problem.is_sparse)
      consider(spread, costs.spread(rows, spread.pieces, spread.clusters, blocks, heads));
  }
  return best ? best : deal_by_length(problem, costs, room, most_blocks_each);
}

}  // namespace foveal::cuda::sm90::few_rows
