// The lightning indexer's scores on Hopper: 64 keys (M) times 128 heads of one to four tokens (N).
//
//   loader     | keys 0 | keys 1 | keys 2 | ...            cp.async into a ring
//   scorer 0   | product | sum over heads  .. | product | ...
//   scorer 1             | product | sum over heads  .. | ...
//   scorer 2                       | product | sum over heads ...
//
// Each scorer keeps its own tokens' queries, so a key is loaded once for all three. When one scorer holds the
// whole tile, as in decoding, they all take the same tokens and share out the keys instead.
#include "cuda/backend.h"
#include "cuda/common/index_kernels.cuh"
#include "cuda/common/index_loader.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/head_sum.cuh"

namespace foveal::cuda::sm90 {
namespace indexer {
namespace {

using namespace cuda::indexer;

constexpr int kScorers = 3;
constexpr int kThreads = (kScorers + 1) * kWarpgroupSize;
constexpr int kRegisters = 128;
constexpr int kScorerRegisters = 136;
constexpr int kLoaderRegisters = (kScorers + 1) * kRegisters - kScorers * kScorerRegisters;
constexpr int kProductKeys = 64;
constexpr int kColumns = 128;
constexpr int kQuad = 4;
/// The columns are so ordered that those of one lane are neighbouring heads of one token.
constexpr int kLaneHeads = kColumns / kQuad;

static_assert(kColumns == kWarpgroupSize, "a thread loads a row");

template <DType kType>
struct SharedMemory {
  KeyRing<kType> ring;
  alignas(16) float weights[kScorers][kQuad][kLaneHeads];
  alignas(16) float peaks[kScorers][kQuad][KeySample::kPeaks];
  float thresholds[kScorers][kQuad];
  IndexSchedule schedule;
  alignas(1024) uint8_t queries[kScorers][KeyRing<kType>::kPanels * Rows::kPanelBytes];

  static constexpr size_t kLentBytes = sizeof(ring.keys);
  FOVEAL_DEVICE void* lent() { return ring.keys; }
};

/// How a quad of lanes is divided among a scorer's tokens.
struct QuadShare {
  int lane_bits;  ///< A token has 1, 2 or 4 lanes.

  explicit QuadShare(int heads) : lane_bits(heads <= kLaneHeads ? 0 : heads <= 2 * kLaneHeads ? 1 : 2) {}

  FOVEAL_HD int tokens() const { return kQuad >> lane_bits; }
  FOVEAL_DEVICE int token(int quad_lane) const { return quad_lane >> lane_bits; }
  FOVEAL_DEVICE int part(int quad_lane) const { return quad_lane - (token(quad_lane) << lane_bits); }
};

/// A warpgroup that multiplies keys by the queries of a few tokens. With `kTwoLanes` a token is known to have
/// two lanes, which takes the branches out of the loop.
template <DType kType, bool kTwoLanes, class Score>
class Scorer {
 public:
  using Position = typename KeyRing<kType>::Position;

  FOVEAL_DEVICE Scorer(const core::IndexProblem& problem, const ScoreJob& job, QuadShare share,
                       SharedMemory<kType>& shared, int index, Position& position)
      : problem_(problem),
        job_(job),
        share_(share),
        shared_(shared),
        index_(index),
        own_key_(thread_in_warpgroup() / kWarpSize * tile::kWarpRows +
                 tile::fragment_row(share.part(quad_lane()) % 2)),
        position_(position) {}

  FOVEAL_DEVICE bool needs_care() const { return core::is_nan(witness_); }

  /// Writes whole rows.
  FOVEAL_DEVICE void run(const Segment& segment) {
    // The schedule is read from shared memory, so the compiler can't know that the branches below are
    // uniform.
    const int tile_rows = warp_uniform(segment.rows);
    const bool shares_keys = tile_rows <= share_.tokens();
    const Tokens tokens = take_tokens(segment, shares_keys ? 0 : index_);
    Score* const out = shared_.schedule.template scores<Score>(job_, tokens.own_row) + tokens.seen.begin;
    place_ = static_cast<unsigned>(segment.first_key) + own_key_ - tokens.seen.begin;
    const unsigned seen_keys = tokens.seen.size();
    score_blocks(warp_uniform(segment.blocks), tokens.exist, shares_keys,
                 [&](int, unsigned place, float score) {
                   if (kChecksScores) score = finite_or_nan(score);
                   if (place < seen_keys) out[place] = score;
                   if (place < seen_keys && kChecksScores) witness_ += score * 0;
                 });
  }

