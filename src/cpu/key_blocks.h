// A block of keys: where they lie, and their rows in a form that the products can read.
#pragma once

#include <algorithm>

#include "core/kv_cache.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"

namespace foveal::cpu {

inline constexpr int kMaxBlockKeys = 128;
/// Floats that hold the scores of any panel against any block.
inline constexpr int kBlockScores = kMaxBlockKeys * kMaxPitch;

/// So many of the largest blocks take a fraction of a second with the slowest instruction set.
inline constexpr int kBlocksBetweenPolls = 8;

/// Keys in a block that is converted to fp32, by the floats in a key and its value. Both are multiples of
/// every register tile; the smaller leaves room in L2 for the queries and their sums.
inline int converted_block_keys(int floats) { return floats <= 512 ? 96 : 48; }

/// Holds only keys that have a place.
struct KeyBlock {
  int count = 0;
  int first_key = 0;  ///< The others follow it without a gap, except in an index list.
  bool is_extra = false;
  core::Place places[kMaxBlockKeys];

  core::Range keys() const { return {first_key, first_key + count}; }
  /// Where some of its keys lie in the block.
  core::Range part(core::Range keys) const { return {keys.begin - first_key, keys.end - first_key}; }

  /// Takes up to `limit` keys from the front of `keys`. The block is empty only if none has a place.
  template <class PlaceOf>
  void gather(core::Range& keys, int limit, bool allows_gaps, const PlaceOf& place_of) {
    int found = 0;
    int key = keys.begin;
    for (; key < keys.end && found < limit; ++key) {
      const core::Place place = place_of(key);
      if (place.exists()) {
        if (found == 0) first_key = key;
        places[found++] = place;
      } else if (found > 0 && !allows_gaps) {
        break;
      }
    }
    count = found;
    keys.begin = key;
  }

  /// Lists the rows of some heads, in spans that are as long as the layout allows.
  void prefetch(const core::KvCache& cache, core::Range heads, Prefetcher& prefetcher) const {
    const core::PackedLayout layout = core::packed_layout(cache.format);
    const int scales_apart = cache.is_packed() && layout.scales_follow_page ? layout.scale_bytes : 0;
    const int64_t bytes = cache.is_packed() ? layout.token_bytes() - scales_apart
                                            : cache.width * core::element_bytes(cache.type);
    const int adjoining_heads = cache.head_stride == bytes && scales_apart == 0 ? heads.size() : 1;
    const bool rows_adjoin = cache.row_stride == bytes * adjoining_heads;
    for (int key = 0, rows = 0; key < count; key += rows) {
      rows = rows_adjoin ? neighbours_from(key) : 1;
      for (int head = heads.begin; head < heads.end; head += adjoining_heads) {
        prefetcher.add(cache.row(places[key], head), bytes * adjoining_heads * rows);
        if (scales_apart > 0) prefetcher.add(cache.scales(places[key], head), int64_t{scales_apart} * rows);
      }
    }
  }

 private:
  /// How many keys, starting with `first`, lie in consecutive rows of one page.
  int neighbours_from(int first) const {
    int end = first + 1;
    while (end < count && places[end].page == places[first].page &&
           places[end].row == places[end - 1].row + 1)
      ++end;
    return end - first;
  }
};

/// Hands out the rows of one block at a time.
class BlockReader {
 public:
  BlockReader(Scratch& scratch, int width, int most_keys)
      : stride_(padded_stride(width)), converted_(scratch.take<float>(int64_t{most_keys} * stride_)) {}

  /// Narrow panels read a plain cache where it lies. Any other row is converted, and padded to whole vectors.
  void open(const core::KvCache& cache, const KeyBlock& block, bool for_wide_panels) {
    cache_ = &cache;
    block_ = &block;
    padded_width_ = core::round_up(cache.width, routines().lanes);
    in_place_ = !for_wide_panels && !cache.is_packed() && !cache.is_e4m3() && padded_width_ == cache.width;
    for (int key = 0; key < block.count; ++key) {
      starts_[key] = in_place_ ? cache.row(block.places[key]) : reinterpret_cast<uint8_t*>(converted(key));
    }
  }

  BlockRows read(int head, DType rounding) {
    if (in_place_) return {starts_, head * cache_->head_stride, block_->count, cache_->type};
    for (int key = 0; key < block_->count; ++key) {
      load_cache_row(*cache_, block_->places[key], head, rounding, converted(key));
      std::fill(converted(key) + cache_->width, converted(key) + padded_width_, 0.0F);
    }
    return {starts_, 0, block_->count, DType::kFloat32};
  }

 private:
  float* converted(int key) const { return converted_ + key * stride_; }

  int64_t stride_;
  float* converted_;
  const core::KvCache* cache_ = nullptr;
  const KeyBlock* block_ = nullptr;
  int padded_width_ = 0;
  bool in_place_ = false;
  const uint8_t* starts_[kMaxBlockKeys];
};

}  // namespace foveal::cpu
