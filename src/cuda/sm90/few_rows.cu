// Attention for tiles of 16 or 32 query rows: decoding, and sparse attention with the few heads that tensor
// parallelism leaves. Both products are transposed, so that keys fill wgmma's 64 rows and the queries are its
// N.
//
//   loader A   | copy 0 | expand 0 |            | copy 2 | expand 2 |
//   loader B            | copy 1 | expand 1 |            | copy 3 | expand 3 |
//   scorer                         | K Q' | softmax | V' P' | K Q' | softmax | V' P' |
//
// The loaders take turns, and run ahead of the scorer into the next tile as far as the ring allows.
#include <array>
#include <utility>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/key_blocks.cuh"
#include "cuda/sm90/tile_table.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/column_softmax.cuh"
#include "cuda/tile/row_softmax.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90 {
namespace {

constexpr int kKeys = 64;
constexpr int kNarrowRows = 16;
constexpr int kWideRows = 32;
constexpr int kScorerRegisters = 248;
constexpr int kLoaderRegisters = 128;

struct Sizes {
  int key_dim;
  int value_dim;
  bool is_latent;
};

/// A call takes the first that holds it.
constexpr Sizes kAllSizes[] = {{64, 64, false},   {128, 128, false}, {192, 128, false},
                               {256, 256, false}, {512, 512, true},  {576, 512, true}};

template <DType kElement, int kQueryRows, Sizes kSizes>
struct Shape {
  static constexpr DType kType = kElement;
  static constexpr int kRows = kQueryRows;
  static constexpr int kKeyDim = kSizes.key_dim;
  static constexpr int kValueDim = kSizes.value_dim;
  static constexpr bool kIsLatent = kSizes.is_latent;

  static constexpr int kBufferBytes = 2 * kKeys * (kKeyDim + (kIsLatent ? 0 : kValueDim));
  static constexpr int kQueryBytes = 2 * kRows * kKeyDim;
  static constexpr int kStages = core::lesser(8, (kSharedLimit - 11 * 1024) / (kBufferBytes + kQueryBytes));
};

/// What a buffer holds.
struct alignas(16) Header {
  uint64_t present;  ///< A bit for each row that is a key.
  int first_key;
  bool is_last;  ///< Of its tile's blocks.
  bool is_on_edge;
};

/// Where a row's result goes, and what it is multiplied by.
struct alignas(16) RowTarget {
  void* address;
  float factor;
};

template <class S>
struct Shared {
  using Position = tile::RingPosition<S::kStages>;

  uint8_t buffers[S::kStages][S::kBufferBytes];
  /// One for each tile in turn. A tile has at least one block, so a free buffer implies a free one of these.
  uint8_t query_buffers[S::kStages][S::kQueryBytes];
  uint8_t weight_buffer[S::kRows * tile::kLineBytes];
  tile::ColumnExchange<S::kRows> exchange;
  RowTarget targets[S::kRows];
  Header headers[S::kStages];
  tile::BarrierRing<S::kStages> keys_ready;
  tile::BarrierRing<S::kStages> keys_free;
  TileTable<56> tiles;

