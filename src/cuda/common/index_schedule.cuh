// Deals a scoring job to the blocks of a grid. Every block works the whole deal out for itself, which is
// quicker than a planning kernel.
//
// A tile is a few neighbouring tokens of one request. The tiles' key blocks are laid end to end, and each
// block of the grid takes an equal span:
//
//   tiles     | tile 0 .............. | tile 1 ... | tile 2 ......................... |
//   blocks    | block 0 ...... | block 1 ...... | block 2 ...... | block 3 .......... |
#pragma once

#include "cuda/common/selection.h"
#include "cuda/tile/block_scan.cuh"

namespace foveal::cuda {

struct Query {
  core::Request request;
  core::Range keys;  ///< That it sees.
};

/// It sees no keys unless the token belongs to this request.
FOVEAL_DEVICE Query query_of(const core::IndexProblem& problem, int request_index, int token) {
  const core::Request request = problem.batch.request(request_index);
  const int query = token - request.first_token;
  if (query < 0 || query >= request.queries) return {};
  return {request, problem.keys_of(request, query)};
}

FOVEAL_DEVICE Query locate_query(const core::IndexProblem& problem, int token) {
  const core::Batch& batch = problem.batch;
  int low = 0;
  if (batch.is_ragged()) {
    for (int high = batch.requests - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      if (batch.cu_seqlens_q(middle) <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
  } else {
    low = token / batch.queries;
  }
  return query_of(problem, low, token);
}

/// The part of one tile that falls to a block.
struct Segment {
  int first_row;  ///< The tile's first token, counted within the job.
  int rows;
  int request;
  int first_key;  ///< A multiple of `kKeyBlock`.
  int blocks;
  int end_key;  ///< No token of the tile sees this key or a later one.

  FOVEAL_DEVICE core::Range keys() const {
    return {first_key, static_cast<int>(min(first_key + static_cast<unsigned>(blocks) * kKeyBlock, end_key))};
  }
};

/// Lies in shared memory.
class IndexSchedule {
 public:
  /// By every thread of the block; it ends with a barrier.
  FOVEAL_DEVICE void build(const core::IndexProblem& problem, const ScoreJob& job, int tile_tokens) {
    const int rows = job.tokens.size();
    for (int row = static_cast<int>(threadIdx.x); row < rows; row += static_cast<int>(blockDim.x)) {
      const int token = job.tokens.begin + row;
      const Query query = locate_query(problem, token);
      const int first = max(query.request.first_token, job.tokens.begin);
      const int end = min(query.request.first_token + query.request.queries, job.tokens.end);
      keys_[row] = query.keys.size() > job.unscored_keys ? query.keys : core::Range{};
      requests_[row] = query.request.index;
      tile_rows_[row] =
          (token - first) % tile_tokens == 0 ? core::clamp_to_int(end - token, 0, tile_tokens) : 0;
    }
    __syncthreads();

    tile::BlockScan scan(scan_storage_);
    int before = 0;
    for (int first = 0; first < rows; first += static_cast<int>(blockDim.x)) {
      const int row = first + static_cast<int>(threadIdx.x);
      const core::Range span = row < rows ? keys_of_tile(row) : core::Range{};
      const int cost =
          span.empty() ? 0 : (span.end - 1) / kKeyBlock - span.begin / kKeyBlock + 1 + kTileCharge;
      const auto sums = scan(cost);
      if (row < rows) cost_before_[row] = before + sums.before;
      before += sums.total;
    }
    if (threadIdx.x == 0) cost_before_[rows] = before;
    __syncthreads();
  }

  /// The keys to score for a token of the job.
  FOVEAL_DEVICE core::Range keys(int row) const { return keys_[row]; }
  FOVEAL_DEVICE int request(int row) const { return requests_[row]; }

  /// Calls `visit(segment)` for the segments of one of `gridDim.x` shares, in order.
  template <class Visitor>
  FOVEAL_DEVICE void for_each_segment(const ScoreJob& job, unsigned share, const Visitor& visit) const {
    const int rows = job.tokens.size();
    for (int cursor = share_before(share, rows), limit = share_before(share + 1, rows); cursor < limit;) {
      const int row = row_at(cursor, rows);
      const int origin = cost_before_[row] + kTileCharge;
      const int first_block = max(cursor - origin, 0);
      cursor = min(cost_before_[row + 1], limit);
      const int blocks = cursor - origin - first_block;
      if (blocks <= 0) continue;
      const core::Range span = keys_of_tile(row);
      const int first_key = (span.begin / kKeyBlock + first_block) * kKeyBlock;
      visit(Segment{row, tile_rows_[row], requests_[row], first_key, blocks, span.end});
    }
  }

 private:
  /// Empty unless a tile begins at `row`.
  FOVEAL_DEVICE core::Range keys_of_tile(int row) const {
    core::Range span{core::kMaxInt, 0};
#pragma unroll 1
    for (int i = 0; i < tile_rows_[row]; ++i) {
      const core::Range own = keys_[row + i];
      if (!own.empty()) span = {min(span.begin, own.begin), max(span.end, own.end)};
    }
    return span;
  }

  FOVEAL_DEVICE int share_before(unsigned share, int rows) const {
    const auto total = static_cast<unsigned>(cost_before_[rows]);
    return static_cast<int>(total / gridDim.x * share + total % gridDim.x * share / gridDim.x);
  }

  /// The row whose tile holds this unit of cost.
  FOVEAL_DEVICE int row_at(int cost, int rows) const {
    int low = 0;
    for (int high = rows; high - low > 1;) {
      const int middle = (low + high) / 2;
      (cost_before_[middle] <= cost ? low : high) = middle;
    }
    return low;
  }

  core::Range keys_[kMaxJobTokens];
  int requests_[kMaxJobTokens];
  int cost_before_[kMaxJobTokens + 1];
  uint8_t tile_rows_[kMaxJobTokens];
  tile::BlockScan::Storage scan_storage_;
};

}  // namespace foveal::cuda
