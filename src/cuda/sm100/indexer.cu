// The lightning indexer's FP8 scores on Blackwell: 128 keys (M) times 64 heads of one or two tokens (N).
//
//   loader         | keys 0    | keys 1    | keys 2    | ...          cp.async into a ring
//   tensor cores   | product 0 | product 1 | product 2 |              for each of three scorers
//   a scorer                   | sum 0     | sum 1     | sum 2 |
//
// A thread reads all heads of one key from tensor memory, so the sum over heads needs no shuffle. Each scorer
// keeps its own tokens' queries. When one holds the whole tile, as in decoding, they share out the keys.
#include "cuda/backend.h"
#include "cuda/common/index_kernels.cuh"
#include "cuda/common/index_loader.cuh"
#include "cuda/sm100/operands.cuh"
#include "cuda/tile/head_sum.cuh"

namespace foveal::cuda::sm100 {
namespace indexer {
namespace {

using namespace cuda::indexer;

constexpr DType kType = kIndexProduct.type;
constexpr int kScorers = 3;
constexpr int kColumns = kIndexProduct.columns;
/// The columns of one load, and the most heads at which a scorer takes two tokens.
constexpr int kHalfColumns = kColumns / 2;
/// Each scorer's products take turns between two places in tensor memory.
constexpr int kTurns = 2;
constexpr int kAllCells = 512;
constexpr int kAllScorers = 1 + kScorers;  // A named barrier, after each scorer's own.

static_assert(kScorers * kTurns * kColumns <= kAllCells && kIndexProduct.rows == kKeyBlock);

using Ring = KeyRing<kType>;

struct SharedMemory {
  uint8_t queries[kScorers][kColumns * kLineBytes];
  Ring ring;
  alignas(16) float weights[kScorers][kColumns];
  tile::BarrierRing<kTurns> sums_ready[kScorers];
  ptx::TensorAddress cells;
  IndexSchedule schedule;

  static constexpr size_t kLentBytes = sizeof(queries) + sizeof(ring.keys);
  FOVEAL_DEVICE void* lent() { return this; }
};

/// Where the rings stand. They go on from share to share.
struct Positions {
  Ring::Position keys;
  tile::RingPosition<kTurns> sums;
};

FOVEAL_HD int tokens_of_scorer(const core::IndexProblem& problem) {
  return problem.heads <= kHalfColumns ? 2 : 1;
}

FOVEAL_DEVICE void meet(int barrier, int threads) {
  ptx::fence_before_sync();
  ptx::sync_threads(barrier, threads);
  ptx::fence_after_sync();
}

/// A warpgroup that multiplies keys by the queries of its tokens.
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::IndexProblem& problem, const ScoreJob& job, SharedMemory& shared,
                       int index, Positions& positions)
      : problem_(problem),
        job_(job),
        shared_(shared),
        index_(index),
        positions_(positions),
        cells_(warp_uniform(shared.cells) + index * kTurns * kColumns) {}

  FOVEAL_DEVICE bool needs_care() const { return needs_care_; }

  FOVEAL_DEVICE void run(const Segment& segment) {
    const int tile_rows = warp_uniform(segment.rows);
    const bool shares_keys = tile_rows <= tokens_of_scorer(problem_);
    const int skipped_rows = shares_keys ? 0 : index_ * tokens_of_scorer(problem_);
    const int blocks = warp_uniform(segment.blocks);
    const Ring::Position start = positions_.keys;
    positions_.keys.advance(blocks);
    if (skipped_rows >= tile_rows) return pass_by(start, blocks);

    const int first_row = segment.first_row + skipped_rows;
    const int rows = min(tile_rows - skipped_rows, tokens_of_scorer(problem_));
    load_queries(first_row, rows);
    // A scorer that has a block to itself doesn't wait for the others' blocks, and frees it for all three.
    const int stride = shares_keys ? kScorers : 1;
    const int first =
        shares_keys ? static_cast<int>((index_ + kScorers - start.count % kScorers) % kScorers) : 0;
    if (first < blocks) issue(start + first, positions_.sums);
    for (int block = first; block < blocks; block += stride, positions_.sums.advance()) {
      if (block + stride < blocks) issue(start + (block + stride), positions_.sums + 1);
      const float2 halves = sum_heads();
      const float scale = shared_.ring.scales[(start + block).stage()][thread_in_warpgroup()];
      shared_.ring.keys_free[start + block].arrive_as_warp(stride);
      const int key = segment.first_key + block * kKeyBlock + thread_in_warpgroup();
      write(first_row, key, scale * (tokens_of_scorer(problem_) == 1 ? halves.x + halves.y : halves.x));
      if (rows == 2) write(first_row + 1, key, scale * halves.y);
    }
  }

 private:
  FOVEAL_DEVICE void sync() const { meet(1 + index_, kWarpgroupSize); }
  FOVEAL_DEVICE Rows queries() const { return {shared_address(shared_.queries[index_])}; }

  FOVEAL_DEVICE void pass_by(Ring::Position start, int blocks) const {
    for (int block = 0; block < blocks; ++block) {
      shared_.ring.keys_ready.wait(start + block, "keys_ready");
      shared_.ring.keys_free[start + block].arrive_as_warp();
    }
  }

  FOVEAL_DEVICE void load_queries(int first_row, int rows) {
    const int column = thread_in_warpgroup();
    const int row = tokens_of_scorer(problem_) == 2 ? column / kHalfColumns : 0;
    const int head = column - row * kHalfColumns;
    const int token = job_.tokens.begin + first_row + row;
    const bool exists = row < rows && head < problem_.heads;
    sync();
    if (warp_uniform(column) < kColumns) {
      copy_rows<1, kChunkBytes>(queries(), exists ? problem_.q.row(token, head) : nullptr, problem_.dim);
      ptx::commit_copies();
      const float weight =
          exists ? tile::HeadSum<kType>::weight(problem_, token, head, problem_.k_scale_constant) : 0;
      shared_.weights[index_][column] = weight;
      needs_care_ |= core::is_nan(weight);  // Nothing else can spoil a sum of e4m3 products.
      ptx::wait_for_copies();
    }
    sync();
#pragma unroll
    for (int i = 0; i < kColumns; ++i) weights_[i] = shared_.weights[index_][i];
  }

