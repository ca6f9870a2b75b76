// Joins the pieces of split tiles.
//
// Pieces are summed in groups of eight, and the groups are folded in order. A warp does all of that for 128
// columns of a row (a span), or for all its spans. Where that would leave most of a block's warps waiting,
// they take a group each. All ways give the same bits.
#include "core/plan.h"
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

constexpr int kWarps = 12;
constexpr int kBlocksPerProcessor = 2;
// Two blocks at once leave a thread 80 registers, with which sm_89 spills.
#if __CUDA_ARCH__ >= 900
constexpr int kLeastResidentBlocks = kBlocksPerProcessor;
#else
[[maybe_unused]] constexpr int kLeastResidentBlocks = 1;
#endif
constexpr int kGroupPieces = 8;
constexpr int kSpanColumns = 4 * kWarpSize;

struct SharedMemory {
  float4 states[kWarps];
  float4 values[kWarps][kWarpSize];
  bool is_shared[kWarps];
};

/// Four columns of a weighted sum.
struct Sum {
  core::SoftmaxState state;
  float4 values = {0, 0, 0, 0};

  FOVEAL_DEVICE void add(float4 more, float weight) {
    values = {fmaf(more.x, weight, values.x), fmaf(more.y, weight, values.y), fmaf(more.z, weight, values.z),
              fmaf(more.w, weight, values.w)};
  }

  FOVEAL_DEVICE void scale(float factor) {
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  FOVEAL_DEVICE void fold(const Sum& other) {
    const float own_max = state.max;
    state.merge(other.state);
    scale(core::rescale_factor(own_max, state.max));
    add(other.values, core::rescale_factor(other.state.max, state.max));
  }
};

/// What one lane merges, and where the result goes. None of it waits for the attention kernel.
struct Span {
  int pieces = 0;
  int piece_rows;  ///< From one piece's partial row to the next one's.
  int column;
  const core::SoftmaxState* states;  ///< The first piece's, like `values`.
  const float* values;
  core::QueryRow row;
  core::RowEnding ending;
  uint8_t* target;

  Span() = default;

  /// `index` counts the item's rows.
  FOVEAL_DEVICE Span(const core::AttentionProblem& problem, const core::Partials& partials,
                     const core::MergeItem& item, int index, int column)
      : piece_rows(item.rows.size()),
        column(column),
        states(partials.states + item.partial_row + index),
        values(partials.row(item.partial_row + index) + column) {
    const core::Request request = problem.request(item.request);
    row = problem.query_row(request, item.kv_head, item.rows.begin + index);
    ending = problem.ending(request.index, item.kv_head, row.head);
    target = problem.out.row(row.token, row.head) + 2 * column;
    pieces = (index < piece_rows) & (row.query < request.queries) ? item.pieces : 0;
  }

  /// The same row, from the next 128 columns on.
  FOVEAL_DEVICE void move_right() {
    column += kSpanColumns;
    values += kSpanColumns;
    target += 2 * kSpanColumns;
  }

  FOVEAL_DEVICE int groups() const { return core::ceil_div(pieces, kGroupPieces); }

