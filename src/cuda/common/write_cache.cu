// `write_cache`. A block takes a run of tokens. While their rows come from memory, it finds out which of them
// a later token overwrites, so that a slot that is named twice gets its last row, whole.
#include <algorithm>
#include <vector>

#include "cuda/common/last_rows.cuh"
#include "cuda/common/octets.cuh"
#include "cuda/common/write_cache.h"
#include "cuda/ptx/memory.cuh"

namespace foveal::cuda {
namespace {

constexpr int kMostThreads = LastRows::kMostTokens;
constexpr int kMostSegments = 4;
constexpr int kFewTokens = 256;
constexpr int kMostBlockSteps = 1 << 30;
/// A thread quantises so many elements at a time: the smallest group that shares a scale.
constexpr int kRun = 2 * kOctet;
/// So many of a thread's steps are fetched to L2 ahead of their turn.
constexpr int kStepsAhead = 4;

enum class Treatment : uint8_t { kCopy, kConvert, kScale, kPack };

FOVEAL_HD bool quantises(Treatment treatment) { return treatment >= Treatment::kScale; }

/// Columns that are all treated alike: a plain cache's, or a packed one's codes or its tail.
struct Segment {
  core::CacheProblem problem;
  core::Divisor row_steps;
  core::Divisor token_steps;
  int step_columns;
  Treatment treatment;
};

struct Segments {
  Segment all[kMostSegments];
  int count;
  core::Range tokens;
  int block_tokens;
  int table_bits;
};

/// What a thread takes at a time. With `kQuick` all tokens lie along one axis, rows have 16 bits an element,
/// and every step is whole and aligned.
template <bool kQuick>
struct Step {
  int index;  ///< Among the block's tokens.
  int head;
  int column;
  const uint8_t* source;

  FOVEAL_DEVICE Step(const Segment& segment, int first_token, int number)
      : index(segment.token_steps.quotient(number)),
        head(segment.row_steps.quotient(segment.token_steps.remainder(number))),
        column(segment.row_steps.remainder(number) * segment.step_columns) {
    const core::TokenRows& rows = segment.problem.rows;
    const auto token = static_cast<uint32_t>(first_token + index);
    source = kQuick ? rows.data + token * rows.token_stride + static_cast<uint32_t>(head) * rows.head_stride +
                          2U * column
                    : rows.row(first_token + index, head) + column * core::element_bytes(rows.type);
  }
};

FOVEAL_RARE_DEVICE void store_any_scale(const core::PackedLayout& layout, uint8_t* scales, int group,
                                        core::GroupScale scale) {
  core::store_scale(layout, scales, group, scale);
}

FOVEAL_RARE_DEVICE float exact_quotient(float dividend, float divisor) { return dividend / divisor; }

template <bool kQuick>
class RowWriter {
 public:
  /// Starts to load. A lane past the last step repeats another, and then gets no slot.
  FOVEAL_DEVICE RowWriter(const Segment& segment, const Step<kQuick>& step)
      : problem_(segment.problem), cache_(problem_.cache), step_(step), treatment_(segment.treatment) {
    halves_[0] = load(0);
    if (quantises(treatment_)) halves_[1] = load(kOctet);
  }

  /// By the whole warp.
  FOVEAL_DEVICE void write(int64_t slot) {
    place_ = cache_.place_of_slot(slot);
    if (quantises(treatment_)) return quantise();
    if (!place_.exists()) return;
    Octet elements = halves_[0];
    const bool is_bf16_copy = source_type() == DType::kBFloat16 && target_type() == DType::kBFloat16;
    if (treatment_ == Treatment::kConvert && (!is_bf16_copy || elements.has_bf16_nan())) {
      float values[kOctet];
      elements.widen(source_type(), values);
      elements = {values, target_type()};
    }
    elements.store(aligned(target(core::element_bytes(target_type()) * step_.column)), target_type(), 0,
                   columns_left());
  }

 private:
  static FOVEAL_DEVICE DType as_promised(DType type) {
    return !kQuick || type == DType::kBFloat16 ? type : DType::kFloat16;
  }
  template <int kBytes = 16, class Byte>
  static FOVEAL_DEVICE Byte* aligned(Byte* address) {
    if constexpr (kQuick) __builtin_assume(reinterpret_cast<uintptr_t>(address) % kBytes == 0);
    return address;
  }