  FOVEAL_DEVICE void shortlist(const Segment& segment) {
    static_assert(!kChecksScores);
    const Tokens tokens = take_tokens(segment, index_);
    const float threshold = find_threshold(KeySample(segment.span), tokens);
    const unsigned lanes = (lane_bits() == 0 ? 0x11111111U : 0x33333333U)
                           << (quad_lane() - share_.part(quad_lane()));
    ShortlistWriter writer(*ptx::opaque(&IndexSchedule::shortlist(job_, tokens.own_row)),
                           job_.shortlist_sizes[tokens.own_row], tokens.seen.empty() ? 0 : lanes);
    place_ = static_cast<unsigned>(segment.first_key) + own_key_;
    const unsigned seen_keys = tokens.seen.size();
    score_blocks(warp_uniform(segment.blocks), tokens.exist, false, [&](int, unsigned key, float score) {
      writer.append_if((key - tokens.seen.begin < seen_keys) & (score >= threshold), score,
                       static_cast<int>(key));
    });
    writer.close();
  }

 private:
  static constexpr int kPanels = KeyRing<kType>::kPanels;
  /// e4m3 has no infinity and a narrow range, so only an extreme weight can spoil its scores.
  static constexpr bool kChecksScores = kType != DType::kFloat8E4m3;
  static constexpr unsigned kNowhere = 1U << 31;

  struct Tokens {
    bool exist;
    int own_row;       ///< Of the job. Any, if the lane writes nothing.
    core::Range seen;  ///< By the lane's token. Empty, if the lane writes nothing.
  };

  /// A lane's part of one product's scores, for its upper and its lower row of keys.
  struct Pending {
    float totals[2] = {};
    float scales[2] = {};
    unsigned place = kNowhere;  ///< Of the lane's own key, like `place_`.
  };

  static FOVEAL_DEVICE int quad_lane() { return lane_index() % kQuad; }
  FOVEAL_DEVICE int lane_bits() const { return kTwoLanes ? 1 : share_.lane_bits; }

  FOVEAL_DEVICE void skip(int blocks) {
    position_.advance(blocks);
    place_ += blocks * kKeyBlock;
  }

  /// Of a product: the upper and the lower row, or one of them.
  template <class Visit>
  FOVEAL_DEVICE void for_each_own_key(const Visit& visit) const {
    visit(0);
    if (lane_bits() == 0) visit(1);
  }

  /// The tile's `number`th run of as many as a scorer holds.
  FOVEAL_DEVICE Tokens take_tokens(const Segment& segment, int number) {
    const int first_row = segment.first_row + number * share_.tokens();
    const int rows = warp_uniform(segment.rows) - number * share_.tokens();
    if (rows > 0) load_queries(first_row, rows);
    const int row = first_row + share_.token(quad_lane());
    const bool writes = share_.token(quad_lane()) < rows && share_.part(quad_lane()) < 2;
    return {rows > 0, writes ? row : segment.first_row, writes ? shared_.schedule.keys(row) : core::Range{}};
  }

  FOVEAL_DEVICE float find_threshold(KeySample sample, const Tokens& tokens) {
    float own[2] = {-core::kInfinity, -core::kInfinity};
    place_ = own_key_;
    score_blocks(warp_uniform(sample.blocks()), tokens.exist, false,
                 [&](int half, unsigned index, float score) {
                   if (index < kNowhere && tokens.seen.contains(static_cast<int>(sample.key(index))))
                     own[half] = fmaxf(own[half], score);
                 });
    if (!tokens.exist) return 0;
    auto& peaks = shared_.peaks[index_][share_.token(quad_lane())];
    float& threshold = shared_.thresholds[index_][share_.token(quad_lane())];
    if (!tokens.seen.empty()) for_each_own_key([&](int half) { peaks[own_key_ + 8 * half] = own[half]; });
    sync();
    if (!tokens.seen.empty()) {
      for_each_own_key([&](int half) {
        const float found = as_threshold(own[half], peaks, sample.rank(job_.unscored_keys));
        if (!core::is_nan(found)) threshold = found;
      });
    }
    sync();
    return threshold;
  }

