// Top-k of a row from its shortlist.
#pragma once

#include "cuda/common/row_choice.cuh"
#include "cuda/common/shortlist.cuh"

namespace foveal::cuda {

/// For `RowChoice`, whose columns are then the list's entries.
struct ListedKeys {
  const int* keys;
  int end;

  FOVEAL_DEVICE unsigned key_of(unsigned column) const { return keys[column]; }
  FOVEAL_DEVICE int end_of(core::Range /*columns*/) const { return end; }
};

/// The pool holds a bit for each entry, and then one for each key of a window.
class ShortlistChoice {
 public:
  static constexpr int kEntryWords = Shortlist::kCapacity / kWordColumns;
  static constexpr int kLeastPoolBytes = 4 * kEntryWords + kSharedMarkColumns / 8;

  FOVEAL_DEVICE ShortlistChoice(const Shortlist& list, Crew crew, ChoiceMemory& shared)
      : list_(list), crew_(crew), shared_(shared) {}

  /// Returns false if the list may lack some of the best keys.
  FOVEAL_DEVICE bool run(ShortlistSize size, core::Range seen, const RowOutput& output) const {
    if (size.entries > Shortlist::kCapacity ||
        size.entries - size.blanks < static_cast<unsigned>(output.selection.count))
      return false;
    const auto entries = static_cast<int>(size.entries);
    LoneBlock team;
    RowChoice<Strip, true, LoneBlock, ListedKeys>(
        {reinterpret_cast<const uint8_t*>(list_.scores), DType::kFloat32, {0, entries}}, nullptr, crew_, team,
        shared_, kLeastPoolBytes, {list_.keys, seen.end})
        .mark_best(output.selection.count);
    int written = 0;
#pragma unroll 1
    for (auto begin = static_cast<unsigned>(seen.begin); begin < static_cast<unsigned>(seen.end);
         begin += kSharedMarkColumns) {
      const unsigned keys = min(seen.end - begin, unsigned{kSharedMarkColumns});
      mark_keys(entries, begin, keys);
      written += write_marked<0>([&](unsigned word) { return key_marks(word); }, begin, keys, written, crew_,
                                 shared_, output);
      crew_.sync();
    }
    return true;
  }

 private:
  static constexpr int kVector = 4;

  /// `write_marked` gives each lane a long run of words, which would all start in one bank.
  FOVEAL_DEVICE uint32_t& key_marks(unsigned word) const {
    return shared_.pool()[kEntryWords + (word ^ word / kWarpSize % kWarpSize)];
  }

  /// Of the marked entries, those among so many keys from `begin` on.
  FOVEAL_DEVICE void mark_keys(int entries, unsigned begin, unsigned keys) const {
    constexpr int kInFlight = 4;
    auto* const vectors = reinterpret_cast<uint4*>(&key_marks(0));
#pragma unroll 1
    for (unsigned i = crew_.thread(); i < core::round_up(keys, kStripColumns) / kWordColumns / kVector;
         i += crew_.threads())
      vectors[i] = {};
    crew_.sync();
    const int step = crew_.threads() * kVector;
#pragma unroll 1
    for (int first = crew_.thread() * kVector; first < entries; first += kInFlight * step) {
      unsigned own[kInFlight][kVector];
      uint32_t marked[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int entry = min(first + i * step, entries - kVector);  // Marking twice does no harm.
        const uint4 vector = reinterpret_cast<const uint4*>(list_.keys)[entry / kVector];
        memcpy(own[i], &vector, sizeof(vector));
        marked[i] = shared_.pool()[entry / kWordColumns] >> entry % kWordColumns;
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kVector; ++i) {
        const unsigned place = own[i / kVector][i % kVector] - begin;
        if ((marked[i / kVector] >> i % kVector & 1) != 0 && place < keys)
          atomicOr(&key_marks(place / kWordColumns), 1U << place % kWordColumns);
      }
    }
    crew_.sync();
  }

  const Shortlist& list_;
  const Crew crew_;
  ChoiceMemory& shared_;
};

}  // namespace foveal::cuda
