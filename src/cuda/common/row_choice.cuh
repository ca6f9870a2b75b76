// Exact top-k of one row, by a team of blocks that each take a slice of it.
//
//   sample -> count into bins -> find the bin of the cut -> mark the columns above it -> rank those in it ->
//   write
//
// If that bin holds too many columns to rank, it is cut into finer bins, by key and in the end by column.
#pragma once

#include "cuda/common/choice_memory.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {

/// The columns of a row that fall to one block of a team.
struct Slice {
  unsigned begin;  ///< A multiple of `kWordColumns`, unless the slice is empty.
  unsigned size;

  /// The most that any block gets: a multiple of `unit`.
  static FOVEAL_DEVICE unsigned most_columns(core::Range row, int team_bits, unsigned unit) {
    return ((row.end - origin(row) - 1) / unit >> team_bits) * unit + unit;
  }

  FOVEAL_DEVICE Slice(core::Range row, int rank, unsigned most)
      : begin(min(origin(row) + rank * most, static_cast<unsigned>(row.end))),
        size(min(most, row.end - begin)) {}

 private:
  static FOVEAL_DEVICE unsigned origin(core::Range row) { return row.begin & ~(kWordColumns - 1); }
};

/// Of equal scores, that of the lower key wins.
struct ColumnsAsKeys {
  static FOVEAL_DEVICE unsigned key_of(unsigned column) { return column; }
  static FOVEAL_DEVICE int end_of(core::Range columns) { return columns.end; }
};

/// Every thread of the team makes one and calls `run`. `Held` is `Strip` or `ShortStrip`.
template <class Held, bool kVectors, class Team, class Keys = ColumnsAsKeys>
class RowChoice {
 public:
  /// The row has more than `count` columns. `row_marks` has a word for each 32 columns from column 0 on, and
  /// is used if the slice has more than `kSharedMarkColumns`.
  FOVEAL_DEVICE RowChoice(const ScoreRow<kVectors>& row, uint32_t* row_marks, Crew crew, Team& team,
                          ChoiceMemory& shared, unsigned pool_bytes, Keys keys = {})
      : row_(row), keys_(keys), crew_(crew), team_(team), shared_(shared), row_marks_(row_marks) {
    const Slice slice(row.columns, team.rank(),
                      Slice::most_columns(row.columns, team.size_bits(), kHeldColumns));
    begin_ = slice.begin;
    size_ = slice.size;
    keeps_peaks_ = kVectors && ChoiceMemory::wanted_bytes(size_) <= pool_bytes;
  }

  /// A barrier must lie between this and the next use of the shared memory. With `ShortStrip` it gives up
  /// where the cut's bin is crowded, and returns false in every block.
  FOVEAL_DEVICE bool run(const RowOutput& output) {
    if (!mark_best(output.selection.count)) return false;
    if (size_ > 0) {
      write_marked<Held::kIsShort ? Held::kScores : 0>([&](unsigned word) { return marks()[word]; }, begin_,
                                                       size_, shared_.cut.first_place, crew_, shared_,
                                                       output);
    }
    return true;
  }

  /// The first half of `run`. It ends with a barrier.
  FOVEAL_DEVICE bool mark_best(int count) {
    Held strip;
    const unsigned last = count_scores(count, strip);
    find_cut();
    const int bin = shared_.cut.bin;
    const float low = bin > 0 ? shared_.bins.edge(bin) : core::not_a_number();
    const float high = bin < kBins ? shared_.bins.edge(bin + 1) : core::not_a_number();
    if (__builtin_expect(bin > 0 && shared_.cut.size <= ChoiceMemory::kMostCandidates, 1)) {
      mark(strip, last, low, high);
    } else if constexpr (Held::kIsShort) {
      return false;
    } else {
      refine_and_mark(low, high);
    }
    ptx::allow_next_kernel();
    rank_candidates();
    return true;
  }

 private:
  /// A score's key above its column's complement: no two columns have the same, and the highest is the best.
  using Order = uint64_t;

  struct Orders {
    Order lowest;
    Order highest;
  };

  static constexpr unsigned kHeldColumns = kWarpSize * Held::kScores;

