// One row of scores as top-k reads it: by a sample, and 32 columns a thread against a threshold.
#pragma once

#include "core/selection_problem.h"
#include "cuda/common/candidates.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/element.cuh"

namespace foveal::cuda {

/// Bit i of a mark word stands for the ith of this many neighbouring columns.
inline constexpr unsigned kWordColumns = 32;
inline constexpr int kHalfWord = kWordColumns / 2;
inline constexpr unsigned kWarpColumns = kWarpSize * kWordColumns;
inline constexpr int kMaxSamples = 4096;

/// Among `32 / kBits` neighbouring lanes, field i of lane l becomes field l of lane i. A field is `kBits`
/// bits.
template <int kBits>
FOVEAL_DEVICE uint32_t transpose_fields(uint32_t word) {
  uint32_t low = 0xFFFF;
#pragma unroll
  for (int bits = 16; bits >= kBits; bits /= 2, low ^= low << bits) {
    const bool upper = (lane_index() & bits / kBits) != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, bits / kBits);
    word = upper ? (word & ~low) | (other >> bits & low) : (word & low) | (other << bits & ~low);
  }
  return word;
}

/// Bit i tells whether `score(i)` is at least `lowest`, for i below 16; the upper bits are 0. The bits are
/// added up in a float's mantissa, which spares the integer units: they are the busiest here.
template <class Score>
FOVEAL_DEVICE uint32_t compare_half_word(float lowest, const Score& score) {
  float sum = 0x1p23F;
#pragma unroll
  for (int i = 0; i < kHalfWord; ++i)
    sum = fmaf(score(i) >= lowest ? 1.0F : 0.0F, static_cast<float>(1 << i), sum);
  return __float_as_uint(sum) & 0xFFFF;
}

struct ScoreRow {
  const uint8_t* data;
  DType type;
  core::Range columns;  ///< That take part.
  int readable;         ///< The row's memory has this many columns.

  FOVEAL_DEVICE void prefetch(unsigned column) const {
    if (column >= static_cast<unsigned>(columns.end)) return;
    ptx::prefetch_to_l2(data + size_t{column} * (type == DType::kFloat32 ? 4 : 2));
  }

  /// A key that somewhat more than `count` of the columns reach, all but certainly. By the whole block, which
  /// must have room for `kMaxSamples` candidates; the same row always gives the same key.
  FOVEAL_DEVICE uint32_t estimate_threshold(float count, Candidates& candidates) const {
    constexpr int kRun = 4;  // Neighbours come for free, but they may be alike.
    const int run_bits = columns.size() > 64 * (kMaxSamples / 2) ? 10 : 9;
    const int samples = kRun << run_bits;
    const float expected = __fdividef(count, static_cast<float>(columns.size())) * samples;
    const int rank = static_cast<int>(expected + 3.5F * expected * rsqrtf(expected)) + 3;
    if (rank >= samples) return 0;

    // One run from each equal span, at a scattered place so that no period in the scores matches.
    const auto sampled_column = [&](unsigned sample) {
      const unsigned run = sample / kRun;
      const unsigned fraction = __funnelshift_r(run * 0x9E3779B9U, run, run_bits);
      return columns.begin + __umulhi(fraction, columns.size() / kRun) * kRun + sample % kRun;
    };
    gather_keys(0, samples, candidates, sampled_column);
    return candidates.find_cut(samples, rank, rank / 16).key;
  }

  /// Sets candidate i's key to that of `column_of(i)` for i in [begin, end), and ends with a barrier.
  template <class ColumnOf>
  FOVEAL_DEVICE void gather_keys(unsigned begin, unsigned end, Candidates& candidates,
                                 const ColumnOf& column_of) const {
    if (type == DType::kFloat32) {
      gather_keys_of<4>(DType::kFloat32, begin, end, candidates.keys, column_of);
    } else {
      gather_keys_of<1>(type, begin, end, candidates.keys, column_of);
    }
    __syncthreads();
  }

  /// Marks those of the 32 columns from `first` on whose keys reach `threshold`; bits beyond the row's end
  /// mean nothing. By a whole warp, whose lanes ask for consecutive words.
  FOVEAL_DEVICE uint32_t mark(unsigned first, uint32_t threshold) const {
    if (threshold == 0) return ~0U;
    const unsigned warp_first = first - kWordColumns * lane_index();
    if (warp_first >= static_cast<unsigned>(columns.end)) return 0;
    const float lowest = core::lowest_score_reaching(threshold);
    const bool takes_vectors = type == DType::kFloat32 &&
                               reinterpret_cast<uintptr_t>(data) % sizeof(float4) == 0 &&
                               warp_first + kWarpColumns <= static_cast<unsigned>(readable);
    return takes_vectors ? mark_vectors(warp_first, lowest) : mark_elements(warp_first, lowest);
  }

 private:
  template <int kInFlight, class ColumnOf>
  FOVEAL_DEVICE void gather_keys_of(DType known_type, unsigned begin, unsigned end, uint32_t* keys,
                                    const ColumnOf& column_of) const {
    const unsigned own = kInFlight * (threadIdx.x - lane_index()) + lane_index();
#pragma unroll 1
    for (unsigned first = begin + own; first < end; first += kInFlight * blockDim.x) {
      uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        bits[i] = tile::load_bits(data, column_of(min(first + i * kWarpSize, end - 1)), known_type);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t key = core::rank_key(tile::float_of_bits(bits[i], known_type));
        if (first + i * kWarpSize < end) (keys + first)[i * kWarpSize] = key;
      }
    }
  }

  /// Eight lanes read each of their eight words together, as one line.
  FOVEAL_DEVICE uint32_t mark_vectors(unsigned warp_first, float lowest) const {
    const auto* const own =
        reinterpret_cast<const float4*>(data) + (warp_first / 4 + lane_index() / 8 * 64 + lane_index() % 8);
    float scores[kWordColumns];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 vector = own[8 * i];
      memcpy(scores + 4 * i, &vector, sizeof(vector));
    }
    const auto half = [&](int first) {
      return compare_half_word(lowest, [&](int i) { return scores[first + i]; });
    };
    return transpose_fields<4>(half(0) | half(kHalfWord) << kHalfWord);
  }

  /// For any type and alignment: the whole warp reads each word together.
  FOVEAL_DEVICE uint32_t mark_elements(unsigned warp_first, float lowest) const {
    const auto compare = [&](const auto* elements, DType known_type) {
      uint32_t word = 0;
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const unsigned first = warp_first + half * kHalfWord * kWarpSize + lane_index();
        const int left = static_cast<int>(columns.end - first);
        uint32_t bits[kHalfWord];
#pragma unroll
        for (int i = 0; i < kHalfWord; ++i)
          bits[i] = i * kWarpSize < left ? (elements + first)[i * kWarpSize] : 0;
        word |= compare_half_word(lowest, [&](int i) { return tile::float_of_bits(bits[i], known_type); })
                << half * kHalfWord;
      }
      return word;
    };
    const auto* const narrow = reinterpret_cast<const uint16_t*>(data);
    return transpose_fields<1>(type == DType::kFloat32
                                   ? compare(reinterpret_cast<const uint32_t*>(data), DType::kFloat32)
                               : type == DType::kBFloat16 ? compare(narrow, DType::kBFloat16)
                                                          : compare(narrow, DType::kFloat16));
  }
};

}  // namespace foveal::cuda