  FOVEAL_DEVICE bool has_values(const core::Partials& partials, int piece) const {
    return (piece < pieces) & (column < partials.stride);
  }
  FOVEAL_DEVICE const float4& values_of(const core::Partials& partials, int piece) const {
    return *reinterpret_cast<const float4*>(values + piece * (piece_rows * partials.stride));
  }
};

/// A lane takes one line of one piece.
FOVEAL_DEVICE void prefetch_group(const core::Partials& partials, const Span& span, int group) {
  const int piece = group * kGroupPieces + lane_index() % kGroupPieces;
  if (span.has_values(partials, piece)) ptx::prefetch_to_l2(&span.values_of(partials, piece));
}

FOVEAL_DEVICE Sum sum_group(const core::Partials& partials, const Span& span, int group) {
  const int first = group * kGroupPieces;
  const int own_piece = first + lane_index() % kGroupPieces;
  core::SoftmaxState own;
  if (own_piece < span.pieces) {
    // Copied as a struct, it is read a byte at a time.
    const float4 state = *reinterpret_cast<const float4*>(span.states + own_piece * span.piece_rows);
    own = {state.x, state.y, state.z};
  }
  float4 values[kGroupPieces] = {};
#pragma unroll
  for (int i = 0; i < kGroupPieces; ++i) {
    if (span.has_values(partials, first + i)) values[i] = span.values_of(partials, first + i);
  }

  Sum sum{own};
#pragma unroll
  for (int distance = 1; distance < kGroupPieces; distance *= 2) {
    sum.state.max = fmaxf(sum.state.max, __shfl_xor_sync(kAllLanes, sum.state.max, distance));
    sum.state.peak = fmaxf(sum.state.peak, __shfl_xor_sync(kAllLanes, sum.state.peak, distance));
  }
  const float own_weight = core::rescale_factor(own.max, sum.state.max);
  sum.state.sum = 0;
#pragma unroll
  for (int i = 0; i < kGroupPieces; ++i) {
    const float weight = __shfl_sync(kAllLanes, own_weight, i);
    sum.state.sum = fmaf(__shfl_sync(kAllLanes, own.sum, i), weight, sum.state.sum);
    sum.add(values[i], weight);
  }
  return sum;
}

template <DType kType>
FOVEAL_DEVICE void store_columns(uint8_t* target, float4 values, int count) {
  const uint2 pairs{ptx::pack<kType>(values.x, values.y), ptx::pack<kType>(values.z, values.w)};
  if (count >= 4 && reinterpret_cast<uintptr_t>(target) % sizeof(pairs) == 0) {
    *reinterpret_cast<uint2*>(target) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) reinterpret_cast<uint16_t*>(target)[i] = (i < 2 ? pairs.x : pairs.y) >> 16 * (i % 2);
  }
}

FOVEAL_DEVICE void finish(const core::AttentionProblem& problem, const Span& span, Sum sum) {
  const core::RowResult result = span.ending.finish(sum.state);
  sum.scale(result.factor);
  if (problem.out.type == DType::kBFloat16) {
    store_columns<DType::kBFloat16>(span.target, sum.values, problem.value_dim - span.column);
  } else {
    store_columns<DType::kFloat16>(span.target, sum.values, problem.value_dim - span.column);
  }
  if (span.column == 0) problem.store_statistics(span.row, result);
}

/// How the spans of all split tiles are numbered.
struct SpanGrid {
  core::Divisor per_row;
  core::Divisor rows_per_item;

  FOVEAL_HD int64_t count(int items) const {
    return int64_t{items} * rows_per_item.value() * per_row.value();
  }

  FOVEAL_DEVICE Span at(const core::AttentionProblem& problem, const core::PlanView& plan,
                        const core::Partials& partials, int index) const {
    const int row = per_row.quotient(index);
    return {problem, partials, plan.merges[rows_per_item.quotient(row)], rows_per_item.remainder(row),
            per_row.remainder(index) * kSpanColumns + 4 * lane_index()};
  }
};

FOVEAL_DEVICE void merge_as_warp(const core::AttentionProblem& problem, const core::Partials& partials,
                                 const Span& span) {
  prefetch_group(partials, span, 1);
  Sum total = sum_group(partials, span, 0);
  for (int group = 1; group < span.groups(); ++group) {
    prefetch_group(partials, span, group + 1);
    total.fold(sum_group(partials, span, group));
  }
  finish(problem, span, total);
}

FOVEAL_DEVICE void merge_as_block(const core::AttentionProblem& problem, const core::Partials& partials,
                                  const Span& span) {
  auto& states = dynamic_shared<SharedMemory>().states;
  auto& values = dynamic_shared<SharedMemory>().values;
  const int warp = warp_index();
  const auto shared_sum = [&](int i) {
    return Sum{{states[i].x, states[i].y, states[i].z}, values[i][lane_index()]};
  };
  Sum total;
  for (int first = 0; first < span.groups(); first += kWarps) {
    const int groups = min(kWarps, span.groups() - first);
    if (warp < groups) {
      const Sum sum = sum_group(partials, span, first + warp);
      if (lane_index() == 0) states[warp] = {sum.state.max, sum.state.sum, sum.state.peak, 0};
      values[warp][lane_index()] = sum.values;
    }
    __syncthreads();
    if (warp == 0) {
      if (first == 0) total = shared_sum(0);
#pragma unroll 4
      for (int i = first == 0 ? 1 : 0; i < groups; ++i) total.fold(shared_sum(i));
    }
    __syncthreads();
  }
  if (warp == 0) finish(problem, span, total);
}