  /// All four warps have read the sums that this overwrites.
  FOVEAL_DEVICE void issue(Ring::Position keys, tile::RingPosition<kTurns> sums) const {
    shared_.ring.keys_ready.wait(keys, "keys_ready");
    sync();
    if (warp_index() % 4 != 0) return;
    ptx::fence_async_proxy();  // For the keys' and the queries' `cp.async`.
    if (!ptx::elect_one()) return;
    const Panel<kLineBytes> left{shared_address(shared_.ring.keys[keys.stage()])};
    const Panel<kLineBytes> right{queries().base};
#pragma unroll
    for (int step = 0; step < kLineBytes / tile::kStepBytes; ++step) {
      ptx::tensor_mma<kIndexProduct>(cells_ + sums.stage() * kColumns, left.along_lines(step),
                                     right.along_lines(step), step > 0);
    }
    ptx::commit_tensor_work<1>(shared_.sums_ready[index_][sums].address());
  }

  /// Of the lane's key, over each half of the columns.
  FOVEAL_DEVICE float2 sum_heads() const {
    shared_.sums_ready[index_].wait(positions_.sums, "sums_ready");
    const ptx::TensorAddress own = cells_ + positions_.sums.stage() * kColumns + own_lanes();
    ptx::fence_after_sync();
    float totals[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[kHalfColumns];
      ptx::load_lanes(sums, own + half * kHalfColumns);
      ptx::wait_for_tensor_loads();
#pragma unroll
      for (int i = 0; i < kHalfColumns; ++i) {
        float& total = totals[2 * half + i % 2];
        total = fmaf(weights_[half * kHalfColumns + i], ptx::relu(sums[i]), total);
      }
    }
    return {totals[0] + totals[1], totals[2] + totals[3]};
  }

  FOVEAL_DEVICE void write(int row, int key, float score) const {
    if (shared_.schedule.keys(row).contains(key)) shared_.schedule.scores(job_, row)[key] = score;
  }

  const core::IndexProblem& problem_;
  const ScoreJob& job_;
  SharedMemory& shared_;
  const int index_;
  Positions& positions_;
  const ptx::TensorAddress cells_;
  bool needs_care_ = false;
  float weights_[kColumns];
};

class Block {
 public:
  static constexpr int kThreads = (kScorers + 1) * kWarpgroupSize;
  static constexpr int kResident = 1;
  using Score = float;
  using Shared = SharedMemory;

  struct Shape {
    int tokens;
    Loading loading;
    bool reads_once;

    explicit Shape(const core::IndexProblem& problem)
        : tokens(kScorers * tokens_of_scorer(problem)),
          loading(loading_of(problem)),
          reads_once(reads_keys_once(problem, tokens)) {}
    FOVEAL_HD int tile_tokens() const { return tokens; }
  };

  FOVEAL_DEVICE Block(const core::IndexProblem& problem, const Shape& shape, Shared& shared)
      : problem_(problem), shape_(shape), shared_(shared) {
    if (threadIdx.x != kThreads - 1) return;
    shared.ring.init(kScorers * kWarpgroupSize / kWarpSize);
    for (auto& barriers : shared.sums_ready) barriers.init(1);
  }

  /// Tensor memory is held for one share at a time, since the kernel may end after any.
  FOVEAL_DEVICE bool score(const ScoreJob& job, unsigned share) {
    const int warpgroup = warpgroup_index();
    if (warpgroup == kScorers)
      return Loader<kType>(problem_, shared_.ring, positions_.keys, shape_.reads_once)
          .run(shared_.schedule, share, shape_.loading);
    if (warp_index() == 0) ptx::allocate_tensor_memory<1>(shared_address(&shared_.cells), kAllCells);
    meet(kAllScorers, kScorers * kWarpgroupSize);
    Scorer scorer(problem_, job, shared_, warpgroup, positions_);
    shared_.schedule.for_each_segment(share, [&](const Segment& segment) { scorer.run(segment); });
    meet(kAllScorers, kScorers * kWarpgroupSize);
    if (warp_index() == 0) ptx::free_tensor_memory<1>(shared_.cells, kAllCells);
    return scorer.needs_care();
  }

 private:
  const core::IndexProblem& problem_;
  const Shape& shape_;
  Shared& shared_;
  Positions positions_;
};

static_assert(sizeof(RoundsShared<Block>) <= kSharedLimit);

const char* refusal(const core::IndexProblem& problem, const core::Target& target) {
  if (problem.q.type != kType || problem.key_type() != kType) return "q and k are not both e4m3";
  if (problem.heads > kColumns) return "there are more than 64 heads";
  if (target.shared_bytes < static_cast<int>(sizeof(RoundsShared<Block>))) return "shared memory is capped";
  return loading_refusal(problem);
}

constexpr cuda::Scorer kLaunches{launch_scorer<Block>, launch_scorer<Block>};

}  // namespace
}  // namespace indexer

const core::IndexKernel kIndexer = index_kernel<indexer::kLaunches>(
    {"sm100/indexer", "q and k in e4m3; up to 64 heads; sizes in multiples of 16 up to 128",
     DeviceKind::kCuda, kFirstArchitecture, kLastArchitecture},
    indexer::refusal);

}  // namespace foveal::cuda::sm100
