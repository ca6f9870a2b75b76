// Latent attention, sparse or dense, for tiles of 64 query rows.
//
// One warpgroup (the scorer) keeps the queries in registers, which leaves shared memory to four buffers of 48
// keys. Two more (the accumulators) each hold half of the 64 x 512 output, and refill a buffer as they finish
// with it.
//
//   tensor cores   | scores 1 | values 0 | scores 2 | values 1 | scores 3 |
//   scorer         |  issue   | softmax 1|  issue   | softmax 2|  issue   |
//   accumulators   | load 3   | expand 2 | load 4   | expand 3 | load 5   |
//
// A tile's queries travel through the same ring, in two buffers ahead of its keys, so they load under the
// previous tile's tail. That tile's output leaves through the second of them.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/key_blocks.cuh"
#include "cuda/sm90/tile_table.cuh"
#include "cuda/tile/barrier.cuh"
#include "cuda/tile/row_softmax.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90 {
namespace {

constexpr int kRows = 64;
constexpr int kKeys = 48;
constexpr int kStages = 4;
constexpr int kValueDim = 512;
constexpr int kHalfColumns = kValueDim / 2;
constexpr int kQueryRowsPerBuffer = kRows / 2;

// wgmma operands can't use the first 24 registers or the last 4. That leaves the scorer its queries' first
// 512 columns and the scores of 48 keys, and an accumulator its half of the output.
constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;

using Position = tile::RingPosition<kStages>;
using KeyBuffer = tile::Swizzled<kKeys>;

/// The weights replace the keys' last 64 columns, which are no part of the values.
constexpr int kWeightsPanel = kValueDim / tile::kPanelColumns;
constexpr int kBufferBytes = (kWeightsPanel + 1) * KeyBuffer::kPanelBytes;

/// Rows are found for so many buffers at once.
constexpr int kBatch = 4;

enum class Content : uint8_t { kKeys, kQueries, kEndOfRound, kNothing };

struct alignas(4) Flags {
  Content content = Content::kNothing;
  tile::Encoding encoding = tile::Encoding::k16Bit;
  bool is_last : 1 = false;  ///< Of its tile's blocks.
  bool is_on_edge : 1 = false;
  uint8_t tiles_done = 0;  ///< If not 0, the output of tile `tiles_done - 1` leaves through this buffer.
};

/// What a buffer holds.
struct alignas(16) Header {
  uint64_t present;  ///< Bit 8 w + 2 i + j says that row 16 i + 2 w + j, which loader warp w fills, is a key.
  int first_key;
  Flags flags;
};

constexpr int kPasses = kKeys / 16;
constexpr uint64_t kAllPresent = 0x3F3F3F3F3F3F3F3F;

template <int kKeyDim>
struct Shared {
  static constexpr bool kHasTail = kKeyDim > kValueDim;

  uint8_t buffers[kStages][kBufferBytes];
  uint8_t query_tail[kHasTail ? kRows * tile::kLineBytes : 16];
  float factors[kStages][kRows];  ///< What the output is multiplied by, before a block or at its end.
  Header headers[kStages + kBatch];
  tile::BarrierRing<kStages> keys_ready;
  tile::BarrierRing<kStages> weights_ready;
  TileTable<kHasTail ? 24 : 128> tiles;

