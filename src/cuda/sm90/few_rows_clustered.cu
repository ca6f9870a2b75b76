// The few-rows kernel for small calls, in one launch. A cluster takes a tile of 16 or 32 rows, each of its
// blocks sums a piece of the keys, and they merge through each other's shared memory.
//
//   loaders   | find the piece | load its blocks ...               | merge some rows of all pieces |
//   scorer    |                | queries | sum the blocks, publish |
#include "cuda/backend.h"
#include "cuda/sm90/few_rows_costs.cuh"
#include "cuda/sm90/few_rows_direct_loader.cuh"
#include "cuda/sm90/few_rows_scorer.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90 {
namespace few_rows {
namespace {

using enum DType;
using enum tile::Repertoire;
using core::Masking::kWindow;

/// A call that none takes is planned.
constexpr Variant kClusteredVariants[] = {
    {kFloat8E4m3, k64},
    {kFloat8E4m3, k128},
    {kFloat8E4m3, k256},
    {kFloat8E4m3, k576, k16Bit, kWindow},
    {kFloat8E4m3, k576},
    {kBFloat16, k64},
    {kBFloat16, k128},
    {kBFloat16, k256},
    {kBFloat16, k512, k16Bit, kWindow},
    {kBFloat16, k512, kUsualFormat, kWindow},
    {kBFloat16, k512, kAll},
    {kBFloat16, k576, k16Bit, kWindow},
    {kBFloat16, k576, k16Bit},
    {kBFloat16, k576, kUsualFormat, kWindow},
    {kFloat16, k128},
};

template <class S>
using Piece = pipeline::Piece<S::kRows, S::kValueDim>;

template <class S>
using Merge = pipeline::ClusterMerge<S::kRows, S::kValueDim, S::kLoaderWarps>;

/// It takes the place of the ring.
template <class S>
FOVEAL_DEVICE Piece<S>& piece() {
  static_assert(sizeof(Piece<S>) <= sizeof(Shared<S>::buffers));
  return reinterpret_cast<Piece<S>&>(shared<S>().buffers);
}

template <class S>
FOVEAL_DEVICE void copy_queries(const core::AttentionProblem& problem) {
  using RowLoader = tile::RowLoader<typename S::Queries, 8>;
  constexpr int kRowsAtOnce = kWarpgroupSize / RowLoader::kLanesPerRow;
#pragma unroll 1
  for (int first = 0; first < S::kRows; first += kRowsAtOnce) {
    const int row = first + thread_index() / RowLoader::kLanesPerRow;
    const RowLoader loader(shared<S>().queries(0), row);
    // Of the lanes that share a row, the odd ones find its tail.
    const pipeline::RowSource source =
        pipeline::query_source(problem, shared<S>().tiles[0], row, S::kHasTail && lane_index() % 2 != 0);
    if constexpr (S::kHasTail) {
      loader.copy_with_tail(source.row_of(lane_index() & ~1),
                            [&] { return source.row_of(lane_index() | 1); });
    } else {
      loader.copy(source.row_of(lane_index()), S::query_elements(problem));
    }
  }
  ptx::commit_copies();
}

template <class S>
FOVEAL_DEVICE void sum_piece(const core::AttentionProblem& problem) {
  typename S::Sums sums = {};
  const RowTotal total = Scorer<S>(problem).add_tile(0, sums);
  if (thread_index() < S::kRows)
    piece<S>().rows[thread_index()] = {total.state.max, total.state.sum, total.state.peak, total.correction};
#pragma unroll
  for (int own = 0; own < Layout<S>::kOwnRows; ++own) {
    float* const first = &piece<S>().sums[Layout<S>::row(own)][Products<S>::own_column()];
#pragma unroll
    for (int i = 0; i < 2 * S::kValuePanels; ++i) {
      first[i / 2 * tile::kPanelColumns + i % 2 * Products<S>::kColumnStep] =
          sums[i / 2][Layout<S>::index(own, i % 2)];
    }
  }
}

template <class S>
__global__ __launch_bounds__(S::kThreads, S::kResidents) void clustered_kernel(
    const __grid_constant__ core::AttentionProblem problem, const __grid_constant__ pipeline::Gathers gathers,
    const __grid_constant__ ClusterDeal deal, void* scratch) {
  if (threadIdx.x == kWarpgroupSize) shared<S>().init();
  ptx::wait_for_previous_kernel();

  const PieceFinder<S> finder(problem, gathers, deal);
  if (S::kIsLatent && threadIdx.x < kWarpgroupSize && deal.has_only_full_lists)
    gathers.early_reads.prefetch();
  const bool has_piece = finder.find();
  if (warpgroup_index() == 0) {
    ptx::grow_registers<S::kScorerRegisters>();
    if (has_piece) copy_queries<S>(problem);
    finder.clear_padding();
    if (!has_piece) return;
    ptx::wait_for_copies();
    ptx::sync_threads(kScorers, kWarpgroupSize);
    sum_piece<S>(problem);
    pipeline::publish_piece();
  } else {
    ptx::shrink_registers<S::kLoaderRegisters>();
    if (!has_piece) return;
    OneTileLoader<S>(problem, gathers).run();
    ptx::allow_next_kernel();
    const int cluster = shared<S>().tiles.cluster;
    Merge<S>(
        problem, shared<S>().tiles[0], piece<S>(), deal.pieces,
        {static_cast<typename Merge<S>::Sums*>(scratch) + (blockIdx.y * gridDim.z + blockIdx.z - cluster),
         cluster, S::kRows == kNarrowRows ? warp_uniform(shared<S>().tiles.clusters) : 1})
        .run(ResultPacker<S>(problem));
  }
}

std::optional<ClusterDeal> best_deal(const core::AttentionProblem& problem, const core::Target& target) {
  const ClusterRoom* room = nullptr;
  visit_shape<kClusteredVariants, true>(problem, kNarrowRows, [&]<class S>() {
    room = &cluster_room<clustered_kernel<S>>(S::kThreads, sizeof(Shared<S>), target);
  });
  return choose_deal(problem, target, *room, *find_variant(kClusteredVariants, problem));
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (const char* const reason = query_refusal(problem)) return reason;
  if (find_variant(kClusteredVariants, problem) == nullptr)
    return "has no variant for this head size and cache";
  if (!problem.is_latent && problem.usual_rows > 2 * kWideRows)
    return "takes up to 64 rows with separate values";
  if (problem.batch.seqlens_q.present()) return "doesn't take seqlens_q";
  if (!tile::has_aligned_output(problem)) return tile::kUnalignedOutput;
  if (const char* const reason = loading_refusal(problem, target)) return reason;
  if (problem.batch.requests_with_padding() > kMostRequests || !best_deal(problem, target))
    return "takes only calls whose shapes show that they need no plan";
  return nullptr;
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const ClusterDeal deal = *best_deal(problem, target);
  return {.tile_rows = deal.tile_rows.value(),
          .key_block = kKeys,
          .workers = deal.all_clusters() * problem.kv_heads * deal.pieces};
}

size_t scratch_bytes(const core::AttentionProblem& problem, const core::Target& target) {
  const ClusterDeal deal = *best_deal(problem, target);
  size_t each = 0;
  visit_shape<kClusteredVariants, true>(problem, deal.tile_rows.value(),
                                        [&]<class S>() { each = sizeof(typename Merge<S>::Sums); });
  return deal.all_clusters() > deal.tiles.value() ? each * deal.all_clusters() * problem.kv_heads : 0;
}

void run(const core::AttentionProblem& problem, const core::PlanView& no_plan,
         const core::Partials& /*partials*/, void* scratch, const core::Target& target) {
  ClusterDeal deal = *best_deal(problem, target);
  if (problem.is_sparse) deal.expect_full_lists(problem);
  const auto pieces = static_cast<unsigned>(deal.pieces);
  visit_shape<kClusteredVariants, true>(problem, deal.tile_rows.value(), [&]<class S>() {
    launch<clustered_kernel<S>>(
        {dim3(pieces, problem.kv_heads, deal.all_clusters()), S::kThreads, sizeof(Shared<S>), pieces}, target,
        problem, pipeline::Gathers(problem, no_plan), deal, scratch);
  });
}

std::vector<PlanItem> own_items(const core::AttentionProblem& problem,
                                std::span<const core::Request> requests, const core::Target& target) {
  const ClusterDeal deal = *best_deal(problem, target);
  std::vector<PlanItem> items;
  requests = requests.first(problem.batch.requests);
  const auto rows_of = [&](const core::Request& request) { return request.queries * problem.group.value(); };
  const auto tiles_of = [&](const core::Request& request) {
    return core::ceil_div(rows_of(request), deal.tile_rows.value());
  };
  int all_blocks = 0;
  for (const core::Request& request : requests) all_blocks += deal.blocks_of(request) * tiles_of(request);
  int worker = 0;
  for (const core::Request& request : requests) {
    const int offered = deal.spare_clusters > 0 ? deal.clusters_by_length(deal.blocks_of(request), all_blocks)
                                                : deal.clusters.value();
    for (int row_tile = 0; row_tile < tiles_of(request); ++row_tile) {
      const core::Range rows = deal.rows_of(row_tile, rows_of(request));
      const core::Range seen =
          problem.mask.keys_of_any<core::Masking::kWindow>(request, problem.queries_of(rows));
      for (int head = 0; head < problem.kv_heads; ++head) {
        for (int piece = 0; piece < offered * deal.pieces; ++piece, ++worker) {
          const core::Range keys = deal.piece_of(seen, offered, piece);
          if (piece == 0 || !keys.empty())
            items.push_back({worker, request.index, head, rows.begin, rows.end, keys.begin, keys.end});
        }
      }
    }
  }
  return items;
}

}  // namespace
}  // namespace few_rows

const core::AttentionKernel kFewRowsClustered{
    .info = {"sm90/few_rows_clustered",
             "Small decodes in one launch: latent rows of 576 or 512 at any head count, and head sizes up "
             "to 256",
             DeviceKind::kCuda, 90, 90},
    .features = few_rows::kFeatures.without(core::Feature::kBatchInvariant | core::Feature::kDropout |
                                            core::kBoundFeatures),
    .refusal = few_rows::refusal,
    .tiling = few_rows::tiling,
    .scratch_bytes = few_rows::scratch_bytes,
    .run = few_rows::run,
    .own_items = few_rows::own_items};

}  // namespace foveal::cuda::sm90
