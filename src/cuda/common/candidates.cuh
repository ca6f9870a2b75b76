// The columns of a row that may yet be among its best, in ascending order, and how a block thins them out.
// Scores appear here as the unsigned keys of `core::rank_key`.
#pragma once

#include "cuda/tile/block_scan.cuh"

namespace foveal::cuda {

/// The best keys of a list are those above `key` and the first `ties` that equal it.
struct Cut {
  uint32_t key;
  int ties;
};

/// Every method is called by all threads of the block.
class Candidates {
 public:
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  /// A thread moves this many entries at a time; the capacity is a multiple of it.
  static constexpr int kVector = 4;

  struct Shared {
    alignas(16) int histogram[kBins];  ///< From the highest digit down. Zero between passes.
    tile::BlockScan::Storage scan;
    int boundary_digit;
    int boundary_needed;  ///< How many of the boundary bin's keys belong to the best.
    int boundary_size;
  };

  /// `lists` holds `capacity` keys and then as many columns, in shared or global memory.
  FOVEAL_DEVICE Candidates(Shared& shared, uint32_t* lists, int capacity)
      : keys(lists), columns(lists + capacity), capacity(capacity), scan(shared.scan), shared_(shared) {
    for (unsigned i = threadIdx.x; i < kBins / 4; i += blockDim.x)
      reinterpret_cast<int4*>(shared.histogram)[i] = {};
  }

  /// Finds the best `count` of the first `size` keys, digit by digit; it may let `slack` more through.
  /// A barrier must lie between writing the keys and this.
  FOVEAL_DEVICE Cut find_cut(int size, int count, int slack = 0) {
    Cut cut{0, count};
#pragma unroll 1
    for (int undecided = 32; undecided > 0; undecided -= kDigitBits) {
      const int shift = max(undecided - kDigitBits, 0);
      count_digits(size, cut.key, shift, 1U << (undecided - shift));
      __syncthreads();
      if (warp_index() == 0) find_boundary(cut.ties);
      __syncthreads();
      cut = {cut.key + (static_cast<uint32_t>(shared_.boundary_digit) << shift), shared_.boundary_needed};
      if (shared_.boundary_size - cut.ties <= slack) return {cut.key, size};
    }
    return cut;
  }

  /// Moves the best `count` of the first `size` entries to the front, in their order, and ends with a
  /// barrier. Returns a key that a later column must reach to displace one of them.
  FOVEAL_DEVICE uint32_t keep_best(int size, int count) {
    const Cut cut = find_cut(size, count);
    int above_so_far = 0;
    int tied_so_far = 0;
    for (unsigned round = 0; round < static_cast<unsigned>(size); round += kVector * blockDim.x) {
      const unsigned first = round + kVector * threadIdx.x;
      const int valid = static_cast<int>(size - first);
      Vector own_keys{};
      Vector own_columns{};
      if (valid > 0) {
        own_keys = *reinterpret_cast<const Vector*>(keys + first);
        own_columns = *reinterpret_cast<const Vector*>(columns + first);
      }
      // One scan serves both counts: the ties take the upper half.
      int tally = 0;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (i < valid && own_keys.at[i] >= cut.key) tally += own_keys.at[i] > cut.key ? 1 : 1 << 16;
      }
      const auto sums = scan(tally);
      int tied = tied_so_far + (sums.before >> 16);
      int place = above_so_far + (sums.before & 0xFFFF) + min(tied, cut.ties);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (i >= valid || own_keys.at[i] < cut.key) continue;
        if (own_keys.at[i] == cut.key && tied++ >= cut.ties) continue;
        keys[place] = own_keys.at[i];
        columns[place++] = own_columns.at[i];
      }
      above_so_far += sums.total & 0xFFFF;
      tied_so_far += sums.total >> 16;
    }
    __syncthreads();
    return cut.key + 1;
  }

  uint32_t* const keys;
  uint32_t* const columns;
  const int capacity;
  tile::BlockScan scan;

 private:
  struct alignas(4 * kVector) Vector {
    uint32_t at[kVector];
  };

  /// Counts the keys from `lowest` on, in `bins` bins of `1 << shift` keys.
  FOVEAL_DEVICE void count_digits(int size, uint32_t lowest, int shift, uint32_t bins) {
    for (unsigned first = kVector * threadIdx.x; first < static_cast<unsigned>(size);
         first += kVector * blockDim.x) {
      const Vector own = *reinterpret_cast<const Vector*>(keys + first);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const uint32_t digit = (own.at[i] - lowest) >> shift;
        if (first + i < static_cast<unsigned>(size) && digit < bins)
          atomicAdd(&shared_.histogram[kBins - 1 - digit], 1);
      }
    }
  }

  /// By one warp: finds the bin of the `rank`th best key, and clears the histogram. Each lane first adds up a
  /// span of bins, and then takes two bins of the span that holds the key.
  FOVEAL_DEVICE void find_boundary(int rank) {
    constexpr int kLaneVectors = kBins / kWarpSize / 4;
    static_assert(kBins == 2 * kWarpSize * kWarpSize);
    auto* const vectors = reinterpret_cast<int4*>(shared_.histogram);
    const int lane = lane_index();
    int in_stretch = 0;
#pragma unroll 8
    for (int i = 0; i < kLaneVectors; ++i) {
      const int4 bins = vectors[kLaneVectors * lane + (i ^ lane % 8)];  // No two lanes in one bank.
      in_stretch += bins.x + bins.y + bins.z + bins.w;
    }
    const int before_stretch = tile::warp_sum_before(in_stretch);
    const int span = __popc(__ballot_sync(kAllLanes, before_stretch + in_stretch < rank));
    const int pair = kWarpSize * span + lane;
    const int2 bins = reinterpret_cast<const int2*>(shared_.histogram)[pair];
    const int needed =
        rank - __shfl_sync(kAllLanes, before_stretch, span) - tile::warp_sum_before(bins.x + bins.y);
    if (needed > 0 && needed <= bins.x + bins.y) {
      const bool second = needed > bins.x;
      shared_.boundary_digit = kBins - 1 - 2 * pair - (second ? 1 : 0);
      shared_.boundary_needed = second ? needed - bins.x : needed;
      shared_.boundary_size = second ? bins.y : bins.x;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) vectors[kWarpSize * i + lane] = {};
  }

  Shared& shared_;
};

}  // namespace foveal::cuda
