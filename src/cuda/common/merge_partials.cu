// Joins the pieces of split tiles.
//
// Pieces are summed in groups of eight, and the groups are folded in order. A warp does all of that for 128
// columns of a row (a span), or for all its spans. Where that would leave most of a block's warps waiting,
// they take a group each. All ways give the same bits.
//
// Even cuts are folded one by one instead, as a worker that took them all would fold them.
#include "core/plan.h"
#include "cuda/common/plan.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/four_columns.cuh"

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

/// Four columns of a weighted sum.
struct Sum {
  core::SoftmaxState state;
  float4 values = {0, 0, 0, 0};

  FOVEAL_DEVICE void add(float4 more, float weight) {
    values = {fmaf(more.x, weight, values.x), fmaf(more.y, weight, values.y), fmaf(more.z, weight, values.z),
              fmaf(more.w, weight, values.w)};
  }

  FOVEAL_DEVICE void fold(const Sum& other) {
    values = tile::join(state.merge(other.state), values, other.values);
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
  FOVEAL_DEVICE Span(const core::AttentionProblem& problem, const core::PlanView& plan,
                     const core::Partials& partials, const core::MergeItem& item, int index, int column)
      : piece_rows(item.rows.size()),
        column(column),
        states(partials.states + item.partial_row + index),
        values(partials.row(item.partial_row + index) + column) {
    const core::Request request = problem.request(item.request);
    row = problem.query_row(request, item.kv_head, item.rows.begin + index);
    ending = problem.ending(request, item.kv_head, row);
    target = problem.out.row(row.token, row.head) + 2 * column;
    pieces = (index < piece_rows) & plan.fits(problem, item.request, request) ? item.pieces : 0;
  }

  FOVEAL_DEVICE void move_right(int columns = kSpanColumns) {
    column += columns;
    values += columns;
    target += 2 * columns;
  }

  FOVEAL_DEVICE int groups() const { return core::ceil_div(pieces, kGroupPieces); }

  FOVEAL_DEVICE bool has_values(const core::Partials& partials, int piece) const {
    return (piece < pieces) & (column < partials.stride);
  }
  FOVEAL_DEVICE const float4& values_of(const core::Partials& partials, int piece) const {
    return *reinterpret_cast<const float4*>(values + piece * (piece_rows * partials.stride));
  }
};

struct SpanGrid;

/// What a warp is repairing. In registers it would spill.
struct Repair {
  const core::PlanView* plan;
  const SpanGrid* grid;
  int run;  ///< The block has taken every `gridDim.x`th run of so many spans.
  core::Request request;
  int kv_head;
  int row;
  core::Range columns;
  unsigned span;  ///< The next one.
};

struct SharedMemory {
  float4 states[kWarps];
  float4 values[kWarps][kWarpSize];
  Span shared_spans[kWarps];  ///< As each warp's first lane has them; without pieces if it needs no help.
  bool needs_repair;
  Repair repairs[kWarps];
};

/// A lane takes one line of one piece.
FOVEAL_DEVICE void prefetch_group(const core::Partials& partials, const Span& span, int group) {
  const int piece = group * kGroupPieces + lane_index() % kGroupPieces;
  if (span.has_values(partials, piece)) ptx::prefetch_to_l2(&span.values_of(partials, piece));
}

FOVEAL_DEVICE core::SoftmaxState state_of(const Span& span, int piece) {
  if (piece >= span.pieces) return {};
  // Copied as a struct, it is read a byte at a time.
  const float4 state = *reinterpret_cast<const float4*>(span.states + piece * span.piece_rows);
  return {state.x, state.y, state.z};
}

FOVEAL_DEVICE Sum sum_group(const core::Partials& partials, const Span& span, int group) {
  const int first = group * kGroupPieces;
  const core::SoftmaxState own = state_of(span, first + lane_index() % kGroupPieces);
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

FOVEAL_DEVICE void finish(const core::AttentionProblem& problem, const Span& span, const Sum& sum) {
  const core::RowResult result = span.ending.finish(tile::distrust_if_huge(sum.state));
  const int count = problem.value_dim - span.column;
  const bool needs_repair =
      problem.out.type == DType::kBFloat16
          ? tile::store_columns<DType::kBFloat16>(span.target, sum.values, result.factor, count)
          : tile::store_columns<DType::kFloat16>(span.target, sum.values, result.factor, count);
  if (span.column == 0) problem.store_statistics(span.row, result);
  if (needs_repair) dynamic_shared<SharedMemory>().needs_repair = true;
}

/// How the spans of all split tiles are numbered.
struct SpanGrid {
  core::Divisor per_row;

  /// Among thin and wide tiles, often only the thin ones are split.
  static FOVEAL_DEVICE unsigned rows_per_item(const core::PlanView& plan) {
    return plan.is_even() ? min(plan.deal.rows, plan.tile_rows) : plan.header->merge_rows;
  }

  FOVEAL_DEVICE unsigned count(const core::PlanView& plan) const {
    return plan.merge_count() * rows_per_item(plan) * per_row.value();
  }

  FOVEAL_DEVICE Span at(const core::AttentionProblem& problem, const core::PlanView& plan,
                        const core::Partials& partials, int index) const {
    const unsigned row = per_row.quotient(index);
    const unsigned rows = rows_per_item(plan);
    return {problem,
            plan,
            partials,
            plan.merge(static_cast<int>(row / rows)),
            static_cast<int>(row % rows),
            per_row.remainder(index) * kSpanColumns + 4 * lane_index()};
  }
};

FOVEAL_DEVICE void begin_watch() {
  if (threadIdx.x == 0) dynamic_shared<SharedMemory>().needs_repair = false;
  __syncthreads();
}

/// By one lane. False after the last.
FOVEAL_RARE_DEVICE bool find_repair(const core::AttentionProblem& problem, Repair& repair) {
  const core::PlanView& plan = *repair.plan;
  const SpanGrid& grid = *repair.grid;
  const int run = repair.run;
  if (repair.span >= grid.count(plan)) return false;
  const int row = grid.per_row.quotient(static_cast<int>(repair.span));
  const int column = grid.per_row.remainder(static_cast<int>(repair.span)) * kSpanColumns;
  const auto rows_each = static_cast<int>(SpanGrid::rows_per_item(plan));
  const core::MergeItem item = plan.merge(row / rows_each);
  if (++repair.span % run == 0) repair.span += (kWarps * gridDim.x - 1) * run;
  repair.request = problem.request(item.request);
  repair.kv_head = item.kv_head;
  repair.row = item.rows.begin + row % rows_each;
  const bool is_merged = item.rows.contains(repair.row) && plan.fits(problem, item.request, repair.request);
  repair.columns = {column, is_merged ? min(column + kSpanColumns, problem.value_dim) : 0};
  return true;
}

FOVEAL_RARE_DEVICE void repair_runs(const core::AttentionProblem& problem) {
  static_assert(tile::Fp64Row::kLaneColumns * kWarpSize >= kSpanColumns);
  while (true) {
    Repair& own = dynamic_shared<SharedMemory>().repairs[fresh_thread_index() / kWarpSize];
    if (!__any_sync(kAllLanes, lane_index() == 0 && find_repair(problem, own))) return;
    __syncwarp();
    if (__all_sync(kAllLanes, !own.columns.empty()))
      tile::Fp64Row(problem, own.request, own.kv_head, own.row).repair(own.columns);
    __syncwarp();
  }
}

FOVEAL_DEVICE void end_watch(const core::AttentionProblem& problem, const core::PlanView& plan,
                             const SpanGrid& grid, int run) {
  __syncthreads();
  if (!__any_sync(kAllLanes, dynamic_shared<SharedMemory>().needs_repair)) [[likely]]
    return;
  if (lane_index() == 0) {
    Repair& own = dynamic_shared<SharedMemory>().repairs[threadIdx.x / kWarpSize];
    own.plan = &plan;
    own.grid = &grid;
    own.run = run;
    own.span = (blockIdx.x + threadIdx.x / kWarpSize * gridDim.x) * run;
  }
  repair_runs(problem);
}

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

FOVEAL_DEVICE void fold_in_order(const core::AttentionProblem& problem, const core::Partials& partials,
                                 const Span& span) {
  constexpr int kAtOnce = 2 * kGroupPieces;
  const int own_piece = lane_index() % kAtOnce;
  Sum total;
  for (int first = 0; first < span.pieces; first += kAtOnce) {
    const core::SoftmaxState own = state_of(span, first + own_piece);
    float4 values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (span.has_values(partials, first + i)) values[i] = span.values_of(partials, first + i);
    }
    // The maxima before a piece don't depend on the sums, so each lane finds one piece's shares.
    core::SoftmaxState through{fmaxf(total.state.max, own.max), 0, fmaxf(total.state.peak, own.peak)};
#pragma unroll
    for (int distance = 1; distance < kAtOnce; distance *= 2) {
      through.max = fmaxf(through.max, __shfl_up_sync(kAllLanes, through.max, distance));
      through.peak = fmaxf(through.peak, __shfl_up_sync(kAllLanes, through.peak, distance));
    }
    const float before = __shfl_up_sync(kAllLanes, through.max, 1);
    const core::Shares own_shares = core::SoftmaxState{own_piece == 0 ? total.state.max : before}.merge(own);
    const auto of_piece = [](float value, int piece) { return __shfl_sync(kAllLanes, value, piece); };
    total.state.max = of_piece(through.max, kAtOnce - 1);
    total.state.peak = of_piece(through.peak, kAtOnce - 1);
    // Folding in an empty piece changes nothing.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const core::Shares shares{of_piece(own_shares.own, i), of_piece(own_shares.other, i)};
      total.state.sum = shares(total.state.sum, of_piece(own.sum, i));
      total.values = tile::join(shares, total.values, values[i]);
    }
  }
  finish(problem, span, total);
}

