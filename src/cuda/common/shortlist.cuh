// A long row's shortlist: the few of its scores that can be among the best. The others never leave the
// scorer.
//
//   score a sample -> each of 64 places keeps its peak -> one peak is the threshold -> list what reaches it
//
// The threshold is all but certainly below the cut. Top-k sees from a list's size when it wasn't.
#pragma once

#include "core/softmax.h"
#include "cuda/common/selection.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda {

/// In no order. A blank entry has a NaN, which no other has.
struct Shortlist {
  static constexpr int kCapacity = 15 * kMostShortlistCount / 2;

  float scores[kCapacity];
  int keys[kCapacity];
};

inline constexpr int kShortlistWords = sizeof(Shortlist) / sizeof(float);

/// Keys from all over a tile's span. They follow from the span alone, so all blocks that share a row find the
/// same threshold.
class KeySample {
 public:
  static constexpr int kPeaks = 64;

  FOVEAL_DEVICE explicit KeySample(core::Range span) : span_(span) {}

  /// Of keys. A peak then lies above the cut with a chance of about a fifth at most.
  static FOVEAL_DEVICE int blocks_for(unsigned keys) {
    return static_cast<int>(core::ceil_div(keys, 8U * kMostShortlistCount));
  }
  FOVEAL_DEVICE int blocks() const { return blocks_for(span_.size()); }

  /// Steps of the golden ratio spread evenly, however many there are.
  FOVEAL_DEVICE unsigned key(unsigned index) const {
    return span_.begin + __umulhi(index * 0x9E3779B9U, span_.size());
  }

  /// The threshold's rank among the peaks: fewer than so many lie above the cut in all but a few rows of a
  /// million.
  FOVEAL_DEVICE int rank(int count) const {
    const float share = fminf(__fdividef(static_cast<float>(count), static_cast<float>(span_.size())), 1);
    const auto draws = static_cast<float>(blocks() * (kKeyBlock / kPeaks));
    const float chance = 1 - core::power_of_two(draws * core::logarithm_base_two(1 - share));
    const float variance = fmaxf(kPeaks * chance * (1 - chance), 0x1p-20F);
    return static_cast<int>(kPeaks * chance + 4.5F * variance * rsqrtf(variance)) + 3;
  }

 private:
  core::Range span_;
};

/// The threshold that `own`, which is one of `peaks`, would be. NaN if it isn't.
FOVEAL_DEVICE float as_threshold(float own, const float (&peaks)[KeySample::kPeaks], int rank) {
  if (rank > KeySample::kPeaks) return -core::kInfinity;
  int higher = 0;
  int reaching = 0;
#pragma unroll 8
  for (const float peak : peaks) {
    higher += peak > own ? 1 : 0;
    reaching += peak >= own ? 1 : 0;
  }
  return higher < rank && reaching >= rank ? own : core::not_a_number();
}

/// Where some lanes of a warp add to a shortlist. They wait for each reservation, so those are long. All
/// methods are called by the whole warp.
class ShortlistWriter {
 public:
  /// `lanes` are those with the same list, or none if this one adds nothing.
  FOVEAL_DEVICE ShortlistWriter(Shortlist& list, ShortlistSize& size, unsigned lanes)
      : list_(list), size_(size), lanes_(lanes), earlier_lanes_(lanes & ((1U << lane_index()) - 1)) {}

  FOVEAL_DEVICE void append_if(bool wanted, float score, int key) {
    const unsigned votes = __ballot_sync(kAllLanes, wanted);
    unsigned slot = next_ + __popc(votes & earlier_lanes_);
    next_ += __popc(votes & lanes_);
    if (__any_sync(kAllLanes, next_ > end_)) [[unlikely]] {
      unsigned fresh = 0;
      if ((next_ > end_) & (earlier_lanes_ == 0)) fresh = atomicAdd(&size_.entries, kReserved);
      fresh = __shfl_sync(kAllLanes, fresh, __ffs(static_cast<int>(lanes_)) - 1);
      if (next_ > end_) {
        slot += slot >= end_ ? fresh - end_ : 0;
        next_ += fresh - end_;
        end_ = fresh + kReserved;
      }
    }
    store_if(wanted, slot, score, key);
  }

  FOVEAL_DEVICE void close() const {
    if ((next_ < end_) & (earlier_lanes_ == 0)) atomicAdd(&size_.blanks, end_ - next_);
#pragma unroll 1
    for (unsigned slot = next_ + __popc(earlier_lanes_); slot < end_; slot += __popc(lanes_))
      store_if(true, slot, core::not_a_number(), 0);
    __syncwarp();
  }

 private:
  static constexpr unsigned kReserved = 128;

  /// A list that overflows only goes on counting.
  FOVEAL_DEVICE void store_if(bool wanted, unsigned slot, float score, int key) const {
    if (!(wanted & (slot < Shortlist::kCapacity))) return;
    list_.scores[slot] = score;
    list_.keys[slot] = key;
  }

  Shortlist& list_;
  ShortlistSize& size_;
  const unsigned lanes_;
  const unsigned earlier_lanes_;
  unsigned next_ = 0;
  unsigned end_ = 0;  ///< Of the reservation.
};

}  // namespace foveal::cuda
