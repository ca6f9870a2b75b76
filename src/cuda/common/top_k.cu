// Top-k's kernel. A row goes to one block, or to several of a cluster.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/row_choice.cuh"
#include "cuda/common/selection.h"
#include "cuda/launch.cuh"

namespace foveal::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kResident = 2;
/// One block is through with a row of so many columns before a team has agreed on its cut.
constexpr int kShortRow = 4096;
/// A row of more columns goes to the whole cluster if the cluster's other rows are short beside it.
constexpr int kLongRow = 131072;

struct Job {
  core::Selection selection;
  SlotMap slots{};
  int rows = 0;
  int cluster_bits = 0;  ///< A cluster has `1 << cluster_bits` blocks,
  int team_bits = 0;     ///< and each of its rows `1 << team_bits` of them.
  int pool_bytes = ChoiceMemory::kLeastPoolBytes;
  uint32_t* marks = nullptr;

  /// Either a scorer tells where the rows lie among its scores,
  const RowRecord* records = nullptr;
  const float* scores = nullptr;
  bool trims_rows = false;
  /// or they are the caller's.
  core::TopKProblem problem{};
  int64_t row_words = 0;  ///< Of `marks`.

  FOVEAL_DEVICE RowRecord record(unsigned row) const {
    if (row >= static_cast<unsigned>(rows)) return {{}, 0, RowRecord::kLeftOut};
    return records != nullptr ? records[row] : RowRecord{{0, problem.length(static_cast<int>(row))}, 0, 0};
  }
};

struct SharedMemory {
  ClusterTeam::Shared team;
  ChoiceMemory choice;
};

/// A bit for each of the cluster's rows that all its blocks should take together. By a whole warp.
FOVEAL_DEVICE uint32_t find_long_rows(const Job& job, unsigned first_row) {
  const bool has_row = lane_index() < 1 << (job.cluster_bits - job.team_bits);
  const int size = job.record(has_row ? first_row + lane_index() : ~0U).keys.size();
  const int mean = __reduce_add_sync(kAllLanes, size >> job.cluster_bits);
  return __ballot_sync(kAllLanes,
                       size >> job.team_bits > max(kLongRow, mean + mean / 2) && size > job.selection.count);
}

/// By `1 << team_bits` blocks, or by the first of them if the row is short.
template <bool kVectors>
FOVEAL_DEVICE void choose_row(const Job& job, unsigned row, int team_bits, ClusterTeam& team,
                              SharedMemory& shared) {
  const Crew crew{warp_index(), static_cast<int>(blockDim.x / kWarpSize), 0};
  const RowRecord record = job.record(row);
  const core::Range keys{warp_uniform(record.keys.begin), warp_uniform(record.keys.end)};
  team.regroup(team_bits);
  const bool takes_all = keys.size() <= job.selection.count;
  if (warp_uniform(record.offset) == RowRecord::kLeftOut) return;
  if (takes_all || keys.size() <= kShortRow || !ptx::has_clusters()) {
    if (team.rank() > 0) return;
    team.regroup(0);
  }
  const RowOutput output{job.selection, job.slots, static_cast<int>(row), record.origin};
  if (takes_all) return output.write_all(crew, keys);

  const int64_t key_zero = int64_t{record.offset} - (job.trims_rows ? keys.begin & -kScoreRowAlignment : 0);
  const ScoreRow<kVectors> scores{job.records != nullptr
                                      ? reinterpret_cast<const uint8_t*>(job.scores + key_zero)
                                      : job.problem.scores.row(static_cast<int>(row), 0),
                                  job.problem.scores.type, keys};
  if constexpr (kVectors) {
    constexpr unsigned kWarpColumns = kWarpSize * ShortStrip::kScores;
    if (Slice::most_columns(keys, team.size_bits(), kWarpColumns) <= crew.warps * kWarpColumns) {
      if (RowChoice<ShortStrip, true, ClusterTeam>(scores, nullptr, crew, team, shared.choice, 0).run(output))
        return;
      crew.sync();
    }
  }
  uint32_t* const marks =
      job.marks + (job.records != nullptr ? key_zero / int{kWordColumns} : row * job.row_words);
  RowChoice<Strip, kVectors, ClusterTeam>(scores, marks, crew, team, shared.choice, job.pool_bytes)
      .run(output);
}

