// What the kernels that gather their keys share: cutting a tile's keys into blocks, and finding each row.
#pragma once

#include "core/kernel.h"
#include "core/plan.h"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm90 {

/// The block of at most `kKeys` that starts at `key`. It stays within one index list, so it has one format.
/// A tile without keys still has one, empty, block.
template <int kKeys>
FOVEAL_DEVICE core::Range block_at(const core::Tile& tile, int key) {
  const int limit =
      key < tile.request.extra_begin ? min(tile.keys.end, tile.request.extra_begin) : tile.keys.end;
  return {key, key + min(kKeys, limit - key)};
}

/// Whether some of the tile's rows don't see all of the block.
FOVEAL_DEVICE bool is_on_edge(const core::AttentionProblem& problem, const core::Tile& tile,
                              core::Range block) {
  if (problem.visibility.is_unbounded() || block.empty()) return false;
  const core::Range seen_by_all = problem.visibility.keys_of_all(tile.request, problem.queries_of(tile.rows));
  return block.begin < seen_by_all.begin || block.end > seen_by_all.end;
}

FOVEAL_DEVICE const core::KvCache& cache_of(const core::AttentionProblem& problem, const core::Tile& tile,
                                            int key) {
  return problem.is_extra(tile.request, key) ? problem.extra : problem.k;
}

/// A row's address, found by one lane and copied by others. It is null if there is no row.
class RowSource {
 public:
  RowSource() = default;
  FOVEAL_DEVICE explicit RowSource(const uint8_t* row) : row_(row) {}

  FOVEAL_DEVICE RowSource(const core::KvCache& cache, core::Place place, int head) {
    if (!place.exists()) return;
    row_ = cache.row(place, head);
    to_scales_ = static_cast<int>(cache.scales(place, head) - row_);
  }

  FOVEAL_DEVICE bool exists() const { return row_ != nullptr; }

  /// Starts copying the row that `lane` found. By the whole warp.
  template <class Loader>
  FOVEAL_DEVICE void copy(const Loader& loader, int lane, int columns) const {
    loader.copy(row_of(lane), columns);
  }

  template <tile::Encoding kEncoding, class Loader>
  FOVEAL_DEVICE void copy_quantised(const Loader& loader, int lane, int columns) const {
    const uint8_t* const row = row_of(lane);
    const int to_scales = kEncoding == tile::Encoding::kV4Fp8 ? __shfl_sync(kAllLanes, to_scales_, lane) : 0;
    loader.template copy_quantised<kEncoding>(row, row + to_scales, columns);
  }

 private:
  FOVEAL_DEVICE const uint8_t* row_of(int lane) const {
    return reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(row_), lane));
  }

  const uint8_t* row_ = nullptr;
  int to_scales_ = 0;
};

/// `row` counts from the start of the tile.
FOVEAL_DEVICE RowSource query_source(const core::AttentionProblem& problem, const core::Tile& tile, int row) {
  if (row >= tile.rows.size()) return {};
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, tile.rows.begin + row);
  return RowSource(problem.q.row(query.token, query.head));
}

inline bool has_extra_cache(const core::AttentionProblem& problem) { return problem.extra_lists.count > 0; }

inline bool is_quantised(const core::AttentionProblem& problem) {
  return tile::encoding_of(problem.k) != tile::Encoding::k16Bit ||
         (has_extra_cache(problem) && tile::encoding_of(problem.extra) != tile::Encoding::k16Bit);
}

/// The most dynamic shared memory that a Hopper block can have.
inline constexpr int kSharedLimit = 227 * 1024;

/// Why the loaders can't read this call's caches, or null.
inline const char* loading_refusal(const core::AttentionProblem& problem, const core::Target& target) {
  if (problem.q.type == DType::kFloat32) return "takes bf16 and fp16";
  if (target.shared_bytes < kSharedLimit) return "needs all of Hopper's shared memory";
  const auto is_readable = [&](const core::KvCache& cache) {
    const bool known = cache.is_packed() ? problem.is_latent && cache.format != KvFormat::kIndexFp8
                                         : cache.is_e4m3() || cache.type == problem.q.type;
    return known && tile::is_loadable(cache) && cache.scales_offset <= core::kMaxInt;
  };
  if (!is_readable(problem.k) || !is_readable(problem.v) ||
      (has_extra_cache(problem) && !is_readable(problem.extra))) {
    return "needs cache rows that start and end at multiples of 16 bytes";
  }
  if (problem.k.is_e4m3() != problem.v.is_e4m3()) return "needs keys and values of one type";
  return nullptr;
}

}  // namespace foveal::cuda::sm90