  FOVEAL_DEVICE Header& header(Position position) { return headers[position.count % (kStages + kBatch)]; }
  FOVEAL_DEVICE Flags flags(Position position) {
    return core::bit_cast<Flags>(warp_uniform(*reinterpret_cast<const uint32_t*>(&header(position).flags)));
  }
  FOVEAL_DEVICE KeyBuffer keys(Position position) const {
    return {shared_address(buffers[position.stage()])};
  }
  FOVEAL_DEVICE tile::Chunked weights(Position position) const {
    return {keys(position).line(0, kWeightsPanel)};
  }
};

FOVEAL_DEVICE int first_row_of_warp() {
  return tile::kWarpRows * static_cast<int>(threadIdx.x / kWarpSize % 4);
}

template <DType kType, int kKeyDim>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials) {}

  FOVEAL_DEVICE void run() {
    float final_factors[2] = {0, 0};
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      Queries queries;
      take_queries(queries, final_factors);
      tile::RowSoftmax softmax;
      score_tile(tile, queries, softmax);
      tile::finish_rows(problem_, partials_, tile, tile.rows.begin + first_row_of_warp(), softmax,
                        final_factors);
    }
    shared().keys_ready.wait(position_, "keys_ready (end)");
    store_factors(position_, final_factors);
    release(position_);
    position_.advance();
  }

 private:
  static constexpr int kRegisterSteps = kValueDim / 16;
  static constexpr int kTailSteps = (kKeyDim - kValueDim) / 16;
  using Queries = uint32_t[kRegisterSteps][4];
  using Scores = float[kKeys / 2];

  static FOVEAL_DEVICE Shared<kKeyDim>& shared() { return dynamic_shared<Shared<kKeyDim>>(); }
  static FOVEAL_DEVICE tile::Swizzled<kRows> query_tail() { return {shared_address(shared().query_tail)}; }
  static FOVEAL_DEVICE void release(Position position) { shared().weights_ready[position].arrive_as_warp(); }

  static FOVEAL_DEVICE int own_row(const core::Tile& tile, int half) {
    return tile.rows.begin + first_row_of_warp() + tile::fragment_row(half);
  }

  static FOVEAL_DEVICE void store_factors(Position position, const float (&factors)[2]) {
    // Thread t of an accumulator holds the same rows as thread t of the scorer.
    if (lane_index() % 4 == 0) {
      reinterpret_cast<float2*>(shared().factors[position.stage()])[threadIdx.x / 4] = {factors[0],
                                                                                        factors[1]};
    }
  }

  FOVEAL_DEVICE void take_queries(Queries& queries, const float (&final_factors)[2]) {
    const bool in_second = warp_index() * tile::kWarpRows >= kQueryRowsPerBuffer;
    const auto move_to_second = [&] {
      release(position_);
      shared().keys_ready.wait(position_ + 1, "keys_ready (queries)");
    };
    shared().keys_ready.wait(position_, "keys_ready (queries)");
    if (in_second) move_to_second();
    const KeyBuffer source = shared().keys(position_ + in_second);
    const int first_row = warp_index() * tile::kWarpRows % kQueryRowsPerBuffer;
    const SharedAddress to_tail =
        query_tail().line(warp_index() * tile::kWarpRows, 0) - source.line(first_row, kWeightsPanel);
#pragma unroll
    for (int step = 0; step < kTailSteps; ++step) {
      const SharedAddress address = source.fragment(first_row, kRegisterSteps + step);
      uint32_t fragment[4];
      ptx::load_matrices(fragment, address);
      ptx::store_matrices(address + to_tail, fragment);
    }
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step)
      ptx::load_matrices(queries[step], source.fragment(first_row, step));
    if (!in_second) move_to_second();
    store_factors(position_ + 1, final_factors);
    release(position_ + 1);
    position_.advance(2);
    if constexpr (kTailSteps > 0) {
      ptx::fence_async_proxy();
      ptx::sync_threads(kScorers, kWarpgroupSize);
    }
  }

  FOVEAL_DEVICE void score_tile(const core::Tile& tile, const Queries& queries, tile::RowSoftmax& softmax) {
    const float scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
    // Weights are held back until the next scores are issued, so that their product runs under the next
    // softmax.
    bool holds_weights = false;
    const auto release_weights = [&] {
      if (holds_weights) release(position_ + -1);
      holds_weights = false;
    };
    for (bool is_last = false; !is_last; position_.advance()) {
      if (!__all_sync(kAllLanes, shared().keys_ready.is_complete(position_))) {
        release_weights();
        shared().keys_ready.wait(position_, "keys_ready");
      }
      const Header& header = shared().header(position_);
      if (__any_sync(kAllLanes, header.present != 0)) {
        Scores scores;
        issue_scores(scores, queries);
        release_weights();
        const bool needs_mask =
            __any_sync(kAllLanes, header.present != kAllPresent || header.flags.is_on_edge);
        is_last = __any_sync(kAllLanes, header.flags.is_last);
        ptx::wgmma_wait();
        ptx::pin(scores);
        if (needs_mask) mask(scores, tile, header);
        float rescale[2];
        softmax.update(scores, scale, rescale);
        store_factors(position_, rescale);
        store_weights(scores);
      } else {
        release_weights();
        is_last = __any_sync(kAllLanes, header.flags.is_last);
      }
      holds_weights = true;
    }
    release(position_ + -1);
  }

  FOVEAL_DEVICE void issue_scores(Scores& scores, const Queries& queries) const {
    const KeyBuffer keys = shared().keys(position_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step) {
      ptx::wgmma_from_registers<kType>(scores, queries[step], keys.column_step(step), step > 0);
    }
#pragma unroll
    for (int step = 0; step < kTailSteps; ++step) {
      ptx::wgmma<kType>(scores, query_tail().column_step(step), keys.column_step(kRegisterSteps + step));
    }
    ptx::wgmma_commit();
  }

  FOVEAL_DEVICE void mask(Scores& scores, const core::Tile& tile, const Header& header) const {
    const uint64_t present = header.present >> 8 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if ((present >> (i / 4 % 2 * 32 + i / 8 * 2 + i % 2) & 1) == 0) scores[i] = -core::kInfinity;
    }
    if (!header.flags.is_on_edge) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tile::mask_row(scores, half, header.first_key, tile::visible_keys(problem_, tile, own_row(tile, half)));
    }
  }

  FOVEAL_DEVICE void store_weights(const Scores& weights) const {
    if constexpr (kTailSteps > 0)
      ptx::sync_threads(kScorers, kWarpgroupSize);  // All have read the keys' tail.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t fragment[4];
      tile::pack_fragment<kType>(fragment, weights, step);
      ptx::store_matrices(shared().weights(position_).fragment(first_row_of_warp(), step), fragment);
    }
    ptx::fence_async_proxy();
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  Position position_;
};

