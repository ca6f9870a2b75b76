// One row of scores as top-k reads it: by a sample, and 32 columns a thread against a threshold.
#pragma once

#include <type_traits>

#include "core/selection_problem.h"
#include "cuda/common/candidates.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/element.cuh"

namespace foveal::cuda {

/// Bit i of a mark word stands for the ith of this many neighbouring columns.
inline constexpr unsigned kWordColumns = 32;
inline constexpr int kMaxSamples = 4096;

/// Bit i of lane l becomes bit l of lane i.
FOVEAL_DEVICE uint32_t transpose_bits(uint32_t word) {
  uint32_t low = 0xFFFF;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2, low ^= low << distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, distance);
    const uint32_t moved = __funnelshift_l(other, other, upper ? 32 - distance : distance);
    const uint32_t kept = upper ? ~low : low;
    word = (word & kept) | (moved & ~kept);
  }
  return word;
}

struct ScoreRow {
  const uint8_t* data;
  DType type;
  core::Range columns;  ///< That take part.

  FOVEAL_DEVICE void prefetch(unsigned column) const {
    if (column >= static_cast<unsigned>(columns.end)) return;
    ptx::prefetch_to_l2(data + size_t{column} * (type == DType::kFloat32 ? 4 : 2));
  }

  /// A key that somewhat more than `count` of the columns reach, all but certainly. By the whole block, which
  /// must have room for `kMaxSamples` candidates; the same row always gives the same key.
  FOVEAL_DEVICE uint32_t estimate_threshold(int count, Candidates& candidates) const {
    constexpr int kRun = 8;  // Neighbours come for free: memory is read in sectors.
    const int run_bits = columns.size() > 64 * (kMaxSamples / 2) ? 9 : 8;
    const int samples = kRun << run_bits;
    const float expected =
        __fdividef(static_cast<float>(count), static_cast<float>(columns.size())) * samples;
    const int rank = static_cast<int>(expected + 3.5F * expected * rsqrtf(expected)) + 3;
    if (rank >= samples) return 0;

    // One run from each equal stretch, at a scattered place so that no period in the scores matches.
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
    constexpr int kInFlight = 4;
    for (unsigned first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      unsigned wanted[kInFlight];
      uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) wanted[i] = column_of(min(first + i * blockDim.x, end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) bits[i] = tile::load_bits(data, wanted[i], type);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned entry = first + i * blockDim.x;
        if (entry < end) candidates.keys[entry] = core::rank_key(tile::float_of_bits(bits[i], type));
      }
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
    switch (type) {
      case DType::kFloat32:
        return transpose_bits(compare<DType::kFloat32>(warp_first, lowest));
      case DType::kBFloat16:
        return transpose_bits(compare<DType::kBFloat16>(warp_first, lowest));
      default:
        return transpose_bits(compare<DType::kFloat16>(warp_first, lowest));
    }
  }

 private:
  /// Bit i is for column `warp_first + 32 i + lane`, so that a warp reads whole lines at any alignment.
  template <DType kType>
  FOVEAL_DEVICE uint32_t compare(unsigned warp_first, float lowest) const {
    using Bits = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;
    const Bits* const own = reinterpret_cast<const Bits*>(data) + warp_first + lane_index();
    const int left = columns.end - static_cast<int>(warp_first) - lane_index();
    uint32_t bits[kWordColumns];
#pragma unroll
    for (int i = 0; i < static_cast<int>(kWordColumns); ++i)
      bits[i] = i * kWarpSize < left ? own[i * kWarpSize] : 0;
    uint32_t word = 0;
#pragma unroll
    for (unsigned i = 0; i < kWordColumns; ++i) {
      if (tile::float_of_bits(bits[i], kType) >= lowest) word |= 1U << i;
    }
    return word;
  }
};

}  // namespace foveal::cuda
