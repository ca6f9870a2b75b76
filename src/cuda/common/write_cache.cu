// `write_cache`. A block takes a run of tokens. While their rows come from memory, it finds out which of them
// a later token overwrites, so that a slot that is named twice gets its last row, whole.
#include <algorithm>
#include <vector>

#include "cuda/common/last_rows.cuh"
#include "cuda/common/row_writer.cuh"
#include "cuda/common/write_cache.h"
#include "cuda/ptx/memory.cuh"

namespace foveal::cuda {
namespace {

using namespace writing;

constexpr int kMostThreads = LastRows::kMostTokens;
constexpr int kMostSegments = 4;
constexpr int kFewTokens = 256;
constexpr int kMostBlockSteps = 1 << 30;
/// So many of a thread's steps are fetched to L2 ahead of their turn.
constexpr int kStepsAhead = 4;

// Before Hopper, three steps at once would spill in `write_packed_kernel`.
#if __CUDA_ARCH__ >= 900
constexpr bool kReadsAhead = true;
#else
constexpr bool kReadsAhead = false;
#endif

struct Segments {
  Segment all[kMostSegments];
  int count;
  core::Range tokens;
  int block_tokens;
  int table_bits;

  FOVEAL_DEVICE core::Range tokens_of_block() const {
    const int first = tokens.begin + block_index() * block_tokens;
    return {first, first + min(block_tokens, tokens.end - first)};
  }
};

template <bool kQuick>
__global__ __launch_bounds__(kMostThreads,
                             1) void write_cache_kernel(const __grid_constant__ Segments segments) {
  auto& last_rows = dynamic_shared<LastRows>();
  const auto threads = static_cast<int>(blockDim.x);
  const core::Range tokens = segments.tokens_of_block();
  const int first = tokens.begin;
  const auto for_each_segment = [&](const auto& visit) {
#pragma unroll 1
    for (auto index = static_cast<int>(blockIdx.y); index < segments.count;
         index += static_cast<int>(gridDim.y))
      visit(segments.all[index], tokens.size() * segments.all[index].token_steps.value());
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const core::CacheProblem& any = segments.all[0].problem;
  const auto slot_of = [&](int token) { return kQuick ? any.slots(0, token) : any.slot(token); };
  last_rows.find(tokens, segments.tokens.end, segments.table_bits, slot_of, [&] {
    for_each_segment([&](const Segment& segment, int steps) {
#pragma unroll 1
      for (int number = thread_index(); number < min(steps, kStepsAhead * threads); number += threads)
        ptx::prefetch_to_l2(Step<kQuick>(segment, first, number).source);
    });
  });
  for_each_segment([&](const Segment& segment, int steps) {
#pragma unroll 1
    for (int number = thread_index(); number - lane_index() < steps; number += threads) {
      if (number + kStepsAhead * threads < steps)
        ptx::prefetch_to_l2(Step<kQuick>(segment, first, number + kStepsAhead * threads).source);
      const Step<kQuick> step(segment, first, min(number, steps - 1));
      RowWriter<kQuick> writer(segment, segment.treatment);
      writer.read(step);
      writer.write(number < steps ? last_rows.slot(step.index, first + step.index) : -1);
    }
  });
}

/// For a prompt's bf16 rows into one cache of codes and a tail. Knowing the format halves the instructions,
/// and leaves a thread the registers to read three steps at once.
template <KvFormat kFormat>
__global__ __launch_bounds__(kMostThreads,
                             1) void write_packed_kernel(const __grid_constant__ Segments segments) {
  auto& last_rows = dynamic_shared<LastRows>();
  const auto threads = static_cast<int>(blockDim.x);
  const core::Range tokens = segments.tokens_of_block();
  const Segment& codes = segments.all[0];
  const Segment& tails = segments.all[1];
  RowWriter<true, kFormat> writers[] = {
      {codes, Treatment::kPack}, {codes, Treatment::kPack}, {tails, Treatment::kConvert}};
  // Calls `visit(writer, step, whether the step exists)`, by whole warps.
  const auto for_each_writer = [&](int round, const auto& visit) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const Segment& segment = i < 2 ? codes : tails;
      const int number = (i < 2 ? 2 * round + i : round) * threads + thread_index();
      const int steps = tokens.size() * segment.token_steps.value();
      if (number - lane_index() < steps)
        visit(writers[i], Step<true>(segment, tokens.begin, min(number, steps - 1)), number < steps);
    }
  };
  const auto read = [](auto& writer, const Step<true>& step, bool /*is_own*/) {
    if (kReadsAhead) writer.read(step);
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  last_rows.find(
      tokens, segments.tokens.end, segments.table_bits,
      [&](int token) { return codes.problem.slots(0, token); }, [&] { for_each_writer(0, read); });
#pragma unroll 1
  for (int round = 0; 2 * round * threads < tokens.size() * codes.token_steps.value(); ++round) {
    if (round > 0) for_each_writer(round, read);
    for_each_writer(round, [&](auto& writer, const Step<true>& step, bool is_own) {
      if (!kReadsAhead) writer.read(step);
      writer.write(is_own ? last_rows.slot(step.index, tokens.begin + step.index) : -1);
    });
  }
}

/// For a decode step, in which time is that of fetching the code. A block has one token and one segment, and
/// a thread for each step and for each later token.
__global__ __launch_bounds__(kMostThreads,
                             1) void write_few_kernel(const __grid_constant__ Segments segments) {
  const Segment& segment = segments.all[blockIdx.y];
  const core::IndexArray& slots = segments.all[0].problem.slots;
  const int later = block_index() + 1 + thread_index();
  const bool has_step = thread_index() < segment.token_steps.value();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const core::IndexEntry own = slots.fetch(0, block_index());
  const core::IndexEntry other = slots.fetch(0, min(later, segments.tokens.end - 1));
  const Step<true> step(segment, block_index(), has_step ? thread_index() : 0);
  RowWriter<true> writer(segment, segment.treatment);
  writer.read(step);
  const bool is_overwritten = __syncthreads_or((later < segments.tokens.end) & (own.low == other.low) &
                                               (own.high == other.high)) != 0;
  writer.write(has_step && !is_overwritten ? slots.value(own) : -1);
}

Segment make_segment(const core::CacheProblem& problem, Treatment treatment) {
  const int columns = quantises(treatment) ? kRun : kOctet;
  const int steps = core::ceil_div(problem.cache.width, columns);
  return {problem, core::Divisor(steps), core::Divisor(steps * problem.heads), columns, treatment};
}

void add_segments(core::CacheProblem problem, std::vector<Segment>& segments) {
  core::KvCache& cache = problem.cache;
  if (problem.heads * cache.width == 0) return;
  if (!cache.is_packed()) {
    segments.push_back(make_segment(problem, cache.is_e4m3()          ? Treatment::kScale
                                             : problem.copies_bytes() ? Treatment::kCopy
                                                                      : Treatment::kConvert));
    return;
  }
  const core::PackedLayout layout = cache.packing;
  cache.width = layout.codes;
  segments.push_back(make_segment(problem, Treatment::kPack));
  if (layout.codes == layout.width) return;
  cache.data += layout.tail_offset();
  cache.width = layout.width - layout.codes;
  cache.type = DType::kBFloat16;
  problem.rows.data += layout.codes * core::element_bytes(problem.rows.type);
  segments.push_back(make_segment(problem, Treatment::kConvert));
}

bool is_quick(const Segment& segment) {
  const core::KvCache& cache = segment.problem.cache;
  const core::TokenRows& rows = segment.problem.rows;
  const int64_t batch_tokens = rows.batch_tokens.value();
  const int64_t* const slot_strides = segment.problem.slots.strides;
  const bool is_flat =
      segment.problem.tokens <= batch_tokens || (rows.batch_stride == batch_tokens * rows.token_stride &&
                                                 slot_strides[0] == batch_tokens * slot_strides[1]);
  return is_flat && core::element_bytes(rows.type) == 2 && cache.type != DType::kFloat32 &&
         rows.is_aligned(16) && cache.is_aligned(16) &&
         (cache.scales_offset | cache.scales_stride) % 4 == 0 && cache.width % segment.step_columns == 0;
}

void launch_run(std::span<const Segment> some, core::Range tokens, const core::Target& target) {
  Segments segments{.all = {},
                    .count = static_cast<int>(some.size()),
                    .tokens = tokens,
                    .block_tokens = core::ceil_div(tokens.size(), target.processors),
                    .table_bits = 0};
  segments.table_bits = LastRows::table_bits(segments.block_tokens);
  int most_steps = 1;
  for (int index = 0; const Segment& segment : some) {
    segments.all[index++] = segment;
    most_steps = std::max(most_steps, segment.token_steps.value());
  }
  const bool are_quick = std::all_of(some.begin(), some.end(), is_quick);
  if (are_quick && tokens.end <= kFewTokens && tokens.begin == 0 && most_steps <= kMostThreads) {
    const int threads = core::round_up(std::max(most_steps, tokens.end), kWarpSize);
    return launch<write_few_kernel>({dim3(tokens.end, segments.count), threads}, target, segments);
  }
  const int blocks = core::ceil_div(tokens.size(), segments.block_tokens);
  const int64_t wanted_threads =
      std::max<int64_t>(int64_t{most_steps} * segments.block_tokens, tokens.size() / 2);
  const int threads = core::round_up(core::clamp_to_int(wanted_threads, 1, kMostThreads), kWarpSize);
  const core::CacheProblem& first = some[0].problem;
  if (are_quick && some.size() == 2 && first.rows.type == DType::kBFloat16) {
    const LaunchShape shape{dim3(blocks), threads, LastRows::bytes(segments.table_bits)};
    if (first.cache.format == KvFormat::kV32Fp8 && some[0].treatment == Treatment::kPack)
      return launch<write_packed_kernel<KvFormat::kV32Fp8>>(shape, target, segments);
    if (first.cache.format == KvFormat::kV4Fp8 && some[0].treatment == Treatment::kPack)
      return launch<write_packed_kernel<KvFormat::kV4Fp8>>(shape, target, segments);
  }
  // Where the card has room, each segment has blocks of its own.
  const int columns =
      blocks * segments.count * threads <= target.processors * kMostThreads ? segments.count : 1;
  const LaunchShape shape{dim3(blocks, columns), threads, LastRows::bytes(segments.table_bits)};
  if (are_quick) {
    launch<write_cache_kernel<true>>(shape, target, segments);
  } else {
    launch<write_cache_kernel<false>>(shape, target, segments);
  }
}

}  // namespace

void write_cache(std::span<const core::CacheProblem> problems, const core::Target& target) {
  std::vector<Segment> segments;
  segments.reserve(2 * problems.size());
  for (const core::CacheProblem& problem : problems) add_segments(problem, segments);
  for (size_t first = 0; first < segments.size(); first += kMostSegments) {
    const std::span some =
        std::span(segments).subspan(first, std::min<size_t>(kMostSegments, segments.size() - first));
    // Each block looks at all later tokens, so more take more launches, of which the later overwrite the
    // earlier.
    int64_t most_tokens = LastRows::kMostTokens;
    for (const Segment& segment : some)
      most_tokens =
          std::min<int64_t>(most_tokens, std::max(kMostBlockSteps / segment.token_steps.value(), 1));
    most_tokens *= target.processors;
    const int tokens = problems[0].tokens;
    for (int64_t begin = 0; begin < tokens; begin += most_tokens)
      launch_run(some, {static_cast<int>(begin), core::clamp_to_int(begin + most_tokens, 0, tokens)}, target);
  }
}

}  // namespace foveal::cuda