/// Fills the ring with a round's tiles: two buffers of queries, then the keys; at the end, one empty buffer.
/// Finding a row takes a long chain of instructions, so each lane finds one for a batch of buffers: eight
/// lanes a buffer, of which six have a row.
template <DType kType, int kKeyDim, bool kQuantised>
class Loader {
 public:
  FOVEAL_DEVICE explicit Loader(const core::AttentionProblem& problem) : problem_(problem) {}

  /// Before the barrier that precedes `load(position)`.
  FOVEAL_DEVICE void prepare(Position position) {
    if (next_in_batch_ < batch_size_) return;
    const Batch batch = key_ == kQueriesNext ? find_queries(position) : find_keys(position);
    if (batch.next_key != kQueriesNext) fetch_entry(batch.next_key);
    // Taken from one lane, all of the cursor can stay in uniform registers.
    next_in_batch_ = 0;
    batch_size_ = warp_uniform(batch.size);
    key_ = warp_uniform(batch.next_key);
    tile_ += key_ == kQueriesNext ? 1 : 0;
  }

  FOVEAL_DEVICE void load(Position position) {
    const Flags flags = shared().flags(position);
    const int finder = 8 * next_in_batch_++ + lane_index() / 16;
    if (kQuantised && flags.encoding != tile::Encoding::k16Bit) {
      tile::visit_quantised<kKeyDim>(flags.encoding, [&]<tile::Encoding kEncoding>() {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          source_.copy_quantised<kEncoding>(rows(position, pass), finder + 2 * pass, kKeyDim);
        }
      });
    } else if (flags.content <= Content::kQueries) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (16 * pass >= kQueryRowsPerBuffer && flags.content == Content::kQueries) break;
        source_.copy(rows(position, pass), finder + 2 * pass, kKeyDim);
      }
    }
    if constexpr (kQuantised) {
      ptx::commit_copies();
    } else if (flags.content != Content::kNothing) {
      shared().keys_ready[position].arrive_after_copies();
      shared().keys_ready[position].arrive_as_warp();
    }
  }

  /// Makes ready the last but one buffer that was loaded.
  static FOVEAL_DEVICE void expand(Position position) {
    const Flags flags = shared().flags(position);
    if (flags.content == Content::kNothing) return;
    ptx::wait_for_copies<1>();
    __syncwarp();
    if (flags.encoding != tile::Encoding::k16Bit) {
      tile::visit_quantised<kKeyDim>(flags.encoding, [&]<tile::Encoding kEncoding>() {
        const RowLoader first = rows(position, 0);
#pragma unroll 1
        for (int pass = 0; pass < kPasses; ++pass) first.below(16 * pass).template expand<kEncoding, 4>();
      });
    }
    ptx::fence_async_proxy();
    shared().keys_ready[position].arrive_as_warp();
  }

 private:
  using RowLoader = tile::RowLoader<kType, kKeys, kKeyDim>;
  static constexpr int kQueriesNext = -1;

  struct Batch {
    int size;
    int next_key;
  };

  static FOVEAL_DEVICE Shared<kKeyDim>& shared() { return dynamic_shared<Shared<kKeyDim>>(); }
  static FOVEAL_DEVICE int thread() { return thread_index() - kWarpgroupSize; }
  static FOVEAL_DEVICE int own_buffer() { return lane_index() / 8; }
  static FOVEAL_DEVICE int own_row() {
    return lane_index() % 8 / 2 * 16 + thread() / kWarpSize * 2 + lane_index() % 2;
  }
  static FOVEAL_DEVICE int own_key() { return own_buffer() * kKeys + own_row(); }
  static FOVEAL_DEVICE bool finds_one_of(core::Range keys) {
    return own_row() < kKeys && own_key() < keys.size();
  }

  static FOVEAL_DEVICE RowLoader rows(Position position, int pass) {
    return RowLoader(shared().keys(position), 2 * warp_index() - kLoaderWarps + lane_index() / 16)
        .below(16 * pass);
  }

  FOVEAL_DEVICE Batch find_queries(Position position) {
    const int tiles_left = shared().tiles.size() - tile_;
    if (thread() < kBatch) {
      Flags flags;
      if (tiles_left > 0) flags.content = Content::kQueries;
      if (tiles_left == 0 && thread() == 0) flags.content = Content::kEndOfRound;
      if (thread() == (tiles_left > 0 ? 1 : 0)) flags.tiles_done = static_cast<uint8_t>(tile_);
      shared().header(position + thread()) = {0, 0, flags};
    }
    if (tiles_left <= 0) return {kBatch, kQueriesNext};
    const core::Tile& tile = shared().tiles[tile_];
    source_ = query_source(problem_, tile, own_buffer() * kQueryRowsPerBuffer + own_row());
    return {kRows / kQueryRowsPerBuffer, tile.keys.begin};
  }

  FOVEAL_DEVICE void fetch_entry(int key) {
    const core::Tile& tile = shared().tiles[tile_];
    if (finds_one_of(block_at<kBatch * kKeys>(tile, key)))
      entry_ = problem_.fetch_entry(tile.request, key + own_key());
  }

  FOVEAL_DEVICE Batch find_keys(Position position) {
    const core::Tile& tile = shared().tiles[tile_];
    const core::Range keys = block_at<kBatch * kKeys>(tile, key_);
    const core::KvCache& cache = cache_of(problem_, tile, key_);
    source_ = {cache,
               finds_one_of(keys) ? problem_.place(tile.request, key_ + own_key(), entry_) : core::Place{},
               tile.kv_head};

    const unsigned present = __ballot_sync(kAllLanes, source_.exists());
    if (lane_index() < kBatch) {
      Header& header = shared().header(position + lane_index());
      reinterpret_cast<uint8_t*>(&header.present)[thread() / kWarpSize] = present >> 8 * lane_index();
      if (thread() < kBatch) {
        const core::Range block = keys.intersect({key_ + thread() * kKeys, key_ + (thread() + 1) * kKeys});
        header.first_key = block.begin;
        header.flags = {Content::kKeys, tile::encoding_of(cache), block.end == tile.keys.end,
                        is_on_edge(problem_, tile, block)};
      }
    }
    return {max(core::ceil_div(keys.size(), kKeys), 1), keys.end == tile.keys.end ? kQueriesNext : keys.end};
  }

  const core::AttentionProblem& problem_;
  int tile_ = 0;  ///< With `key_`, where the next batch starts.
  int key_ = kQueriesNext;
  core::IndexEntry entry_;  ///< Of this lane's key in the next batch.
  RowSource source_;        ///< This lane's row in the present batch.
  int batch_size_ = 0;
  int next_in_batch_ = 0;
};