  FOVEAL_DEVICE DType source_type() const { return as_promised(problem_.rows.type); }
  FOVEAL_DEVICE DType target_type() const { return as_promised(cache_.type); }
  FOVEAL_DEVICE int columns_left() const { return kQuick ? kRun : cache_.width - step_.column; }
  FOVEAL_DEVICE uint8_t* target(int offset) const { return cache_.row(place_, step_.head) + offset; }
  FOVEAL_DEVICE Octet load(int column) const {
    if constexpr (kQuick) return Octet(*reinterpret_cast<const uint4*>(step_.source + 2 * column));
    return {step_.source, source_type(), column, columns_left()};
  }

  /// Of the magnitudes, as bits: infinities and NaN are above all others.
  static FOVEAL_DEVICE float highest(const float (&values)[kRun]) {
    uint32_t bits = 0;
#pragma unroll
    for (const float value : values) bits = max(bits, __float_as_uint(value) & 0x7FFFFFFFU);
    return __uint_as_float(bits);
  }

  /// Rounds each quotient as a division would, in three instructions where nothing can overflow.
  static FOVEAL_DEVICE void divide(float (&values)[kRun], float scale, float highest) {
    constexpr float kFar = 0x1p50F;
    if (!(highest < kFar && scale < kFar && scale > 1 / kFar)) [[unlikely]] {
#pragma unroll
      for (float& value : values) value = exact_quotient(value, scale);
      return;
    }
    const float reciprocal = 1 / scale;
#pragma unroll
    for (float& value : values) {
      const float near = value * reciprocal;
      value = fmaf(fmaf(near, scale, -value), -reciprocal, near);  // These signs keep that of a zero.
    }
  }

  /// The lanes of a group are neighbours. Its first stores the scale.
  FOVEAL_DEVICE float share_scale(const float (&values)[kRun], float highest) const {
    const core::PackedLayout& layout = cache_.packing;
    float largest = highest;
    if (!(highest < core::kInfinity)) [[unlikely]]
      largest = fmaxf(core::largest_magnitude(values), core::largest_magnitude(values + kOctet));
#pragma unroll 1
    for (int distance = 1; distance * kRun < layout.group; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    const core::GroupScale scale = core::choose_scale(layout.scale_type, largest);
    if (!place_.exists() || (step_.column & (layout.group - 1)) != 0) return scale.value;
    uint8_t* const scales = cache_.scales(place_, step_.head);
    const int group = step_.column >> (__ffs(layout.group) - 1);
    if (kQuick && layout.scale_type == core::ScaleType::kFloat32) {
      reinterpret_cast<uint32_t*>(scales)[group] = scale.code;
    } else {
      store_any_scale(layout, scales, group, scale);
    }
    return scale.value;
  }

  FOVEAL_DEVICE void quantise() const {
    float values[kRun];
    const auto widen = [&](DType type) {
      halves_[0].widen(type, values);
      halves_[1].widen(type, values + kOctet);
    };
    // Each arm then has only its own conversions.
    source_type() == DType::kBFloat16 ? widen(DType::kBFloat16) : widen(source_type());
    const float top = highest(values);
    const bool is_packed = treatment_ == Treatment::kPack;
    const float scale = is_packed ? share_scale(values, top) : problem_.scale(0, step_.head);
    if (!place_.exists()) return;
    divide(values, scale, top);
    if (is_packed && cache_.packing.code_bits == 4) {
      const uint64_t codes =
          core::quantize_to_e2m1(values, 1) | uint64_t{core::quantize_to_e2m1(values + kOctet, 1)} << 32;
      return store_bytes(aligned<8>(target(step_.column / 2)), codes);
    }
    const uint64_t codes[] = {core::quantize_to_e4m3(values, 1), core::quantize_to_e4m3(values + kOctet, 1)};
    store_bytes(aligned(target(step_.column)), core::load_unaligned<uint4>(codes), columns_left());
  }

  const core::CacheProblem& problem_;
  const core::KvCache& cache_;
  const Step<kQuick>& step_;
  Treatment treatment_;
  Octet halves_[2];
  core::Place place_;
};

template <bool kQuick>
__global__ __launch_bounds__(kMostThreads,
                             1) void write_cache_kernel(const __grid_constant__ Segments segments) {
  auto& last_rows = dynamic_shared<LastRows>();
  const auto threads = static_cast<int>(blockDim.x);
  const int first = segments.tokens.begin + block_index() * segments.block_tokens;
  const core::Range tokens{first, first + min(segments.block_tokens, segments.tokens.end - first)};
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
      RowWriter<kQuick> writer(segment, step);
      writer.write(number < steps ? last_rows.slot(step.index, first + step.index) : -1);
    }
  });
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
  RowWriter<true> writer(segment, step);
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