  /// From one of a warp's strips to its next.
  FOVEAL_DEVICE unsigned step() const { return crew_.warps * kHeldColumns; }

  FOVEAL_DEVICE uint32_t* marks() const {
    return Held::kIsShort || size_ <= kSharedMarkColumns ? shared_.pool()
                                                         : row_marks_ + begin_ / kWordColumns;
  }

  /// The highest bin of each of the lane's vectors in a strip, in a byte. With these, the second sweep
  /// reads little of the row again.
  FOVEAL_DEVICE uint2& peaks(unsigned start) const {
    const unsigned mark_words = core::round_up(size_, kStripColumns) / kWordColumns;
    return reinterpret_cast<uint2*>(shared_.pool() + mark_words)[start / kWordColumns + lane_index()];
  }
  /// Byte 2 is the peak.
  static FOVEAL_DEVICE uint32_t scaled_for_peak(uint32_t bin) { return bin * (0xFF0000 / kBins); }

  FOVEAL_DEVICE int& bin_count(uint32_t bin) const {
    return (shared_.search.histogram + ChoiceMemory::kFirstBin - 1)[bin];
  }

  FOVEAL_DEVICE void clear_bins() const {
#pragma unroll 1
    for (int i = crew_.thread(); i < kBins / 4; i += crew_.threads())
      reinterpret_cast<int4*>(&bin_count(1))[i] = {};
  }

  /// Returns where in the slice the warp's last strip begins, which is still in `strip`.
  FOVEAL_DEVICE unsigned count_scores(int count, Held& strip) const {
    unsigned start = crew_.warp * kHeldColumns;
    // The last warp is the likeliest to have no strip.
    const bool samples = crew_.warp == crew_.warps - 1;
    RowSample sample;
    if (samples) sample.load(row_);
    if (start < size_) strip.load(row_, begin_ + start);
    if (samples) {
      const ScoreBins bins = sample.bins<!Held::kIsShort>(row_.type(), count, row_.columns.size());
      if (lane_index() == 0) {
        shared_.bins = bins;
        shared_.cut.needed = count;
        shared_.cut.first_place = 0;
      }
    }
    clear_bins();
    crew_.sync();
    if (start >= size_) return start;
    const ScoreBins bins = shared_.bins;
#pragma unroll 1
    while (true) {
      const unsigned ahead = start + step() + lane_index() * kWordColumns;
      if (!Held::kIsShort) row_.prefetch_if(ahead < size_, begin_ + ahead);
      uint32_t own_peaks[2] = {};
#pragma unroll
      for (int vector = 0; vector < Held::kScores / Strip::kVector; ++vector) {
        uint32_t peak = 0;
#pragma unroll
        for (int i = 0; i < Strip::kVector; ++i) {
          const uint32_t bin = bins.bin(strip.scores()[vector * Strip::kVector + i]);
          atomicAdd(&bin_count(bin), 1);
          peak = max(peak, bin);
        }
        own_peaks[vector / 4] = ptx::permute_bytes(own_peaks[vector / 4], scaled_for_peak(peak), 0x6321);
      }
      if (Held::kIsShort) return start;
      if (keeps_peaks_) peaks(start) = {own_peaks[0], own_peaks[1]};
      if (start + step() >= size_) return start;
      start += step();
      strip.load(row_, begin_ + start);
    }
  }

  /// One warp does the work. A lane stands for 32 bins, and then for one of those that hold the cut.
  FOVEAL_DEVICE void find_cut() {
    crew_.sync();
    if (crew_.warp == 0) {
      constexpr int kLaneVectors = kWarpSize / 4;
      const auto* const own_bins =
          reinterpret_cast<const int4*>(&bin_count(kBins + 1 - kWarpSize * (lane_index() + 1)));
      int own = 0;
#pragma unroll 4
      for (int i = 0; i < kLaneVectors; ++i) {
        const int4 counts = own_bins[i ^ lane_index() % kLaneVectors];  // No two lanes in one bank.
        own += counts.x + counts.y + counts.z + counts.w;
      }

      ChoiceMemory::Cut cut{kBins, 0, shared_.cut.needed, 0, shared_.cut.first_place, 0};
#pragma unroll 1
      for (int step = 0; step < 2; ++step) {
        const auto sums = team_.add_up(step, own);
        const bool wins = tile::warp_sum_before(sums.total) + sums.total < cut.needed;
        const int winners = __popc(__ballot_sync(kAllLanes, wins));
        cut.bin = max(cut.bin - (step == 0 ? kWarpSize * winners : winners), 0);
        own = cut.bin > lane_index() ? bin_count(cut.bin - lane_index()) : 0;
        cut.needed -= __reduce_add_sync(kAllLanes, wins ? sums.total : 0);
        cut.first_place += __reduce_add_sync(kAllLanes, wins ? sums.before : 0);
        cut.size = __shfl_sync(kAllLanes, sums.total, winners);
        cut.first_slot = __shfl_sync(kAllLanes, sums.before, winners);
      }
      if (lane_index() == 0) shared_.cut = cut;
    }
    crew_.sync();
  }

