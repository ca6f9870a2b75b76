// Where a request's keys are cut, as far as that follows from the request alone.
#pragma once

#include "core/portable.h"

namespace foveal::core {

inline constexpr int kMaxSplits = 1024;

/// Under `batch_invariant`, longer requests are never split, and shorter ones get longer pieces before they
/// get more than so many.
inline constexpr int kMaxInvariantQueries = 16;
inline constexpr int kMaxInvariantPieces = 128;

enum class Splitting : uint8_t {
  kByCost,        ///< Wherever one worker's share ends.
  kByCount,       ///< Each request into `value` pieces of nearly equal sizes.
  kBySize,        ///< At the multiples of `value`.
  kByEqualCount,  ///< Into `value` pieces of one size, or fewer.
  kByLength,      ///< At the multiples of a size that starts at `value` and grows with the request.
};

/// `count` pieces of `size` keys from `origin` on.
struct EvenCuts {
  int origin = 0;
  int size = kMaxInt;
  int count = 1;

  FOVEAL_HD static EvenCuts covering(Range keys, int origin, int size) {
    return {origin, size, greater(ceil_div(keys.end - origin, size), 1)};
  }

  FOVEAL_HD Range piece(int index) const {
    const int begin = origin + index * size;
    return {begin, begin + lesser(size, kMaxInt - begin)};
  }
};

struct SplitRule {
  Splitting splitting = Splitting::kByCost;
  int value = 0;
  int key_block = 1;
  int longest_sum = kMaxInt;    ///< As in `Tiling`.
  int longest_uncut = kMaxInt;  ///< A request of so many keys has no even cuts.

  /// Whether a request's pieces are the same, and so its bits, if one worker takes them all.
  FOVEAL_HD bool has_even_cuts() const { return splitting >= Splitting::kBySize; }

  /// `keys` are those that any of the request's queries see.
  FOVEAL_HD EvenCuts even_cuts(Range keys, int queries) const {
    if (!has_even_cuts() || keys.empty()) return {};
    int size = value;
    if (splitting == Splitting::kByEqualCount) {
      size = lesser(ceil_div(ceil_div(keys.size(), key_block), value), longest_sum / key_block) * key_block;
    } else if (splitting == Splitting::kByLength) {
      if (queries > kMaxInvariantQueries) return {};
      FOVEAL_ROLLED
      while (size <= longest_sum / 2 && (keys.size() - 1) / kMaxInvariantPieces >= size) size *= 2;
    }
    return EvenCuts::covering(
        keys, splitting == Splitting::kByEqualCount ? keys.begin : keys.begin / size * size, size);
  }

  friend bool operator==(const SplitRule&, const SplitRule&) = default;
};

}  // namespace foveal::core
