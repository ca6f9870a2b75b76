// The walk over a tile's keys: cutting them into blocks, and finding each row.
#pragma once

#include "core/plan.h"
#include "cuda/pipeline/block_header.cuh"
#include "cuda/pipeline/early_reads.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::pipeline {

/// How the keys of one list lead to rows. Sparse, paged and contiguous calls all take this form, so that
/// finding a row needs no branch: a loader's warps are few, and each branch costs them some thirty cycles.
struct Gather {
  core::KvCache cache;
  int64_t entry_stride;  ///< In bytes, along the index list or the page table.
  core::Divisor keys_per_entry;
  unsigned entry_limit;
  unsigned entry_bits;  ///< That hold the slot or the page. A shared list's readers lie above them.
  bool is_int64;
  tile::Encoding encoding;

  Gather(const core::AttentionProblem& problem, const core::KvCache& source, const core::IndexLists& lists)
      : cache(source), encoding(tile::encoding_of(source)) {
    const core::IndexArray& entries = problem.is_sparse ? lists.indices : problem.batch.page_table;
    is_int64 = entries.is_int64;
    entry_stride = entries.strides[problem.is_sparse ? 2 : 1];
    keys_per_entry = problem.is_sparse ? core::Divisor(1) : source.page_size;
    entry_limit = static_cast<unsigned>(problem.is_sparse ? source.slots : source.pages);
    entry_bits = problem.has_shared_lists ? (1U << core::SharedEntry::kSlotBits) - 1 : ~0U;
  }
};

/// For the keys before `Request::extra_begin`, and for the others.
struct Gathers {
  Gather of_list[2];
  EarlyReads early_reads;

  Gathers(const core::AttentionProblem& problem, const core::PlanView& plan)
      : of_list{{problem, problem.k, problem.lists},
                problem.has_extra_cache() ? Gather(problem, problem.extra, problem.extra_lists)
                                          : Gather(problem, problem.k, problem.lists)},
        early_reads(problem, plan) {}

  bool has_one_encoding() const { return of_list[0].encoding == of_list[1].encoding; }

  /// The smallest that reads both lists.
  tile::Repertoire repertoire() const {
    const auto needed = [](const Gather& gather) {
      if (gather.encoding == tile::Encoding::k16Bit) return tile::Repertoire::k16Bit;
      const bool is_usual = gather.encoding == tile::usual_encoding(gather.cache.width);
      return is_usual ? tile::Repertoire::kUsualFormat : tile::Repertoire::kAll;
    };
    return core::greater(needed(of_list[0]), needed(of_list[1]));
  }
};

/// A tile, and what is the same for all its blocks.
struct ListedTile : core::Tile {
  const uint8_t* entries[2];  ///< Where each list's entry for key 0 is, or would be. Null if there is none.
  core::Range unmasked;       ///< The keys that all rows see.

  template <core::Masking kMasking = core::Masking::kAll>
  static FOVEAL_DEVICE ListedTile of(const core::AttentionProblem& problem, const core::Tile& tile) {
    const core::Request& request = tile.request;
    ListedTile listed{tile, {}, tile.keys};
    if (problem.is_dense<kMasking>() & !tile.keys.empty())
      listed.unmasked = problem.mask.keys_of_all<kMasking>(request, problem.queries_of(tile.rows));
    if (!problem.is_dense<kMasking>()) {
      const int outer = problem.q.batch_tokens.quotient(request.index);
      const int inner = problem.q.batch_tokens.remainder(request.index);
      listed.entries[0] = problem.lists.indices.address(outer, inner);
      listed.entries[1] = problem.extra_lists.indices.address(outer, inner, -request.extra_begin);
    } else if (problem.batch.page_table.present()) {
      listed.entries[0] = listed.entries[1] =
          problem.batch.page_table.address(problem.table_row<kMasking>(request));
    }
    return listed;
  }
};

inline constexpr int kNoEntry = -1;

struct FoundKey {
  core::Place place;
  uint8_t readers;  ///< For its block's header.
};

/// Some of a tile's keys. They stay within one index list, so they have one format.
class KeySpan {
 public:
  /// At most `most` keys from `first` on. A tile without keys still has one, empty, span.
  FOVEAL_DEVICE KeySpan(const Gathers& gathers, const ListedTile& tile, int first, int most) : tile_(tile) {
    const core::Request& request = tile.request;
    const bool is_second = first >= request.extra_begin;
    gather_ = &gathers.of_list[is_second ? 1 : 0];
    entries_ = is_second ? tile.entries[1] : tile.entries[0];
    keys_ = {first,
             first + min(most, min(tile.keys.end, is_second ? core::kMaxInt : request.extra_begin) - first)};
    listed_keys_ = min(keys_.end, is_second ? core::kMaxInt : request.main_keys) - first;
  }

  FOVEAL_DEVICE core::Range keys() const { return keys_; }
  FOVEAL_DEVICE const core::KvCache& cache() const { return gather_->cache; }
  FOVEAL_DEVICE tile::Encoding encoding() const { return gather_->encoding; }

  /// The `n`th run of `size` keys. Past the end it is empty.
  FOVEAL_DEVICE core::Range block(int n, int size) const {
    const int begin = keys_.begin + min(n * size, keys_.size());
    return {begin, begin + min(size, keys_.end - begin)};
  }

  FOVEAL_DEVICE BlockFacts facts(int n, int size) const {
    const core::Range keys = block(n, size);
    return {keys.begin, keys.end == tile_.keys.end,
            static_cast<bool>((keys.begin < tile_.unmasked.begin) | (keys.end > tile_.unmasked.end)),
            encoding()};
  }