template <DType kType, int kKeyDim, bool kQuantised>
class Accumulator {
 public:
  FOVEAL_DEVICE Accumulator(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials), half_(warpgroup_index() - 1) {}

  FOVEAL_DEVICE void run() {
    Loader<kType, kKeyDim, kQuantised> loader(problem_);
    Sums sums = {};
    position_.advance(-kStages);
    // The first lap only fills the ring.
    for (int unfilled = kStages;; position_.advance(), unfilled = max(unfilled - 1, 0)) {
      if (unfilled == 0) shared().weights_ready.wait(position_, "weights_ready");
      const auto work_ahead = [&] {
        if (kQuantised && unfilled <= 2) loader.expand(position_ + 2);
        loader.prepare(position_ + kStages);
      };
      if (unfilled == 0 && __any_sync(kAllLanes, shared().header(position_).present != 0)) {
        rescale(sums);
        issue_values(sums);
        work_ahead();
        ptx::wgmma_wait();
        ptx::pin(sums);
      } else {
        work_ahead();
        if (unfilled == 0) {
          const int tiles_done = shared().flags(position_).tiles_done;
          if (tiles_done != 0) finish(shared().tiles[tiles_done - 1], sums);
          if (shared().flags(position_).content == Content::kEndOfRound) break;
        }
      }
      ptx::sync_threads(kLoaders, kLoaderThreads);
      loader.load(position_ + kStages);
    }
    position_.advance();
  }

 private:
  using Sums = float[kHalfColumns / 2];

