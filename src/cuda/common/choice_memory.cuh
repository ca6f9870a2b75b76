// What a crew of top-k keeps in shared memory, and how it turns its marks into a list.
#pragma once

#include "cuda/common/row_output.cuh"
#include "cuda/common/score_bins.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE int bit_width(uint32_t bits) { return 32 - __clz(static_cast<int>(bits)); }

/// A crew's shared memory. A pool follows it: a bit for each column of the slice, and then, if there is room,
/// a byte for each vector of scores.
struct ChoiceMemory {
  static constexpr int kMostCandidates = 256;
  static constexpr int kListed = 2048;
  static constexpr int kLeastPoolBytes = kSharedMarkColumns / 8;
  static constexpr int kFirstBin = 4;  ///< Where bin 1 lies, so that vectors of bins are aligned.

  /// What the bins have settled.
  struct alignas(16) Cut {
    int bin;
    int size;         ///< Of that bin, over the team.
    int needed;       ///< How many of its columns are among the best.
    int first_slot;   ///< Of this block's candidates among the team's.
    int first_place;  ///< How many columns of earlier blocks are known to be among the best.
    int own_size;     ///< The candidates that this block has found.
  };

  union {
    struct {
      /// Once the cut is found, the columns of this block's candidates.
      alignas(16) int histogram[kFirstBin + kBins];
      uint4 candidates[kMostCandidates];  ///< Of the cut's bin: x and y are an order, z the column.
    } search;
    int listed[kListed];
  };
  int warp_totals[kWarpSize];
  alignas(16) ScoreBins bins;
  Cut cut;

  /// Of the pool, for a slice of so many columns.
  static FOVEAL_HD uint32_t wanted_bytes(uint32_t columns) {
    return core::ceil_div(columns, kStripColumns) * (kStripColumns / 8 + kStripColumns / Strip::kVector);
  }
  FOVEAL_DEVICE uint32_t* pool() { return reinterpret_cast<uint32_t*>(this + 1); }
};

/// Each thread lists an equal run of the marks, and then the crew writes the list in whole lines.
/// They stand for `size` columns from `begin` on, and it returns how many are set. `kRun` is 0 unless it is
/// known.
template <unsigned kRun, class MarkWord>
FOVEAL_DEVICE int write_marked(const MarkWord& mark_word, unsigned begin, unsigned size,
                               const int& first_place, Crew crew, ChoiceMemory& shared,
                               const RowOutput& output) {
  const unsigned run = kRun != 0 ? kRun : 1U << max(bit_width(size - 1) - (bit_width(crew.threads()) - 1), 0);
  const unsigned own_begin = crew.thread() * run;
  const unsigned own_end = min(own_begin + run, size);
  const uint32_t run_mask = __funnelshift_lc(~0U, 0, run);
  const auto for_each_word = [&](const auto& visit) {
#pragma unroll 1
    for (unsigned column = own_begin; column < own_end; column += kWordColumns) {
      visit(column, mark_word(column / kWordColumns) >> column % kWordColumns & run_mask);
      if (kRun != 0) break;
    }
  };

  int own = 0;
  for_each_word([&](unsigned, uint32_t word) { own += __popc(word); });
  const int in_warp = __reduce_add_sync(kAllLanes, own);
  if (lane_index() == 0) shared.warp_totals[crew.warp] = in_warp;
  int before = tile::warp_sum_before(own);
  crew.sync();
  const int warp_total = lane_index() < crew.warps ? shared.warp_totals[lane_index()] : 0;
  before += __reduce_add_sync(kAllLanes, lane_index() < crew.warp ? warp_total : 0);
  const auto total = static_cast<unsigned>(__reduce_add_sync(kAllLanes, warp_total));

#pragma unroll 1
  for (unsigned first = 0; first < total; first += ChoiceMemory::kListed) {
    if (first > 0) crew.sync();
    unsigned place = before - first;
    if (place < ChoiceMemory::kListed || place + own < place) {
      for_each_word([&](unsigned column, uint32_t word) {
        place += __popc(word);
#pragma unroll 1
        for (unsigned entry = place - 1; word != 0; --entry) {
          const int bit = bit_width(word) - 1;
          word ^= 1U << bit;
          if (entry < ChoiceMemory::kListed) shared.listed[entry] = static_cast<int>(begin + column) + bit;
        }
      });
    }
    crew.sync();
    output.write<kRun != 0 ? 1 : 4>(crew, first_place + static_cast<int>(first),
                                    min(total - first, ChoiceMemory::kListed),
                                    [&](unsigned i) { return shared.listed[i]; });
  }
  return static_cast<int>(total);
}

}  // namespace foveal::cuda