  /// Calls `write(half, place, score)` for the lane's keys. Places count on from `place_`, and some are
  /// `kNowhere`.
  template <class Write>
  FOVEAL_DEVICE void score_blocks(int blocks, bool has_tokens, bool shares_keys, const Write& write) {
    // A scorer that has a block to itself doesn't wait for the others' blocks, and frees it for all three.
    const int stride = shares_keys ? kScorers : 1;
    const auto start = position_;
    int block = shares_keys ? static_cast<int>((index_ + kScorers - start.count % kScorers) % kScorers) : 0;
    // cp.async writes the keys and wgmma reads them through another proxy, so a fence must lie between. It
    // costs least while a product runs, and then covers the next block if that has arrived.
    static_assert(kKeyBlock == 2 * kProductKeys);
    bool is_fenced = false;
    for (skip(block); block < blocks; block += stride, skip(stride)) {
      if (!is_fenced) {
        shared_.ring.keys_ready.wait(position_, "keys_ready");
        ptx::fence_async_proxy();
      }
      if (has_tokens) {
        score_keys(0, write, [] {});
        score_keys(kProductKeys, write, [&] {
          is_fenced = __all_sync(kAllLanes, shared_.ring.keys_ready.is_complete(position_ + stride));
          ptx::fence_async_proxy();
        });
      }
      shared_.ring.keys_free[position_].arrive_as_warp(stride);
    }
    write_pending(write);
    pending_ = {};
    position_ = start + blocks;
  }

  FOVEAL_DEVICE void load_queries(int first_row, int rows) {
    const int column = thread_in_warpgroup();
    const int column_lane = column / 2 % kQuad;
    const int lane_head = column / 8 * 2 + column % 2;
    const int token = job_.tokens.begin + first_row + share_.token(column_lane);
    const int head = share_.part(column_lane) * kLaneHeads + lane_head;
    const bool exists = share_.token(column_lane) < rows && head < problem_.heads;

    sync();
    copy_rows<kPanels, kChunkBytes>(queries(), exists ? problem_.q.row(token, head) : nullptr,
                                    problem_.dim * core::element_bytes(kType));
    ptx::commit_copies();
    const float weight =
        exists ? tile::HeadSum<kType>::weight(problem_, token, head, problem_.k_scale_constant) : 0;
    shared_.weights[index_][column_lane][lane_head] = weight;
    witness_ += weight * 0;
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    sync();
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) weights_[i] = shared_.weights[index_][quad_lane()][i];
  }

  /// For the 64 keys from `first` on in the current block. The last product's scores are written while
  /// this one runs.
  template <class Write, class Action>
  FOVEAL_DEVICE void score_keys(int first, const Write& write, const Action& meanwhile) {
    const Rows keys = Rows{shared_address(shared_.ring.keys[position_.stage()])}.from_row(first);
    float sums[kColumns / 2];
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPanels * kLineBytes / tile::kStepBytes; ++step) {
      ptx::wgmma<kType>(sums, keys.column_step(step), queries().column_step(step), step > 0);
    }
    ptx::wgmma_commit();
    meanwhile();  // A fence would wait for the writes.
    write_pending(write);
    const float* const scales = &shared_.ring.scales[position_.stage()][first + own_key_];
    pending_ = {{}, {scales[0], lane_bits() == 0 ? scales[8] : 0}, place_ + first};
    ptx::wgmma_wait();
    ptx::pin(sums);
    tile::HeadSum<kType>::add(pending_.totals, sums, weights_);
  }

  template <class Write>
  FOVEAL_DEVICE void write_pending(const Write& write) {
    const auto& [totals, scales, place] = pending_;
    float total = totals[0];
    if (lane_bits() == 0) {
      write(1, place + 8, scales[1] * totals[1]);
    } else {
      const bool lower = lane_index() % 2 != 0;
      total = (lower ? totals[1] : totals[0]) + __shfl_xor_sync(kAllLanes, lower ? totals[0] : totals[1], 1);
      if (lane_bits() == 2) total += __shfl_xor_sync(kAllLanes, total, 2);
    }
    write(0, place, scales[0] * total);
  }

  FOVEAL_DEVICE Rows queries() const { return {shared_address(shared_.queries[index_])}; }
  FOVEAL_DEVICE void sync() const { ptx::sync_threads(1 + index_, kWarpgroupSize); }

  const core::IndexProblem& problem_;
  const ScoreJob& job_;
  const QuadShare share_;
  SharedMemory<kType>& shared_;
  const int index_;
  /// Which of a product's keys this lane writes. A token's second lane takes the lower row.
  const int own_key_;
  Position& position_;
  float witness_ = 0;  ///< Turns NaN with the first weight or checked score that is.
  float weights_[kLaneHeads] = {};
  Pending pending_;
  unsigned place_ = 0;  ///< Of the lane's first key in the current block.
};

template <DType kType, bool kTwoLanes = false, class RowScore = float>
class Block {
 public:
  static constexpr int kThreads = indexer::kThreads;
  static constexpr int kResident = 1;
  using Score = RowScore;
  using Shared = SharedMemory<kType>;

  struct Shape {
    QuadShare quad;
    Loading loading;
    bool reads_once;