  /// Starts reading what `find` needs for the `n`th key: its entry's low word. A contiguous cache counts as
  /// one page.
  FOVEAL_DEVICE int fetch_entry(const core::AttentionProblem& problem, int n) const {
    const bool is_listed = n < listed_keys_;
    const int only_page = problem.batch.cu_seqlens_k.present() ? 0 : tile_.request.index;
    int entry = is_listed ? only_page : kNoEntry;
    ptx::load_global_if(is_listed & (entries_ != nullptr), entry, entry_address(n));
    return entry;
  }

  /// The same for a sparse call, in half the code.
  FOVEAL_DEVICE int fetch_index(int n) const {
    int entry = kNoEntry;
    ptx::load_global_if(n < listed_keys_, entry,
                        entries_ + static_cast<unsigned>(key(n)) * gather_->entry_stride);
    return entry;
  }

  FOVEAL_DEVICE void prefetch_entry(int n) const {
    ptx::prefetch_to_l2_if((n < listed_keys_) & (entries_ != nullptr), entry_address(n));
  }

  FOVEAL_DEVICE bool may_lead_to_row(int entry) const {
    return (entry & gather_->entry_bits) < gather_->entry_limit;
  }

  FOVEAL_DEVICE FoundKey find(const core::AttentionProblem& problem, int n, int entry) const {
    bool exists = may_lead_to_row(entry);
    // The high word came into the cache with the low one, and has held no register since.
    if (gather_->is_int64) {
      int high = 0;
      ptx::load_global_if(exists, high, entry_address(n) + sizeof(entry));
      exists &= high == 0;
    }
    const int position =
        problem.is_sparse ? static_cast<int>(entry & gather_->entry_bits) : key(n, tile_.request.first_key);
    const int page = problem.is_sparse ? cache().page_size.quotient(position) : entry;
    return {{exists ? page : -1, cache().page_size.remainder(position)},
            static_cast<uint8_t>(exists ? core::SharedEntry{entry | gather_->entry_bits}.readers() : 0)};
  }

 private:
  /// Past the span's end it may wrap round; such keys are never read.
  FOVEAL_DEVICE int key(int n, int offset = 0) const {
    return static_cast<int>(static_cast<unsigned>(keys_.begin) + n + offset);
  }

  FOVEAL_DEVICE const uint8_t* entry_address(int n) const {
    return entries_ + gather_->keys_per_entry.quotient(key(n)) * gather_->entry_stride;
  }

  const ListedTile& tile_;
  const Gather* gather_;
  const uint8_t* entries_;
  core::Range keys_;
  int listed_keys_;
};

/// A row's address, found by one lane and copied by others. It is null if there is no row.
class RowSource {
 public:
  RowSource() = default;
  FOVEAL_DEVICE explicit RowSource(const uint8_t* row) : row_(row) {}

  FOVEAL_DEVICE RowSource(const core::KvCache& cache, core::Place place, int head) {
    const uint8_t* const row = cache.row(place, head);
    row_ = place.exists() ? row : nullptr;
    to_scales_ = static_cast<int>(cache.scales(place, head) - row);
  }

  FOVEAL_DEVICE bool exists() const { return row_ != nullptr; }

  /// The row that `lane` found. By the whole warp.
  FOVEAL_DEVICE const uint8_t* row_of(int lane) const { return from_lane(row_, lane); }

  /// This lane's row.
  template <tile::Encoding kEncoding, int kWidth>
  FOVEAL_DEVICE void prefetch() const {
    constexpr core::PackedLayout kLayout = tile::kLayoutOf<kEncoding, kWidth>;
    constexpr int kBytes = kLayout.token_bytes() - (kLayout.scales_follow_page ? kLayout.scale_bytes : 0);
    if (!exists()) return;
#pragma unroll
    for (int byte = 0; byte < kBytes + tile::kLineBytes - tile::kChunkBytes; byte += tile::kLineBytes)
      ptx::prefetch_to_l2(row_ + core::lesser(byte, kBytes - 1));
    if constexpr (kLayout.scales_follow_page) ptx::prefetch_to_l2(row_ + to_scales_);
  }

  /// Its scales, in the encodings that keep them apart.
  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE const uint8_t* scales_of(const uint8_t* row, int lane) const {
    constexpr bool kApart = tile::kLayoutOf<kEncoding, 512>.scales_follow_page;
    return kApart ? row + __shfl_sync(kAllLanes, to_scales_, lane) : nullptr;
  }

 private:
  const uint8_t* row_ = nullptr;
  int to_scales_ = 0;
};

/// `row` counts from the start of the tile. `of_tail` asks for the row that holds its columns from
/// `kTailColumn` on.
FOVEAL_DEVICE RowSource query_source(const core::AttentionProblem& problem, const core::Tile& tile, int row,
                                     bool of_tail = false) {
  if (row >= tile.rows.size()) return {};
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, tile.rows.begin + row);
  const uint8_t* const tail = problem.q_tail.row(query.token, query.head);
  const uint8_t* const start = problem.q.row(query.token, query.head);
  return RowSource(of_tail ? tail : start);
}

/// Why `RowLoader` can't read this call's caches, or null.
inline const char* gathering_refusal(const core::AttentionProblem& problem) {
  const auto is_readable = [&](const core::KvCache& cache) {
    return tile::is_loadable(cache) && cache.scales_offset <= core::kMaxInt;
  };
  if (!is_readable(problem.k) || !is_readable(problem.v) ||
      (problem.has_extra_cache() && !is_readable(problem.extra))) {
    return "needs cache rows that start and end at multiples of 16 bytes";
  }
  return nullptr;
}

}  // namespace foveal::cuda::pipeline