  static FOVEAL_DEVICE Shared<kKeyDim>& shared() { return dynamic_shared<Shared<kKeyDim>>(); }

  FOVEAL_DEVICE float2 own_factors() const {
    return reinterpret_cast<const float2*>(
        shared().factors[position_.stage()])[threadIdx.x % kWarpgroupSize / 4];
  }

  FOVEAL_DEVICE void rescale(Sums& sums) const {
    const float2 factors = own_factors();
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1))
      tile::scale_rows(sums, {factors.x, factors.y});
  }

  FOVEAL_DEVICE void issue_values(Sums& sums) const {
    const KeyBuffer values = shared().keys(position_).from_panel(half_ * kHalfColumns / tile::kPanelColumns);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma<kType, ptx::Major::kK, ptx::Major::kMN>(sums, shared().weights(position_).column_step(step),
                                                         values.row_step(step));
    }
    ptx::wgmma_commit();
  }

  FOVEAL_DEVICE void finish(const core::Tile& tile, Sums& sums) const {
    const float2 factors = own_factors();
    tile::scale_rows(sums, {factors.x, factors.y});
    ptx::pin(sums);
    const SharedAddress staging =
        shared().keys(position_).base + threadIdx.x / kWarpSize * tile::kStoreStagingBytes;
    tile::store_rows<kType>(problem_, partials_, tile, tile.rows.begin + first_row_of_warp(),
                            half_ * kHalfColumns, sums, staging);
    ptx::pin(sums);
    tile::fill(sums, 0);
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  int half_;
  Position position_;
};

template <DType kType, int kKeyDim, bool kQuantised>
__global__ __launch_bounds__(kBlockThreads,
                             1) void latent_kernel(const __grid_constant__ core::AttentionProblem problem,
                                                   const __grid_constant__ core::PlanView plan,
                                                   const __grid_constant__ core::Partials partials) {
  auto& shared = dynamic_shared<Shared<kKeyDim>>();
  if (threadIdx.x == 0) {
    shared.keys_ready.init(kLoaderWarps + (kQuantised ? 0 : kLoaderThreads));
    shared.weights_ready.init(kWarpgroupSize / kWarpSize);
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warpgroup_index() == 0) {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<kType, kKeyDim> scorer(problem, partials);
    shared.tiles.template for_each_round<false>(problem, plan, [&] { scorer.run(); });
  } else {
    ptx::shrink_registers<kAccumulatorRegisters>();
    Accumulator<kType, kKeyDim, kQuantised> accumulator(problem, partials);
    shared.tiles.template for_each_round<true>(problem, plan, [&] { accumulator.run(); });
  }
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (!problem.is_latent || (problem.key_dim != 576 && problem.key_dim != 512) ||
      problem.value_dim > kValueDim) {
    return "takes latent rows of 576 or 512, with values up to 512";
  }
  if (!problem.has_plain_scores()) return "takes no soft cap, ALiBi, dropout or scale below 0";
  return loading_refusal(problem, target);
}

core::Tiling tiling(const core::AttentionProblem& /*problem*/, const core::Target& target) {
  return {.tile_rows = kRows,
          .key_block = kKeys,
          .workers = target.processors,
          .item_cost = 2,
          .split_cost = 8,
          .least_piece = 2,
          .invariant_piece = 4096};
}

template <DType kType, int kKeyDim>
void run_as(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
            const core::Target& target) {
  static_assert(sizeof(Shared<kKeyDim>) <= kSharedLimit);
  const LaunchShape shape{static_cast<unsigned>(plan.workers), kBlockThreads, sizeof(Shared<kKeyDim>)};
  if (is_quantised(problem)) {
    launch<latent_kernel<kType, kKeyDim, true>>(shape, target, problem, plan, partials);
  } else {
    launch<latent_kernel<kType, kKeyDim, false>>(shape, target, problem, plan, partials);
  }
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  const bool is_bf16 = problem.q.type == DType::kBFloat16;
  if (problem.key_dim == 576) {
    (is_bf16 ? run_as<DType::kBFloat16, 576> : run_as<DType::kFloat16, 576>)(problem, plan, partials, target);
  } else {
    (is_bf16 ? run_as<DType::kBFloat16, 512> : run_as<DType::kFloat16, 512>)(problem, plan, partials, target);
  }
}

}  // namespace

const core::AttentionKernel kLatent{
    {"sm90/latent",
     "Sparse and dense latent attention: rows of 576 or 512 in any format, 64 query rows a tile",
     DeviceKind::kCuda, 90, 90},
    refusal,
    tiling,
    nullptr,
    run};

}  // namespace foveal::cuda::sm90