    explicit Shape(const core::IndexProblem& problem)
        : quad(problem.heads),
          loading(loading_of(problem)),
          reads_once(reads_keys_once(problem, tile_tokens())) {}
    FOVEAL_HD int tile_tokens() const { return kScorers * quad.tokens(); }
  };

  FOVEAL_DEVICE Block(const core::IndexProblem& problem, const Shape& shape, Shared& shared)
      : problem_(problem), shape_(shape), shared_(shared) {
    if (threadIdx.x == kThreads - 1) shared.ring.init(kScorers * kWarpgroupSize / kWarpSize);
  }

  FOVEAL_DEVICE bool score(const ScoreJob& job, unsigned share) { return run<false>(job, share); }
  FOVEAL_DEVICE bool shortlist(const ScoreJob& job, unsigned share) requires(kType == DType::kFloat8E4m3) {
    return run<true>(job, share);
  }

 private:
  template <bool kShortlists>
  FOVEAL_DEVICE bool run(const ScoreJob& job, unsigned share) {
    const int warpgroup = warpgroup_index();
    if (warpgroup == kScorers) {
      ptx::shrink_registers<kLoaderRegisters>();
      const bool misses_page = Loader<kType>(problem_, shared_.ring, position_, shape_.reads_once)
                                   .template run<kShortlists>(shared_.schedule, share, shape_.loading);
      ptx::allow_next_kernel();
      ptx::grow_registers<kRegisters>();
      return misses_page;
    }
    ptx::grow_registers<kScorerRegisters>();
    Scorer<kType, kTwoLanes, Score> scorer(problem_, job, shape_.quad, shared_, warpgroup, position_);
    shared_.schedule.for_each_segment(share, [&](const Segment& segment) {
      if constexpr (kShortlists) {
        scorer.shortlist(segment);
      } else {
        scorer.run(segment);
      }
    });
    ptx::shrink_registers<kRegisters>();
    return scorer.needs_care();
  }

  const core::IndexProblem& problem_;
  const Shape& shape_;
  Shared& shared_;
  typename KeyRing<kType>::Position position_;  ///< In the ring of keys, which goes on from share to share.
};

static_assert(sizeof(RoundsShared<Block<DType::kFloat16>>) <= 227 << 10);

const char* refusal(const core::IndexProblem& problem, const core::Target& target) {
  const DType type = problem.q.type;
  if (type == DType::kFloat32 || type != problem.key_type()) return "q and k are not both e4m3, bf16 or fp16";
  if (problem.heads > kColumns) return "there are more than 128 heads";
  if (const char* const reason = loading_refusal(problem)) return reason;
  if (target.shared_bytes < static_cast<int>(sizeof(RoundsShared<Block<DType::kFloat16>>)))
    return "shared memory is capped";
  return nullptr;
}

/// FP8 products are short, so the loop's own instructions show. Models have 64 heads, hence two lanes.
template <class Score, class Work>
void run_e4m3(const core::IndexProblem& problem, const Work& work, const core::Target& target) {
  QuadShare(problem.heads).lane_bits == 1
      ? launch_scorer<Block<DType::kFloat8E4m3, true, Score>>(problem, work, target)
      : launch_scorer<Block<DType::kFloat8E4m3, false, Score>>(problem, work, target);
}

template <class Work>
void run(const core::IndexProblem& problem, const Work& work, const core::Target& target) {
  switch (problem.q.type) {
    case DType::kFloat8E4m3:
      return run_e4m3<float>(problem, work, target);
    case DType::kBFloat16:
      return launch_scorer<Block<DType::kBFloat16>>(problem, work, target);
    default:
      return launch_scorer<Block<DType::kFloat16>>(problem, work, target);
  }
}

void score(const core::IndexProblem& problem, const ScoreJob& job, const core::Target& target) {
  job.scores.type == DType::kBFloat16 ? run_e4m3<Bf16Score>(problem, job, target) : run(problem, job, target);
}

bool is_e4m3(const core::IndexProblem& problem) { return problem.q.type == DType::kFloat8E4m3; }

/// A 16-bit product takes twice as long and its scores need checking, so it gets no shortlists.
constexpr cuda::Scorer kLaunches{
    .score = score, .select = run<Rounds>, .makes_shortlists = is_e4m3, .writes_bf16 = is_e4m3};

}  // namespace
}  // namespace indexer

const core::IndexKernel kIndexer = index_kernel<indexer::kLaunches>(
    {"sm90/indexer",
     "q and k of one type, e4m3 or 16-bit; up to 128 heads; sizes in multiples of 16 up to 128",
     DeviceKind::kCuda, 90, 90},
    indexer::refusal);

}  // namespace foveal::cuda::sm90