template <bool kVectors>
__global__ void __launch_bounds__(kMaxThreads, kVectors ? kResident : 1)
    choose_rows(const __grid_constant__ Job job) {
  auto& shared = dynamic_shared<SharedMemory>();
  const int rank = block_index() & ((1 << job.cluster_bits) - 1);
  if (ptx::has_clusters() && job.cluster_bits > 0) {
    if (threadIdx.x == 0) shared.team.init();
    __syncwarp();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
  ClusterTeam team(shared.team, rank);
  ptx::wait_for_previous_kernel();

  const unsigned first_row = (blockIdx.x - rank) >> job.team_bits;
  uint32_t long_rows =
      ptx::has_clusters() && job.cluster_bits > job.team_bits ? find_long_rows(job, first_row) : 0;
  unsigned row = (long_rows >> (rank >> job.team_bits) & 1) == 0 ? blockIdx.x >> job.team_bits : ~0U;
#pragma unroll 1
  for (int team_bits = job.team_bits;; team_bits = job.cluster_bits) {
    choose_row<kVectors>(job, row, team_bits, team, shared);
    if (!ptx::has_clusters() || long_rows == 0) return;
    ptx::cluster_arrive();
    ptx::cluster_wait();
    row = first_row + __ffs(static_cast<int>(long_rows)) - 1;
    long_rows &= long_rows - 1;
  }
}

int64_t row_words(int columns) {
  return columns > kSharedMarkColumns ? core::ceil_div<int>(columns, kWordColumns) : 0;
}

/// Sets the job's teams and pool, for rows of up to `columns`.
LaunchShape shape_for(Job& job, int columns, bool rows_are_alike, const core::Target& target) {
  constexpr int kMostBits = 3;
  static_assert(1 << kMostBits == ClusterTeam::kMostBlocks);
  const int64_t rows = job.rows;
  if (target.architecture >= 90 && columns > std::max(kShortRow, job.selection.count)) {
    while (job.team_bits < kMostBits && rows << (job.team_bits + 1) <= target.processors) ++job.team_bits;
    job.cluster_bits = job.team_bits;
    // Large clusters leave places empty, so they are only for calls that may have a very long row.
    if (!rows_are_alike && columns >> job.team_bits > 2 * kLongRow && rows <= kMaxJobTokens)
      job.cluster_bits = rows <= target.processors ? kMostBits : kMostBits - 1;
  }
  const auto blocks = core::round_up(rows << job.team_bits, int64_t{1} << job.cluster_bits);

  // Much of the work is the same for each warp, and rows overlap best when all are under way at once.
  const int slice = columns >> job.team_bits;
  const int least_threads =
      rows_are_alike && slice > kMaxThreads * Strip::kScores ? kMaxThreads / 2 : kWarpgroupSize;
  int threads = kMaxThreads;
  while (threads > least_threads && blocks * threads > int64_t{kResident} * kMaxThreads * target.processors)
    threads /= 2;

  constexpr size_t kReservedBytes = 1024;  // By the card, for each block.
  const size_t wanted_pool = ChoiceMemory::wanted_bytes(slice);
  const size_t room = target.shared_bytes / (kResident * kMaxThreads / threads);
  if (sizeof(SharedMemory) + wanted_pool + kReservedBytes <= room)
    job.pool_bytes = std::max(job.pool_bytes, static_cast<int>(wanted_pool));
  return {dim3(static_cast<unsigned>(blocks)), threads, sizeof(SharedMemory) + job.pool_bytes,
          1U << job.cluster_bits};
}

}  // namespace

void top_keys(const core::IndexProblem& problem, const ScoreJob& scored, const core::Selection& selection,
              uint32_t* marks, const core::Target& target) {
  Job job{.selection = selection,
          .slots = SlotMap(problem, selection),
          .rows = scored.tokens.size(),
          .marks = marks,
          .records = scored.progress->records,
          .scores = static_cast<float*>(scored.scores.data),
          .trims_rows = scored.trims_rows()};
  job.selection.data += scored.tokens.begin * selection.row_stride;
  const LaunchShape shape = shape_for(job, problem.batch.max_keys, shapes_tell_lengths(problem), target);
  launch<choose_rows<true>>(shape, target, job);
}

size_t top_k_scratch_bytes(const core::TopKProblem& problem, const core::Target&) {
  return sizeof(uint32_t) * problem.rows * row_words(problem.columns);
}

void top_k(const core::TopKProblem& problem, void* scratch, const core::Target& target) {
  if (problem.rows == 0 || problem.selection.count == 0) return;
  Job job{.selection = problem.selection,
          .rows = problem.rows,
          .marks = static_cast<uint32_t*>(scratch),
          .problem = problem,
          .row_words = row_words(problem.columns)};
  const LaunchShape shape = shape_for(job, problem.columns, !problem.lengths.present(), target);
  const bool has_vectors = problem.scores.type == DType::kFloat32 &&
                           problem.scores.is_aligned(sizeof(float4)) && problem.columns % 4 == 0;
  has_vectors ? launch<choose_rows<true>>(shape, target, job)
              : launch<choose_rows<false>>(shape, target, job);
}

}  // namespace foveal::cuda