  FOVEAL_DEVICE void add_candidate(unsigned column) const {
    shared_.search.histogram[atomicAdd(&shared_.cut.own_size, 1)] = static_cast<int>(column);
  }

  /// Marks the columns that reach `high`, and makes candidates of those from `low` on. It goes backwards from
  /// the warp's last strip, since later ones are likelier to be in a cache.
  FOVEAL_DEVICE void mark(Held& strip, unsigned start, float low, float high) const {
    if (start >= size_) return;
    const auto load = [&] {
      if constexpr (!Held::kIsShort) {
        const uint2 own_peaks = keeps_peaks_ ? peaks(start) : uint2{~0U, ~0U};
        const uint32_t least = scaled_for_peak(shared_.cut.bin) >> 16;
        strip.load(row_, begin_ + start, [&](int vector) {
          return ((vector < 4 ? own_peaks.x : own_peaks.y) >> vector % 4 * 8 & 0xFF) >= least;
        });
      }
    };
#pragma unroll 1
    while (true) {
      if (!Team::kHoldsStrip) load();
      const uint32_t winners = strip.reaching(high);
      for (uint32_t open = strip.reaching(low) & ~winners; open != 0;) {
        const int place = bit_width(open) - 1;
        open ^= 1U << place;
        add_candidate(strip.column(place));
      }
      Held::store_marks(winners, marks() + start / kWordColumns, size_ - start);
      if (Held::kIsShort || start < step()) return;
      start -= step();
      if (Team::kHoldsStrip) load();
    }
  }

  /// Marks the columns for which `wins(column, key)`. A warp takes a few words at a time.
  template <class Wins>
  FOVEAL_DEVICE void mark_slowly(const Wins& wins) const {
    constexpr int kWords = 4;
#pragma unroll 1
    for (unsigned start = crew_.warp * kWords * kWordColumns; start < size_;
         start += kWords * crew_.threads()) {
      const unsigned own = begin_ + start + lane_index();
      uint32_t bits[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        bits[i] = row_.bits(min(own + i * kWordColumns, row_.columns.end - 1U));
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const unsigned column = own + i * kWordColumns;
        const bool takes_part = column - row_.columns.begin < static_cast<unsigned>(row_.columns.size());
        const uint32_t word = __ballot_sync(
            kAllLanes, takes_part && wins(column, core::rank_key(tile::float_of_bits(bits[i], row_.type()))));
        if (lane_index() == 0 && start + i * kWordColumns < size_) marks()[start / kWordColumns + i] = word;
      }
    }
  }