  FOVEAL_DEVICE tile::Swizzled<kKeys> keys(Position position) const {
    return {shared_address(buffers[position.stage()])};
  }
  FOVEAL_DEVICE tile::Swizzled<kKeys> values(Position position) const {
    return keys(position).from_panel(S::kIsLatent ? 0 : S::kKeyDim / tile::kPanelColumns);
  }
  FOVEAL_DEVICE tile::Swizzled<S::kRows> queries(int tile) const {
    return {shared_address(query_buffers[tile % S::kStages])};
  }
  FOVEAL_DEVICE tile::Swizzled<S::kRows> weights() const { return {shared_address(weight_buffer)}; }
};

FOVEAL_DEVICE int warp_in_group() { return thread_index() % kWarpgroupSize / kWarpSize; }

/// Each warp copies 16 rows of its warpgroup's blocks; lane l finds the l-th of them.
template <class S>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const core::AttentionProblem& problem, bool quantised)
      : problem_(problem), quantised_(quantised), turn_(warpgroup_index() - 1) {}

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
  static FOVEAL_DEVICE int own_row() { return tile::kWarpRows * warp_in_group() + lane_index(); }
  static FOVEAL_DEVICE bool finds_one_of(core::Range block) {
    return lane_index() < tile::kWarpRows && own_row() < block.size();
  }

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
    key_ = warp_uniform(block_at<kKeys>(tile, key_).end);
    position_.advance();
    if (key_ == warp_uniform(tile.keys.end) && ++tile_ < tile_count_) key_ = shared().tiles[tile_].keys.begin;
  }

  FOVEAL_DEVICE void fetch_entry() {
    if (tile_ == tile_count_) return;
    const core::Tile& tile = shared().tiles[tile_];
    if (finds_one_of(block_at<kKeys>(tile, key_)))
      entry_ = problem_.fetch_entry(tile.request, key_ + own_row());
    __syncwarp();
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
    const core::Range block = block_at<kKeys>(tile, key_);
    const core::KvCache& cache = cache_of(problem_, tile, key_);
    const tile::Encoding encoding = tile::encoding_of(cache);
    const int key_columns = S::kIsLatent ? S::kKeyDim : problem_.key_dim;
    const bool on_edge = is_on_edge(problem_, tile, block);
    const core::Place place =
        finds_one_of(block) ? problem_.place(tile.request, key_ + own_row(), entry_) : core::Place{};
    const RowSource keys(cache, place, tile.kv_head);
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
  bool quantised_;
  uint32_t turn_;
  Position position_;
  int tile_count_ = 0;
  int tile_ = 0;
  int key_ = 0;
  core::IndexEntry entry_;
  uint32_t encodings_ = 0;  ///< Of the blocks loaded, a byte each, the latest lowest.
};

