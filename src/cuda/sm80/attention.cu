// Fits the portable attention kernel to a call and a card.
#include <algorithm>
#include <bit>
#include <iterator>

#include "cuda/backend.h"
#include "cuda/sm80/attention_layout.cuh"
#include "cuda/tile/weight_range.cuh"

namespace foveal::cuda::sm80 {
namespace {

/// Each block costs its multiprocessor this much shared memory on top of its own.
constexpr int kReservedBytes = 1024;
constexpr int kMostTileRows = 128;

int wanted_rows(const core::AttentionProblem& problem) {
  return std::clamp(problem.usual_rows, 1, kMostTileRows);
}

Source describe(const core::KvCache& cache, const Shape& shape, DType type) {
  const bool has_loader =
      cache.is_packed() ? shape.width == kPackedWidth : cache.is_e4m3() || cache.type == type;
  const bool is_copied = has_loader && tile::is_loadable(cache);
  return {is_copied, is_copied ? tile::encoding_of(cache) : tile::Encoding::k16Bit, cache};
}

/// Sets the offsets in shared memory, and returns whether `blocks` such blocks fit a multiprocessor.
bool arrange(AttentionLayout& layout, int blocks, const core::Target& target) {
  const Shape& shape = kShapes[layout.shape];
  layout.blocks_per_processor = blocks;
  layout.table_offset = kControlBytes + layout.buffers * shape.buffer_bytes();
  layout.queries_offset = layout.table_offset + layout.warps * kWarpSize * kTableEntryBytes;
  layout.exchange_offset = layout.queries_offset + layout.warps * shape.query_bytes();
  layout.shared_bytes = layout.exchange_offset + layout.warps * shape.exchange_bytes();
  return blocks * (layout.shared_bytes + kReservedBytes) <= target.shared_bytes + kReservedBytes;
}

int choose_shape(const core::AttentionProblem& problem, int rows, const core::Target& target) {
  const auto holds = [&](const Shape& shape) {
    return problem.key_dim <= shape.width && problem.value_dim <= shape.value_width;
  };
  const Shape* const shape = std::find_if(std::begin(kShapes), std::end(kShapes) - 1, holds);
  const auto index = static_cast<int>(shape - kShapes);
  const bool has_twin = shape + 1 != std::end(kShapes) && shape[1].width == shape->width;
  if (!has_twin || rows < shape[1].least_rows || (problem.mask.has_biases() && !shape[1].takes_biases()))
    return index;
  AttentionLayout twin{.shape = index + 1, .warps = shape[1].most_warps, .buffers = 2};
  return arrange(twin, 1, target) ? index + 1 : index;
}

/// Shared memory goes first to taller tiles, then to more blocks, then to more buffers.
AttentionLayout lay_out(const core::AttentionProblem& problem, const core::Target& target) {
  const int rows = wanted_rows(problem);
  AttentionLayout layout{.shape = choose_shape(problem, rows, target), .buffers = 2};
  const Shape& shape = kShapes[layout.shape];
  // The table of row addresses, with an entry a thread, must hold a block of keys.
  const int least_warps = std::max(shape.column_warps, shape.key_block / kWarpSize);
  const auto row_warps = static_cast<int>(std::bit_ceil<unsigned>(core::ceil_div(rows, shape.warp_rows())));
  layout.warps = std::clamp(row_warps * shape.column_warps, least_warps, shape.most_warps);
  while (layout.warps > least_warps && !arrange(layout, 1, target)) layout.warps /= 2;
  int blocks = kMostWarps / layout.warps;
  while (blocks > 1 && !arrange(layout, blocks, target)) --blocks;
  layout.buffers = kMostBuffers;
  while (!arrange(layout, blocks, target) && layout.buffers > 2) --layout.buffers;

  layout.sources[Source::kKeys] = describe(problem.k, shape, problem.q.type);
  layout.sources[Source::kValues] = describe(problem.v, shape, problem.q.type);
  layout.sources[Source::kExtra] = describe(problem.extra, shape, problem.q.type);
  const auto is_plain = [](const Source& source) {
    return source.is_copied && source.encoding == tile::Encoding::k16Bit;
  };
  layout.has_plain_windows = is_scaled_late(problem) && is_plain(layout.sources[Source::kKeys]) &&
                             is_plain(layout.sources[Source::kValues]) &&
                             (problem.extra_lists.count == 0 || is_plain(layout.sources[Source::kExtra]));
  layout.is_contiguous = !problem.is_sparse && !problem.batch.page_table.present();
  return layout;
}

const char* refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (lay_out(problem, target).shared_bytes > target.shared_bytes)
    return "it needs more shared memory at this head size";
  return nullptr;
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const AttentionLayout layout = lay_out(problem, target);
  const Shape& shape = kShapes[layout.shape];
  const int tile_rows = layout.warps / shape.column_warps * shape.warp_rows();
  const bool is_bound_by_memory = wanted_rows(problem) <= 32;
  return {.tile_rows = tile_rows,
          .key_block = core::kListAlignment,
          .workers = target.processors * layout.blocks_per_processor,
          .item_cost = 1,
          .split_cost = is_bound_by_memory ? 1 : 4,
          .slack_percent = is_bound_by_memory ? 10 : 0,
          .least_piece = 2,
          .invariant_piece = problem.is_sparse ? 2048 : 1024,
          .longest_sum = tile::longest_sum(problem.q.type, shape.key_block),
          // A token's KV heads usually adjoin, so decoding reads them at the same time.
          .schedule = is_bound_by_memory ? Schedule::kPerHead : Schedule::kPersistent,
          .takes_even_deals = true};
}

/// Its products, not its loads, bound a group's tiles. Measured on an H200, for one tile of 64 rows.
float shared_key_cost(const core::AttentionProblem& problem, const core::Target& target) {
  const int tiles = core::ceil_div(problem.usual_rows, tiling(problem, target).tile_rows);
  return static_cast<float>(tiles) * (!problem.k.is_wide() ? 1.8F : problem.heads <= 16 ? 2.9F : 2.4F);
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* /*scratch*/, const core::Target& target) {
  const auto launch = problem.q.type == DType::kBFloat16 ? launch_attention<DType::kBFloat16>
                                                         : launch_attention<DType::kFloat16>;
  launch(problem, plan, partials, lay_out(problem, target), target);
}

}  // namespace

const core::AttentionKernel kAttention{
    {"sm80/attention", "every attention call in bf16 or fp16", DeviceKind::kCuda, 80, core::kMaxInt},
    core::Feature::k16BitQueries | core::Feature::kWideCache | core::Feature::kE4m3Cache |
        core::kPlannedFeatures | core::Feature::kSeparateValues | core::Feature::kLatent | core::kAllFormats |
        core::kListFeatures | core::kScoreFeatures | core::kMaskFeatures | core::Feature::kSharedLists,
    refusal,
    tiling,
    nullptr,
    run,
    shared_key_cost,
    core::kFewKeys + 1};

}  // namespace foveal::cuda::sm80