FOVEAL_DEVICE void merge_run(const core::AttentionProblem& problem, const core::Partials& partials, Span span,
                             int spans) {
  Span ahead = span;
  for (int i = 1; i < spans; ++i) {
    ahead.move_right();
    prefetch_group(partials, ahead, 0);
  }
#pragma unroll 1
  for (int i = 0; i < spans; ++i, span.move_right()) merge_as_warp(problem, partials, span);
}

__global__ __launch_bounds__(kWarps* kWarpSize, kLeastResidentBlocks) void merge_partials_kernel(
    const __grid_constant__ core::AttentionProblem problem, const core::PlanView plan,
    const core::Partials partials, const SpanGrid grid) {
  // The attention kernel has waited for the plan and the inputs, so they may be read while that kernel still
  // runs.
  const auto all_spans = static_cast<unsigned>(grid.count(min(*plan.merge_count, plan.merge_capacity)));
  // Finding a span's pieces takes as long as reading them, so with rows enough a warp takes a row's whole
  // run.
  const bool takes_rows = grid.per_row.quotient(static_cast<int>(all_spans)) >= kWarps * gridDim.x / 2;
  const int run = takes_rows ? grid.per_row.value() : 1;
  const unsigned spans = takes_rows ? grid.per_row.quotient(static_cast<int>(all_spans)) : all_spans;
  // Neighbouring spans are equally long, so they go to different blocks.
  const auto span_of = [&](unsigned first, int warp) {
    const unsigned index = first + warp * gridDim.x;
    return index < spans ? grid.at(problem, plan, partials, static_cast<int>(index) * run) : Span{};
  };
  const bool is_one_each = spans <= gridDim.x;
  const int own_warp = is_one_each ? 0 : warp_index();
  Span span = span_of(blockIdx.x, own_warp);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (is_one_each) {
    if (span.pieces > 0) merge_as_block(problem, partials, span);
    return;
  }

  auto& is_shared = dynamic_shared<SharedMemory>().is_shared;
  for (unsigned first = blockIdx.x; first < spans; first += kWarps * gridDim.x) {
    const int groups = span.groups();
    const int busy_warps = __syncthreads_count(groups > 1) / kWarpSize;
    const bool shares = groups > 2 * max(busy_warps, 1);
    if (lane_index() == 0) is_shared[own_warp] = shares;
    if (groups > 0 && !shares) merge_run(problem, partials, span, run);
    if (busy_warps > 0) {
      __syncthreads();
#pragma unroll 1
      for (int warp = 0; warp < kWarps; ++warp) {
        if (!is_shared[warp]) continue;
        span = span_of(first, warp);
#pragma unroll 1
        for (int i = 0; i < run; ++i, span.move_right()) merge_as_block(problem, partials, span);
      }
    }
    span = span_of(first + kWarps * gridDim.x, own_warp);
  }
}

}  // namespace

void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target) {
  const int64_t most_queries = problem.batch.is_ragged() ? problem.batch.tokens : problem.batch.queries;
  const SpanGrid grid{
      core::Divisor(core::ceil_div(problem.value_dim, kSpanColumns)),
      core::Divisor(core::clamp_to_int(most_queries * problem.group.value(), 1, plan.tile_rows))};
  const int blocks =
      core::clamp_to_int(grid.count(plan.merge_capacity), 1, kBlocksPerProcessor * target.processors);
  launch<merge_partials_kernel>({static_cast<unsigned>(blocks), kWarps * kWarpSize, sizeof(SharedMemory)},
                                target, problem, plan, partials, grid);
}

}  // namespace foveal::cuda