template <class S>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials) {}

  FOVEAL_DEVICE void run() {
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      const float scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
      Softmax softmax(shared().exchange);
      Sums sums = {};
      for (bool is_last = false; !is_last; position_.advance()) {
        shared().keys_ready.wait(position_, "keys_ready");
        const Header header = shared().headers[position_.stage()];
        if (__any_sync(kAllLanes, header.present != 0)) {
          Scores scores;
          multiply_keys(scores, shared().queries(index));
          modify(scores, scale, tile, header);
          update(softmax, scores, sums);
          if (problem_.dropout.enabled()) drop(scores, tile, header);
          store_weights(scores);
          multiply_values(sums);
        }
        is_last = __any_sync(kAllLanes, header.is_last);
        shared().keys_free[position_].arrive_as_warp();
      }
      finish(tile, softmax, sums);
    }
  }

 private:
  static constexpr int kPanels = S::kValueDim / tile::kPanelColumns;
  static constexpr int kCount = S::kRows / 2;
  using Softmax = tile::ColumnSoftmax<S::kRows, kScorers>;
  using Scores = float[kCount];
  using Sums = float[kPanels][kCount];

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  /// A key of the block in the scores, and a column of a panel in the sums.
  static FOVEAL_DEVICE int own_row(int half) {
    return tile::kWarpRows * warp_in_group() + tile::fragment_row(half);
  }

  /// Past the tile's end, its last row stands in: such columns are never stored.
  FOVEAL_DEVICE int query_row_of(const core::Tile& tile, int own_column) const {
    return min(tile.rows.begin + tile::column_of_own(own_column), tile.rows.end - 1);
  }

  FOVEAL_DEVICE void multiply_keys(Scores& scores, tile::Swizzled<S::kRows> queries) const {
    const tile::Swizzled<kKeys> keys = shared().keys(position_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::kKeyDim / 16; ++step) {
      ptx::wgmma<S::kType>(scores, keys.column_step(step), queries.column_step(step), step > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(scores);
  }

  /// From dot products to masked base-2 scores.
  FOVEAL_DEVICE void modify(Scores& scores, float scale, const core::Tile& tile, const Header& header) const {
    if (problem_.scores.is_plain() && !header.is_on_edge) {
#pragma unroll
      for (float& score : scores) score *= scale;
    } else {
      // One copy of the code: each turn takes the first column's two scores, and rotates them to the end.
#pragma unroll 1
      for (int own = 0; own < Softmax::kOwn; ++own) {
        const int row = query_row_of(tile, own);
        const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, row);
        const core::RowScores modifier = problem_.scores.of_row(tile.request.index, tile.kv_head, query.head);
        const core::Range visible = tile::visible_keys(problem_, tile, row);
        float modified[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int key = header.first_key + own_row(half);
          const auto distance = static_cast<float>(tile.request.q_offset + query.query - key);
          modified[half] = visible.contains(key) ? modifier(scores[2 * half], distance) : -core::kInfinity;
        }
        tile::rotate_columns(scores, modified);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((header.present >> own_row(tile::half_of(i)) & 1) == 0) scores[i] = -core::kInfinity;
    }
  }

  static FOVEAL_DEVICE void update(Softmax& softmax, Scores& scores, Sums& sums) {
    float rescale[Softmax::kOwn];
    if (!softmax.template update<S::kType>(scores, rescale)) return;
#pragma unroll
    for (auto& panel : sums) tile::scale_columns(panel, rescale);
  }

  FOVEAL_DEVICE void drop(Scores& weights, const core::Tile& tile, const Header& header) const {
#pragma unroll 1
    for (int own = 0; own < Softmax::kOwn; ++own) {
      const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, query_row_of(tile, own));
      float kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = header.first_key + own_row(half);
        kept[half] =
            problem_.dropout.keeps(tile.request.index, query.head, query.query, key) ? weights[2 * half] : 0;
      }
      tile::rotate_columns(weights, kept);
    }
  }

  /// Transposed back, so that a query's weights form one line.
  static FOVEAL_DEVICE void store_weights(const Scores& weights) {
#pragma unroll
    for (int step = 0; step < S::kRows / 16; ++step) {
      uint32_t fragment[4];
      tile::pack_fragment<S::kType>(fragment, weights, step);
      const int query = 16 * step + lane_index() / 16 * 8 + lane_index() % 8;
      ptx::store_matrices<true>(shared().weights().chunk(query, 2 * warp_in_group() + lane_index() / 8 % 2),
                                fragment);
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorers, kWarpgroupSize);
  }

  FOVEAL_DEVICE void multiply_values(Sums& sums) const {
    const tile::Swizzled<kKeys> values = shared().values(position_);
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::wgmma<S::kType, ptx::Major::kMN>(sums[panel], values.row_step(step, panel),
                                              shared().weights().column_step(step));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
  }

  FOVEAL_DEVICE void finish(const core::Tile& tile, const Softmax& softmax, Sums& sums) const {
    const tile::ColumnTotals totals = softmax.finish();
    if (thread_index() < S::kRows) {
      const int row = tile.rows.begin + thread_index();
      RowTarget target{nullptr, tile::finish_row(problem_, partials_, tile, row, totals.state(), true)};
      target.factor *= totals.rounding_correction();
      if (row < tile.rows.end) {
        target.address = tile.is_whole() ? static_cast<void*>(tile::output_row(problem_, tile, row))
                                         : partials_.row(tile.partial_row + thread_index());
      }
      shared().targets[thread_index()] = target;
    }
    ptx::sync_threads(kScorers, kWarpgroupSize);
    if (tile.is_whole()) {
      store<uint16_t>(sums, problem_.value_dim, [](float value) { return ptx::pack<S::kType>(value, 0); });
    } else {
      store<float>(sums, partials_.stride, [](float value) { return value; });
    }
  }

  template <class Element, class Convert>
  static FOVEAL_DEVICE void store(const Sums& sums, int columns, const Convert& convert) {
#pragma unroll
    for (int own = 0; own < Softmax::kOwn; ++own) {
      const RowTarget target = shared().targets[tile::column_of_own(own)];
      if (target.address == nullptr) continue;
      Element* const first = static_cast<Element*>(target.address) + own_row(0);
      __builtin_assume(__isGlobal(first));
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const int offset = i / 2 * tile::kPanelColumns + i % 2 * 8;
        const float sum = sums[i / 2][tile::sum_of(own, i % 2)];
        if (offset < columns - own_row(0)) first[offset] = static_cast<Element>(convert(sum * target.factor));
      }
    }
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  typename Shared<S>::Position position_;
};

