// One thread's part of a row on its way into a cache: copied, converted or quantised.
#pragma once

#include "core/utility_problems.h"
#include "cuda/common/octets.cuh"

namespace foveal::cuda::writing {

/// A thread quantises so many elements at a time: the smallest group that shares a scale.
constexpr int kRun = 2 * kOctet;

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

/// What a thread takes at a time. With `kQuick` all tokens lie along one axis, rows have 16 bits an element,
/// and every step is whole and aligned.
template <bool kQuick>
struct Step {
  int index;  ///< Among the block's tokens.
  int head;
  int column;
  const uint8_t* source;

  Step() = default;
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

/// With a packed `kFormat`, that is the cache's, and the rows are bf16.
template <bool kQuick, KvFormat kFormat = KvFormat::kPlain>
class RowWriter {
 public:
  FOVEAL_DEVICE RowWriter(const Segment& segment, Treatment treatment)
      : problem_(segment.problem), cache_(problem_.cache), treatment_(treatment) {}

  /// Starts to load. A lane past the last step repeats another, and then gets no slot.
  FOVEAL_DEVICE void read(const Step<kQuick>& step) {
    step_ = step;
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
  static constexpr bool kKnowsFormat = kFormat != KvFormat::kPlain;
  static constexpr core::PackedLayout kLayout = core::packed_layout(kFormat);

  FOVEAL_DEVICE core::PackedLayout packing() const {
    constexpr core::PackedLayout kKnown = kLayout;
    return kKnowsFormat ? kKnown : cache_.packing;
  }

  static FOVEAL_DEVICE DType as_promised(DType type) {
    if (kKnowsFormat) return DType::kBFloat16;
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

  /// Of the magnitudes that are no NaN.
  static FOVEAL_DEVICE float highest(const float (&values)[kRun]) {
    float top = 0;
#pragma unroll
    for (const float value : values) top = fmaxf(top, fabsf(value));
    return top;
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
    const core::PackedLayout layout = packing();
    float largest = highest;
    if (!(highest < core::kInfinity)) [[unlikely]]
      largest = fmaxf(core::largest_magnitude(values), core::largest_magnitude(values + kOctet));
#pragma unroll(kKnowsFormat ? 3 : 1)
    for (int distance = 1; distance * kRun < layout.group; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    const core::GroupScale scale = core::choose_scale(layout.scale_type, largest);
    if (!place_.exists() || (step_.column & (layout.group - 1)) != 0) return scale.value;
    uint8_t* const scales = cache_.scales(place_, step_.head);
    const int group = step_.column >> (__ffs(layout.group) - 1);
    if (kQuick && layout.scale_type == core::ScaleType::kFloat32) {
      reinterpret_cast<uint32_t*>(scales)[group] = scale.code;
    } else if (kKnowsFormat) {
      core::store_scale(layout, scales, group, scale);
    } else {
      store_any_scale(cache_.packing, scales, group, scale);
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
    if (is_packed && packing().code_bits == 4) {
      const uint64_t codes =
          core::quantize_to_e2m1(values, 1) | uint64_t{core::quantize_to_e2m1(values + kOctet, 1)} << 32;
      return store_bytes(aligned<8>(target(step_.column / 2)), codes);
    }
    const uint64_t codes[] = {core::quantize_to_e4m3(values, 1), core::quantize_to_e4m3(values + kOctet, 1)};
    store_bytes(aligned(target(step_.column)), core::load_unaligned<uint4>(codes), columns_left());
  }

  const core::CacheProblem& problem_;
  const core::KvCache& cache_;
  Step<kQuick> step_;
  Treatment treatment_;
  Octet halves_[2];
  core::Place place_;
};

}  // namespace foveal::cuda::writing
