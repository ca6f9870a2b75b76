// Deals a scoring job to the blocks of a grid. Every block works the whole deal out for itself, which is
// quicker than a planning kernel.
//
// A tile is a few neighbouring tokens of one request. The tiles' key blocks are laid end to end, and each
// block of the grid takes an equal span:
//
//   tiles     | tile 0 .............. | tile 1 ... | tile 2 ......................... |
//   blocks    | block 0 ...... | block 1 ...... | block 2 ...... | block 3 .......... |
#pragma once

#include "cuda/common/shortlist.cuh"
#include "cuda/tile/block_scan.cuh"

namespace foveal::cuda {

struct Query {
  core::Request request;
  core::Range keys;  ///< That it sees.
};

/// All that `Batch::place` needs of a request is one number.
FOVEAL_DEVICE int origin_of(const core::Batch& batch, const core::Request& request) {
  return batch.cu_seqlens_k.present() ? request.first_key : request.index;
}
FOVEAL_DEVICE core::Request request_at(int origin) { return {.index = origin, .first_key = origin}; }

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

/// The same for `ScoreJob::is_usual_decode`, in a tenth of the instructions.
FOVEAL_DEVICE Query locate_usual_query(const core::IndexProblem& problem, int token) {
  const core::Batch& batch = problem.batch;
  core::Request request{.index = problem.q.batch_tokens.quotient(token), .queries = batch.queries};
  request.first_token = request.index * batch.queries;
  const int length = *reinterpret_cast<const core::AliasedInt*>(batch.seqlens_k.address(request.index));
  request.keys = min(max(length, 0), batch.max_keys);
  return {request, {0, max(request.keys - (request.first_token + request.queries - 1 - token), 0)}};
}

/// The part of one tile that falls to a block.
struct Segment {
  int first_row;  ///< The tile's first token, counted within the job.
  int rows;
  core::Request request;  ///< See `request_at`.
  int first_key;          ///< A multiple of `kKeyBlock`.
  int blocks;
  core::Range span;  ///< No token of the tile sees a key outside.

  FOVEAL_DEVICE core::Range keys() const {
    return {first_key,
            static_cast<int>(min(first_key + static_cast<unsigned>(blocks) * kKeyBlock, span.end))};
  }
};

/// Lies in shared memory.
class IndexSchedule {
 public:
  /// By every thread of the block; it ends with a barrier.
  FOVEAL_DEVICE void build(const core::IndexProblem& problem, const ScoreJob& job, int tile_tokens) {
    const int threads = static_cast<int>(blockDim.x);
    int rows = job.tokens.size();
    if (thread_index() == threads - 1) {
      share_step_ = ~0U / gridDim.x;
      unscored_keys_ = job.unscored_keys;
      tile_charge_ = job.tile_charge;
      has_shortlists_ = false;
    }
    if (job.is_usual_decode) {
#pragma unroll 1
      for (int row = thread_index(); row < rows; row += threads)
        enter(problem, job.tokens.begin, row, tile_tokens,
              locate_usual_query(problem, job.tokens.begin + row));
    } else {
      enter_any(problem, job.tokens, tile_tokens);
    }
    __syncthreads();

    tile::BlockScan scan(scan_storage_);
    if (job.trims_rows()) rows = pack_rows(job, tile_tokens);
    int before = 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += threads) {
      const int row = first + thread_index();
      const core::Range span = row < rows ? keys_of_tile(row, rows) : core::Range{};
      const int cost = span.empty() ? 0 : block_of(span.end - 1) - block_of(span.begin) + 1 + tile_charge_;
      const auto sums = scan(cost);
      if (row < rows) cost_before_[row] = before + sums.before;
      before += sums.total;
    }
    if (threadIdx.x == 0) {
      cost_before_[rows] = before;
      rows_ = rows;
      cost_ = before;
    }
    __syncthreads();
  }

  /// How many of the job's tokens it takes.
  FOVEAL_DEVICE int rows() const { return rows_; }
  FOVEAL_DEVICE bool has_shortlists() const { return has_shortlists_; }
  /// The keys to score for a token of the job.
  FOVEAL_DEVICE core::Range keys(int row) const {
    const core::Range seen = keys_[row];
    return seen.size() > unscored_keys_ ? seen : core::Range{};
  }
  /// Where a token's score of key 0 is, or would be.
  template <class Score = float>
  FOVEAL_DEVICE Score* scores(const ScoreJob& job, int row) const {
    return job.row<Score>(row, keys_[row]) + (job.trims_rows() ? offsets_[row] : 0);
  }
  static FOVEAL_DEVICE Shortlist& shortlist(const ScoreJob& job, int row) {
    return static_cast<Shortlist*>(job.scores.data)[row];
  }
  FOVEAL_DEVICE RowRecord record(const ScoreJob& job, int row) const {
    const unsigned offset =
        job.trims_rows() ? offsets_[row] : row * static_cast<unsigned>(job.scores.row_stride);
    return {keys_[row], origins_[row], row < rows_ ? offset : RowRecord::kLeftOut};
  }

  /// By one block.
  FOVEAL_DEVICE void report(const ScoreJob& job, Progress& progress) const {
#pragma unroll 1
    for (int row = thread_index(); row < job.tokens.size(); row += static_cast<int>(blockDim.x)) {
      progress.records[row] = record(job, row);
      progress.shortlist_sizes[row] = {};
    }
    if (threadIdx.x != 0) return;
    progress.tasks = {};
    progress.rows = rows_;
    progress.tokens_to_redo = 0;
  }