template <class S>
__global__ __launch_bounds__(kBlockThreads,
                             1) void few_rows_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                     const __grid_constant__ core::PlanView plan,
                                                     const __grid_constant__ core::Partials partials,
                                                     bool quantised) {
  constexpr int kWarps = kWarpgroupSize / kWarpSize;
  auto& shared = dynamic_shared<Shared<S>>();
  if (threadIdx.x == 0) {
    shared.keys_ready.init(kWarps + (quantised ? 0 : kWarpgroupSize));
    shared.keys_free.init(kWarps);
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warpgroup_index() == 0) {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<S> scorer(problem, partials);
    shared.tiles.template for_each_round<false>(problem, plan, [&] { scorer.run(); });
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    Loader<S> loader(problem, quantised);
    shared.tiles.template for_each_round<true>(problem, plan, [&] { loader.run(); });
  }
}

/// The index in `kAllSizes`, or -1.
int sizes_of(const core::AttentionProblem& problem) {
  for (int index = 0; const Sizes& sizes : kAllSizes) {
    const bool holds_keys =
        sizes.is_latent ? problem.key_dim == sizes.key_dim : problem.key_dim <= sizes.key_dim;
    if (sizes.is_latent == problem.is_latent && holds_keys && problem.value_dim <= sizes.value_dim)
      return index;
    ++index;
  }
  return -1;
}

/// Of a KV head in a typical request. Under `batch_invariant` a ragged call must not be judged by its
/// average.
int64_t typical_rows(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  if (batch.is_ragged() && problem.batch_invariant) return core::kMaxInt;
  const int queries =
      batch.is_ragged() ? core::ceil_div(batch.tokens, core::greater(batch.requests, 1)) : batch.queries;
  return int64_t{queries} * problem.group.value();
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (sizes_of(problem) < 0) return "takes head sizes up to 256, and latent rows of 576 or 512";
  // No other Hopper kernel modifies latent scores.
  const bool is_only_choice = problem.is_latent && !problem.has_plain_scores();
  if (typical_rows(problem) > kWideRows && !is_only_choice) return "takes up to 32 query rows a KV head";
  return loading_refusal(problem, target);
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  return {.tile_rows = typical_rows(problem) <= kNarrowRows ? kNarrowRows : kWideRows,
          .key_block = kKeys,
          .workers = target.processors,
          .item_cost = 1,
          .split_cost = 2,
          .slack_percent = 4,
          .invariant_piece = problem.is_latent && !problem.is_sparse ? 512 : 256};
}

template <class S>
void run_shape(const core::AttentionProblem& problem, const core::PlanView& plan,
               const core::Partials& partials, const core::Target& target) {
  static_assert(S::kStages >= 2 && sizeof(Shared<S>) <= kSharedLimit);
  launch<few_rows_kernel<S>>({static_cast<unsigned>(plan.workers), kBlockThreads, sizeof(Shared<S>)}, target,
                             problem, plan, partials, is_quantised(problem));
}

template <DType kType, int kRows, size_t... kIndices>
auto runner_of(int sizes, std::index_sequence<kIndices...> /*unused*/) {
  return std::array{run_shape<Shape<kType, kRows, kAllSizes[kIndices]>>...}[sizes];
}

template <DType kType>
auto runner_of(int sizes, int rows) {
  constexpr auto kIndices = std::make_index_sequence<std::size(kAllSizes)>{};
  return rows == kNarrowRows ? runner_of<kType, kNarrowRows>(sizes, kIndices)
                             : runner_of<kType, kWideRows>(sizes, kIndices);
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  const auto runner = problem.q.type == DType::kBFloat16
                          ? runner_of<DType::kBFloat16>(sizes_of(problem), plan.tile_rows)
                          : runner_of<DType::kFloat16>(sizes_of(problem), plan.tile_rows);
  runner(problem, plan, partials, target);
}

}  // namespace

const core::AttentionKernel kFewRows{{"sm90/few_rows",
                                      "Up to 32 query rows a KV head: sparse and dense latent rows of 576 or "
                                      "512 in any format, and head sizes up to 256",
                                      DeviceKind::kCuda, 90, 90},
                                     refusal,
                                     tiling,
                                     nullptr,
                                     run};

}  // namespace foveal::cuda::sm90
