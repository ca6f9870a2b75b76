// One row of scores as top-k reads it: a warp holds a strip of its columns in registers.
#pragma once

#include "core/selection_problem.h"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/element.cuh"

namespace foveal::cuda {

/// Bit i of a mark word stands for the ith of this many neighbouring columns.
inline constexpr unsigned kWordColumns = 32;
inline constexpr unsigned kStripColumns = kWarpSize * kWordColumns;

/// With `kVectors` the scores are fp32, and the row's memory consists of whole, aligned vectors of four.
template <bool kVectors>
struct ScoreRow {
  const uint8_t* data;
  DType stored_type;
  core::Range columns;  ///< That take part.

  FOVEAL_DEVICE DType type() const { return kVectors ? DType::kFloat32 : stored_type; }
  FOVEAL_DEVICE uint32_t bits(unsigned column) const { return tile::load_bits(data, column, type()); }
  FOVEAL_DEVICE float score(unsigned column) const { return tile::float_of_bits(bits(column), type()); }

  FOVEAL_DEVICE void prefetch_if(bool wanted, unsigned column) const {
    ptx::prefetch_to_l2_if(wanted, data + size_t{column} * (type() == DType::kFloat32 ? 4 : 2));
  }
};

/// A lane's 32 scores of a strip. Eight lanes read each of their eight words together, as one line.
class Strip {
 public:
  static constexpr bool kIsShort = false;
  static constexpr int kScores = kWordColumns;
  static constexpr int kVector = 4;

  struct EveryVector {
    FOVEAL_DEVICE bool operator()(int /*vector*/) const { return true; }
  };

  /// By a whole warp. `start` is a multiple of `kWordColumns`. Columns that take no part read as NaN.
  /// So may the lane's ith vector, unless `is_wanted(i)`.
  template <bool kVectors, class Filter = EveryVector>
  FOVEAL_DEVICE void load(const ScoreRow<kVectors>& row, unsigned start, const Filter& is_wanted = {}) {
    first_ = start + lane_index() / 8 * (8 * kWordColumns) + lane_index() % 8 * kVector;
    const unsigned last = row.columns.end - 1;
    if constexpr (kVectors) {
#pragma unroll
      for (int i = 0; i < kScores; i += kVector) {
        const float none = core::not_a_number();
        float4 vector{none, none, none, none};
        if (is_wanted(i / kVector))
          vector = reinterpret_cast<const float4*>(
              row.data)[min(first_ / kVector + offset(i) / kVector, last / kVector)];
        memcpy(scores_ + i, &vector, sizeof(vector));
      }
      if (start >= static_cast<unsigned>(row.columns.begin) && start + kStripColumns - 1 <= last) return;
    } else {
      // Rolled, for the code's sake: each turn shifts eight scores in.
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (int first = 0; first < kScores; first += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kScores; ++i) {
          const int place = first + i % kAtOnce;
          scores_[i] = i + kAtOnce < kScores ? scores_[i + kAtOnce]
                                             : __uint_as_float(row.bits(min(column(place), last)));
        }
#pragma unroll
        for (int i = kScores - kAtOnce; i < kScores; ++i)
          scores_[i] = tile::float_of_bits(__float_as_uint(scores_[i]), row.type());
      }
    }
    const uint32_t places = places_before(row.columns.end) & ~places_before(row.columns.begin);
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores_[i] = (places >> i & 1) != 0 ? scores_[i] : core::not_a_number();
  }

  FOVEAL_DEVICE unsigned column(int place) const { return first_ + offset(place); }

  FOVEAL_DEVICE const auto& scores() const { return scores_; }

  /// A bit for each place whose score is at least `lowest`. The bits are added up in floats' mantissas, which
  /// spares the integer units.
  FOVEAL_DEVICE uint32_t reaching(float lowest) const {
    float halves[2] = {0x1p23F, 0x1p23F};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      halves[i / 16] =
          fmaf(scores_[i] >= lowest ? 1.0F : 0.0F, static_cast<float>(1 << i % 16), halves[i / 16]);
    }
    return ptx::permute_bytes(__float_as_uint(halves[0]), __float_as_uint(halves[1]), 0x5410);
  }

  /// By the whole warp, which turns its bits by place into words. Only the first `columns` need marks.
  static FOVEAL_DEVICE void store_marks(uint32_t word, uint32_t* marks, unsigned columns) {
    uint32_t low = 0xFFFF;
#pragma unroll
    for (int bits = 16; bits >= kVector; bits /= 2, low ^= low << bits) {
      const bool upper = (lane_index() & bits / kVector) != 0;
      const uint32_t other = __shfl_xor_sync(kAllLanes, word, bits / kVector);
      word = upper ? (word & ~low) | (other >> bits & low) : (word & low) | (other << bits & ~low);
    }
    if (lane_index() * kWordColumns < columns) marks[lane_index()] = word;
  }

 private:
  static FOVEAL_DEVICE unsigned offset(unsigned place) {
    return place / kVector * kWordColumns + place % kVector;
  }

  FOVEAL_DEVICE uint32_t places_before(unsigned column) const {
    const unsigned distance = max(column, first_) - first_;
    return __funnelshift_lc(~0U, 0,
                            distance / kWordColumns * kVector + min(distance % kWordColumns, kVector));
  }

  float scores_[kScores] = {};
  unsigned first_ = 0;
};

/// The same for a slice so short that each thread takes eight neighbouring columns, once.
class ShortStrip {
 public:
  static constexpr bool kIsShort = true;
  static constexpr int kScores = 8;

  FOVEAL_DEVICE void load(const ScoreRow<true>& row, unsigned start) {
    first_ = start + lane_index() * kScores;
    const unsigned last = row.columns.end - 1;
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float4 vector = reinterpret_cast<const float4*>(row.data)[min(first_ + i, last) / 4];
      memcpy(scores_ + i, &vector, sizeof(vector));
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (column(i) - row.columns.begin >= static_cast<unsigned>(row.columns.size()))
        scores_[i] = core::not_a_number();
    }
  }

  FOVEAL_DEVICE unsigned column(int place) const { return first_ + place; }
  FOVEAL_DEVICE const auto& scores() const { return scores_; }

  FOVEAL_DEVICE uint32_t reaching(float lowest) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kScores; ++i) bits |= scores_[i] >= lowest ? 1U << i : 0;
    return bits;
  }

  static FOVEAL_DEVICE void store_marks(uint32_t bits, uint32_t* marks, unsigned /*columns*/) {
    reinterpret_cast<uint8_t*>(marks)[lane_index()] = static_cast<uint8_t>(bits);
  }

 private:
  float scores_[kScores] = {};
  unsigned first_ = 0;
};

}  // namespace foveal::cuda