  /// Calls `visit(segment)` for the segments of one of `gridDim.x` shares, in order.
  template <class Visitor>
  FOVEAL_DEVICE void for_each_segment(unsigned share, const Visitor& visit) const {
    const int limit = share + 1 < gridDim.x ? share_before(share + 1) : cost_;
    for (int cursor = share_before(share); cursor < limit;) {
      const int row = row_at(cursor, rows_);
      const int origin = cost_before_[row] + tile_charge_;
      const int first_block = max(cursor - origin, 0);
      cursor = min(cost_before_[row + 1], limit);
      const int blocks = cursor - origin - first_block;
      if (blocks <= 0) continue;
      const core::Range span = keys_of_tile(row, rows_);
      const int first_key = (block_of(span.begin) + first_block) * kKeyBlock;
      visit(Segment{row, min(tile_rows_[row], rows_ - row), request_at(origins_[row]), first_key, blocks,
                    span});
    }
  }

 private:
  static FOVEAL_DEVICE int block_of(unsigned key) { return static_cast<int>(key / kKeyBlock); }

  FOVEAL_DEVICE void enter(const core::IndexProblem& problem, int first_token, int row, int tile_tokens,
                           const Query& query) {
    const int token = first_token + row;
    const int place = token - max(query.request.first_token, first_token);
    const int left = query.request.first_token + query.request.queries - token;
    int in_tile = place;
    if (place >= tile_tokens) in_tile = place % tile_tokens;
    keys_[row] = query.keys;
    origins_[row] = origin_of(problem.batch, query.request);
    tile_rows_[row] = in_tile == 0 ? min(max(left, 0), tile_tokens) : 0;
  }

  /// Out of line, like the next: a decode waits for every instruction that it fetches or jumps over.
  FOVEAL_RARE_DEVICE void enter_any(const core::IndexProblem& problem, core::Range tokens, int tile_tokens) {
    for (int row = thread_index(); row < tokens.size(); row += static_cast<int>(blockDim.x))
      enter(problem, tokens.begin, row, tile_tokens, locate_query(problem, tokens.begin + row));
  }

  /// Lays the rows end to end, and returns how many to take.
  FOVEAL_RARE_DEVICE int pack_rows(const ScoreJob& job, int tile_tokens) {
    tile::BlockScan scan(scan_storage_);
    const int rows = job.tokens.size();
    int fitting = 0;
    int before = 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += static_cast<int>(blockDim.x)) {
      const int row = first + thread_index();
      const int size = row < rows ? static_cast<int>(job.columns(keys_[row]) / kScoreRowAlignment) : 0;
      const auto sums = scan(size);
      const auto offset = static_cast<unsigned>(before + sums.before);
      if (row < rows) offsets_[row] = offset * kScoreRowAlignment;
      fitting += __syncthreads_count(row < rows && offset + size <= job.capacity / kScoreRowAlignment);
      before += sums.total;
    }
    if (fitting == rows) return rows;
    const int blocks = static_cast<int>(gridDim.x);
    if (const unsigned mean = before / rows * kScoreRowAlignment; suits_shortlists(job, mean, tile_tokens)) {
      if (job.progress != nullptr) return 0;
      if (threadIdx.x == 0) {
        has_shortlists_ = true;
        tile_charge_ += KeySample::blocks_for(mean);
      }
      __syncthreads();
      return min(rows, static_cast<int>(job.capacity / kShortlistWords));
    }
    // Top-k's own kernel was shaped for many rows, and would give these long ones too few threads.
    if (job.progress != nullptr && rows > 2 * blocks && fitting <= rows / 2) return 0;
    // Top-k deals whole rows, so a job shouldn't end with a wave that is mostly empty.
    return fitting > blocks && fitting % blocks < blocks / 2 ? fitting - fitting % blocks : fitting;
  }

  /// Decodes don't: memory bounds them, and their scores are few beside their keys.
  FOVEAL_DEVICE bool suits_shortlists(const ScoreJob& job, unsigned mean_keys, int tile_tokens) const {
    const int rows = job.tokens.size();
    if (job.shortlist_sizes == nullptr || mean_keys < kLeastShortlistKeys ||
        rows < kLeastShortlistTokensEach * static_cast<int>(gridDim.x))
      return false;
    int tiles = 0;
#pragma unroll 1
    for (int row = thread_index(); row - thread_index() < rows; row += static_cast<int>(blockDim.x))
      tiles += __syncthreads_count(row < rows && tile_rows_[row] > 0);
    return 4 * rows >= 3 * tiles * tile_tokens;
  }

  /// Empty unless a tile begins at `row`.
  FOVEAL_DEVICE core::Range keys_of_tile(int row, int rows) const {
    core::Range span{core::kMaxInt, 0};
#pragma unroll 1
    for (int i = row; i < min(row + tile_rows_[row], rows); ++i) {
      const core::Range own = keys(i);
      if (!own.empty()) span = {min(span.begin, own.begin), max(span.end, own.end)};
    }
    return span;
  }

  FOVEAL_DEVICE int share_before(unsigned share) const {
    return static_cast<int>(__umulhi(cost_, share * share_step_));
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

  alignas(16) int rows_;
  int cost_;
  unsigned share_step_;  ///< A share, of 2^32.
  int unscored_keys_;
  int tile_charge_;
  bool has_shortlists_;
  alignas(8) core::Range keys_[kMaxJobTokens];
  int origins_[kMaxJobTokens];
  unsigned offsets_[kMaxJobTokens];
  int cost_before_[kMaxJobTokens + 1];
  uint8_t tile_rows_[kMaxJobTokens];
  tile::BlockScan::Storage scan_storage_;
};

}  // namespace foveal::cuda