  /// Cuts the bin from `low` to `high` into bins of orders, again and again, until the cut's is small.
  FOVEAL_DEVICE void refine_and_mark(float low, float high) {
    constexpr uint32_t kFineBins = kBins / 2;
    const int column_bits = bit_width(keys_.end_of(row_.columns));
    const uint32_t column_mask = (1U << column_bits) - 1;
    const auto orders_of = [&](uint32_t lowest_key, uint32_t highest_key) {
      return Orders{Order{lowest_key} << column_bits, Order{highest_key} << column_bits | column_mask};
    };
    Orders open = orders_of(core::rank_key(low), core::rank_key(high) - 1);
    // A crowded bin is most likely one score many times over. So at first only that gets the fine bins, from
    // bin 2 on, and the rest of `open` one bin at either end.
    RowSample sample;
    sample.load(row_);
    const uint32_t likely = sample.key_within(row_.type(), core::rank_key(low), core::rank_key(high) - 1);
    Orders fine = likely != 0 ? orders_of(likely, likely) : open;
#pragma unroll 1
    for (bool is_last = false;; is_last = shared_.cut.size <= ChoiceMemory::kMostCandidates) {
      const Order per_bin = (fine.highest - fine.lowest) / kFineBins;
      const int shift =
          per_bin >> 32 != 0 ? 32 + bit_width(per_bin >> 32) : bit_width(static_cast<uint32_t>(per_bin));
      if (!is_last) {
        clear_bins();
        crew_.sync();
      }
      mark_slowly([&](unsigned column, uint32_t key) {
        const Order order = Order{key} << column_bits | (keys_.key_of(column) ^ column_mask);
        if (order < open.lowest || order > open.highest) return order > open.highest;
        if (is_last) {
          add_candidate(column);
        } else {
          const uint32_t bin = 2 + static_cast<uint32_t>((order - fine.lowest) >> shift);
          atomicAdd(&bin_count(order < fine.lowest ? 1 : order > fine.highest ? kBins : bin), 1);
        }
        return false;
      });
      if (is_last) return;
      find_cut();
      const int bin = shared_.cut.bin;
      if (bin == 1) {
        open.highest = fine.lowest - 1;
      } else if (bin == kBins) {
        open.lowest = fine.highest + 1;
      } else {
        open.lowest = fine.lowest + (static_cast<Order>(bin - 2) << shift);
        open.highest = min(open.lowest + ((Order{1} << shift) - 1), fine.highest);
      }
      fine = open;
    }
  }

  /// Every block gets all the candidates, and four lanes count those that are better than theirs.
  FOVEAL_DEVICE void rank_candidates() {
    constexpr int kLanes = 4;
    uint4* const candidates = shared_.search.candidates;
    crew_.sync();
    const ChoiceMemory::Cut cut = shared_.cut;
#pragma unroll 1
    for (int i = crew_.thread(); i >> team_.size_bits() < cut.own_size; i += crew_.threads()) {
      const int own = i >> team_.size_bits();
      const auto column = static_cast<unsigned>(shared_.search.histogram[own]);
      team_.publish(i - (own << team_.size_bits()), candidates[cut.first_slot + own],
                    {~keys_.key_of(column), core::rank_key(row_.score(column)), column, 0});
    }
    team_.wait_for_published(crew_, cut.size);

    const auto order_of = [&](int index) { return *reinterpret_cast<const Order*>(candidates + index); };
#pragma unroll 1
    for (int first = crew_.warp * (kWarpSize / kLanes); first < cut.size; first += crew_.threads() / kLanes) {
      const int own = first + lane_index() / kLanes;
      const uint4 candidate = candidates[min(own, cut.size - 1)];
      const Order order = Order{candidate.y} << 32 | candidate.x;
      int better = 0;
#pragma unroll 1
      for (int others = 0; others < cut.size; others += 4 * kLanes) {
#pragma unroll
        for (int i = 0; i < 4 * kLanes; i += kLanes) {
          const int other = others + i + lane_index() % kLanes;
          better += (order_of(other) > order) & (other < cut.size);
        }
      }
      better += __shfl_xor_sync(kAllLanes, better, 1);
      better += __shfl_xor_sync(kAllLanes, better, 2);
      if (lane_index() % kLanes != 0 || own >= cut.size || better >= cut.needed) continue;
      const unsigned place = candidate.z - begin_;
      if (own < cut.first_slot) atomicAdd(&shared_.cut.first_place, 1);
      if (place < size_) atomicAdd(&marks()[place / kWordColumns], 1U << place % kWordColumns);
    }
    crew_.sync();
  }

  const ScoreRow<kVectors> row_;
  const Keys keys_;
  const Crew crew_;
  Team& team_;
  ChoiceMemory& shared_;
  uint32_t* const row_marks_;
  unsigned begin_;  ///< Of the block's slice: a multiple of `kWordColumns`, unless it is empty.
  unsigned size_;
  bool keeps_peaks_;
};

}  // namespace foveal::cuda
