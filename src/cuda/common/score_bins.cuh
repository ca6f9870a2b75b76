// The bins of top-k's histogram, and how a sample of a row places them around its cut.
#pragma once

#include "cuda/common/score_row.cuh"
#include "cuda/ptx/binning.cuh"

namespace foveal::cuda {

inline constexpr int kBins = kWarpSize * kWarpSize;

/// Bins 1 to `kBins` are equally wide, but the last has no upper end. Bin 0 has all that is lower, and NaN.
/// The width is a power of two and the edges are its multiples, so that no step rounds.
struct ScoreBins {
  float width;
  float scale;
  float offset;

  /// Bin 1 holds `low`, and the last begins near `high` or beyond.
  static FOVEAL_DEVICE ScoreBins spanning(float low, float high) {
    constexpr uint32_t kExponent = 0x7F800000;
    low = fminf(fmaxf(low, -0x1p100F), 0x1p100F);
    const float wanted = fmaxf((high - low) * (2.0F / kBins), fabsf(low) * 0x1p-21F);
    const uint32_t width = __float_as_uint(fminf(fmaxf(wanted, 0x1p-110F), 0x1p100F)) & kExponent;
    const float inverse = __uint_as_float(2 * __float_as_uint(1) - width);
    return {__uint_as_float(width), inverse * (1.0F / kBins), (1 - floorf(low * inverse)) * (1.0F / kBins)};
  }

  FOVEAL_DEVICE uint32_t bin(float score) const { return ptx::bin_of<kBins>(score, scale, offset); }
  /// The lowest score of a bin, from 1 to `kBins`.
  FOVEAL_DEVICE float edge(int bin) const { return (static_cast<float>(bin) - offset * kBins) * width; }
};

/// A few scores from all over a row, held by one warp. The same row always gives the same bins. They only
/// save time: any bins lead to the same choice.
class RowSample {
 public:
  template <bool kVectors>
  FOVEAL_DEVICE void load(const ScoreRow<kVectors>& row) {
    // One from each of 256 equal parts, at a scattered place so that no period in the scores matches.
    const auto scattered = [](unsigned part) {
      return part << (32 - kPartBits) | part * 0x9E3779B9U >> kPartBits;
    };
    const unsigned own = scattered(lane_index());
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      const unsigned fraction = own ^ scattered(i * kWarpSize);
      bits_[i] = row.bits(row.columns.begin + __umulhi(fraction, row.columns.size()));
    }
  }

  /// A key of the sample from `lowest` to `highest`, or 0.
  FOVEAL_DEVICE uint32_t key_within(DType type, uint32_t lowest, uint32_t highest) const {
    uint32_t found = 0;
#pragma unroll
    for (const uint32_t bits : bits_) {
      const uint32_t key = core::rank_key(tile::float_of_bits(bits, type));
      if (key - lowest <= highest - lowest) found = key;
    }
    const unsigned finders = __ballot_sync(kAllLanes, found != 0);
    return __shfl_sync(kAllLanes, found, __ffs(static_cast<int>(finders)) - 1);
  }

  /// For the best `count` of `size` columns. `kIsTight` spends time on leaving more of them below the bins,
  /// where they cost least to count.
  template <bool kIsTight>
  FOVEAL_DEVICE ScoreBins bins(DType type, int count, int size) const {
    float lane_low = core::kInfinity;
    float lane_high = -core::kInfinity;
#pragma unroll
    for (const uint32_t bits : bits_) {
      const float score = tile::float_of_bits(bits, type);
      const float finite_or_nan = fmaf(score, 0, score);
      lane_low = fminf(lane_low, finite_or_nan);
      lane_high = fmaxf(lane_high, finite_or_nan);
    }
    // Under a tenth of the row, the cut is all but certainly above some lane's best.
    const bool is_deep = static_cast<float>(count) > 0.1F * static_cast<float>(size);
    const float high = warp_maximum(lane_high);
    float low = -warp_maximum(is_deep ? -lane_low : lane_low <= lane_high ? -lane_high : lane_high);
    const float range = high - low;
    if (kIsTight && !is_deep) {
      // How many lanes may hold a score above the cut: the expected number and 3.5 standard deviations.
      const float share = __fdividef(static_cast<float>(count), static_cast<float>(size));
      const float chance = __fdividef(kLaneScores * share, 1 + kLaneScores / 2 * share);
      const float variance = kWarpSize * chance * (1 - chance);
      const int lanes = static_cast<int>(kWarpSize * chance + 3.5F * variance * rsqrtf(variance)) + 2;
      float step = range / 2;
#pragma unroll 1
      for (int i = 0; i < 4; ++i, step /= 2) {
        if (__popc(__ballot_sync(kAllLanes, lane_high >= low + step)) > lanes) low += step;
      }
    }
    return ScoreBins::spanning(is_deep ? low - range / 2 : low, is_deep ? high : high + range);
  }

 private:
  static constexpr int kPartBits = 8;
  static constexpr int kLaneScores = (1 << kPartBits) / kWarpSize;

  static FOVEAL_DEVICE float warp_maximum(float value) {
    const auto in_order = [](int bits) { return bits ^ (bits >> 31 & core::kMaxInt); };
    return __int_as_float(in_order(__reduce_max_sync(kAllLanes, in_order(__float_as_int(value)))));
  }

  uint32_t bits_[kLaneScores] = {};
};

}  // namespace foveal::cuda