template <bool kInOrder>
FOVEAL_DEVICE void merge_run(const core::AttentionProblem& problem, const core::Partials& partials, Span span,
                             int spans) {
  Span ahead = span;
  for (int i = 1; i < spans; ++i) {
    ahead.move_right();
    prefetch_group(partials, ahead, 0);
  }
#pragma unroll 1
  for (int i = 0; i < spans; ++i, span.move_right())
    kInOrder ? fold_in_order(problem, partials, span) : merge_as_warp(problem, partials, span);
}

template <bool kInOrder>
__global__
__launch_bounds__(kWarps* kWarpSize, kInOrder ? 1 : kLeastResidentBlocks) void merge_partials_kernel(
    const __grid_constant__ core::AttentionProblem problem, const __grid_constant__ core::PlanView plan,
    const core::Partials partials, const __grid_constant__ SpanGrid grid) {
  // The attention kernel has waited for the plan and the inputs, so they may be read while that kernel still
  // runs.
  const auto all_spans = grid.count(plan);
  // Finding a span's pieces takes as long as reading them, so with rows enough a warp takes a row's whole
  // run.
  const bool takes_rows = grid.per_row.quotient(static_cast<int>(all_spans)) >= kWarps * gridDim.x / 2;
  const int run = takes_rows ? grid.per_row.value() : 1;
  const unsigned spans = takes_rows ? grid.per_row.quotient(static_cast<int>(all_spans)) : all_spans;
  // Neighbouring spans are equally long, so they go to different blocks.
  unsigned index = blockIdx.x + warp_index() * gridDim.x;
  auto& shared_spans = dynamic_shared<SharedMemory>().shared_spans;
  begin_watch();
#pragma unroll 1
  for (unsigned first = blockIdx.x; first == blockIdx.x || first < spans; first += kWarps * gridDim.x) {
    Span span = index < spans ? grid.at(problem, plan, partials, static_cast<int>(index) * run) : Span{};
    index += kWarps * gridDim.x;
    const int groups = span.groups();
    const int busy_warps = __syncthreads_count(groups > 1) / kWarpSize;
    const bool shares = !kInOrder && groups > (spans <= gridDim.x ? 1 : 2 * max(busy_warps, 1));
    Span& own = shared_spans[warp_index()];
    if (lane_index() == 0) {
      own = span;
      own.pieces = shares ? span.pieces : 0;
    }
    __syncthreads();
    const unsigned helped =
        __ballot_sync(kAllLanes, lane_index() < kWarps && shared_spans[lane_index() % kWarps].pieces > 0);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (groups > 0 && !shares) merge_run<kInOrder>(problem, partials, span, run);
#pragma unroll 1
    for (unsigned warps = kInOrder ? 0 : helped; warps != 0; warps &= warps - 1) {
      span = shared_spans[__ffs(static_cast<int>(warps)) - 1];
      span.move_right(4 * lane_index());
#pragma unroll 1
      for (int i = 0; i < run; ++i, span.move_right()) merge_as_block(problem, partials, span);
    }
  }
  end_watch(problem, plan, grid, run);
}

}  // namespace

void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target) {
  const SpanGrid grid{core::Divisor(core::ceil_div(problem.value_dim, kSpanColumns))};
  const int64_t most_rows =
      core::clamp_to_int(int64_t{problem.batch.most_queries()} * problem.group.value(), 1, plan.tile_rows);
  const auto blocks = [&](int each_processor) {
    return static_cast<unsigned>(core::clamp_to_int(plan.merge_capacity * most_rows * grid.per_row.value(), 1,
                                                    each_processor * target.processors));
  };
  if (plan.rule.has_even_cuts()) {
    launch<merge_partials_kernel<true>>({blocks(1), kWarps * kWarpSize, sizeof(SharedMemory)}, target,
                                        problem, plan, partials, grid);
  } else {
    launch<merge_partials_kernel<false>>(
        {blocks(kBlocksPerProcessor), kWarps * kWarpSize, sizeof(SharedMemory)}, target, problem, plan,
        partials, grid);
  }
}

}  // namespace foveal::cuda
