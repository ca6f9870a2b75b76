// The CPU's attention kernel: how its work is planned and dealt to threads, and how pieces are merged.
#include <algorithm>
#include <vector>

#include "core/runs.h"
#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/tile_runner.h"

namespace foveal::cpu {
namespace {

/// Threads take lists as they become free, which makes up for unequal cores and for tiles of unequal rows.
constexpr int kListsPerThread = 4;

int64_t mean_rows(const core::AttentionProblem& problem) {
  return core::ceil_div<int64_t>(problem.batch.tokens, std::max(problem.batch.requests, 1)) *
         problem.group.value();
}

/// How many neighbouring lists a thread runs side by side: in decoding, one for each KV head.
int lists_together(const core::AttentionProblem& problem) {
  return mean_rows(problem) <= kDecodeRows ? problem.kv_heads : 1;
}

const char* refusal(const core::AttentionProblem& /*problem*/, const core::Target& /*target*/) {
  return nullptr;
}

core::Tiling tiling(const core::AttentionProblem& problem, const core::Target& target) {
  const int together = lists_together(problem);
  // Smaller tiles need less room for partial results, but can change a long request's bits.
  const bool small_tiles = mean_rows(problem) <= kDecodeRows && !problem.batch_invariant;
  return {.tile_rows = small_tiles ? kDecodeRows : Blocking(problem).tile_rows(),
          .key_block = core::kListAlignment,
          .workers = together * (target.processors > 1 ? target.processors * kListsPerThread : 1),
          .item_cost = 1,
          .split_cost = 1,
          .least_piece = 4,
          .invariant_piece = 1024,
          .threads = target.processors,
          .schedule = together > 1 ? Schedule::kPerHead : Schedule::kPersistent};
}

size_t thread_bytes(const core::AttentionProblem& problem) {
  return scratch_bytes_of<TileRunner>(problem, core::Partials{}, nullptr);
}

size_t scratch_bytes(const core::AttentionProblem& problem, const core::Target& target) {
  return thread_bytes(problem) * static_cast<size_t>(target.processors);
}

/// One thread's turn at some lists.
class ListRunner {
 public:
  ListRunner(const core::AttentionProblem& problem, const core::PlanView& plan,
             const core::Partials& partials, TileRunner& tiles, int thread, Interruption& interruption)
      : problem_(problem),
        plan_(plan),
        partials_(partials),
        tiles_(tiles),
        thread_(thread),
        interruption_(interruption) {}

  /// Takes the first run of every list, then the second, and so on.
  void run(core::Range workers) {
    std::vector<core::RunQueue> queues;
    queues.reserve(static_cast<size_t>(workers.size()));
    for (int worker = workers.begin; worker < workers.end; ++worker)
      queues.push_back(queue_of(problem_, plan_, worker));
    for (bool has_more = true; has_more && !interruption_.requested();) {
      has_more = false;
      for (int worker = workers.begin; core::RunQueue & queue : queues) {
        if (!queue.empty(plan_)) add(queue.next(problem_, plan_, worker));
        has_more |= !queue.empty(plan_);
        ++worker;
      }
    }
    tiles_.flush();
  }

  static core::RunQueue queue_of(const core::AttentionProblem& problem, const core::PlanView& plan,
                                 int worker) {
    return {plan.items_of(worker), {plan, worker, core::UnplannedItems::suspects_any(problem, plan, worker)}};
  }

 private:
  /// The CPU's sums have no limit, so only whole tiles have legs.
  void add(const core::Tile& run) {
    const core::EvenCuts legs = core::legs_of(problem_, plan_.rule, run);
    if (run.rows.empty() || legs.count == 1) return tiles_.add(run);
    const auto slot_row = [&](int slot, int row) { return partials_.slot(thread_, slot) + row; };
    std::vector<PieceSums> sums(static_cast<size_t>(run.rows.size()));
    for (int row = 0; PieceSums & own : sums) {
      own = {{{}, partials_.row(slot_row(1, row))}, {{}, partials_.row(slot_row(2, row))}};
      ++row;
    }
    for (int index = 0; index < legs.count && !interruption_.requested(); ++index) {
      core::Tile leg = run;
      core::narrow_to_leg(leg, legs, index, partials_, thread_, 0);
      tiles_.add(leg);
      tiles_.flush();
      for (int row = leg.partial_row; PieceSums & own : sums) {
        own.add({partials_.states[row], partials_.row(row)}, index, legs.count, problem_.value_dim);
        ++row;
      }
    }
    for (int row = run.rows.begin; const PieceSums& own : sums)
      own.total.finish(problem_, run.request, run.kv_head, row++, interruption_);
  }

  const core::AttentionProblem& problem_;
  const core::PlanView& plan_;
  const core::Partials& partials_;
  TileRunner& tiles_;
  int thread_;
  Interruption& interruption_;
};

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* memory, const core::Target& target) {
  int workers = plan.workers;  // Small calls leave the last lists empty, and need not wake other threads.
  while (workers > 0 && ListRunner::queue_of(problem, plan, workers - 1).empty(plan)) --workers;
  const int together = lists_together(problem);
  const size_t share = thread_bytes(problem);
  Interruption& interruption = Interruption::current();
  parallel_for(target.processors, core::ceil_div(workers, together), 1, [&](int64_t index, int thread) {
    Scratch scratch(memory, share * static_cast<size_t>(thread));
    TileRunner runner(scratch, problem, partials, &interruption);
    const int first = static_cast<int>(index) * together;
    ListRunner(problem, plan, partials, runner, thread, interruption)
        .run({first, std::min(first + together, workers)});
  });
}

void merge_row(const core::AttentionProblem& problem, const core::Partials& partials,
               const core::MergeItem& item, const core::Request& request, int row,
               Interruption& interruption) {
  float values[2][kMaxRowWidth];
  PieceSums sums{{{}, values[0]}, {{}, values[1]}};
  for (int piece = 0; piece < item.pieces; ++piece) {
    const int own = item.partial_row + piece * item.rows.size() + (row - item.rows.begin);
    sums.add({partials.states[own], partials.row(own)}, piece, item.pieces, problem.value_dim);
  }
  sums.total.finish(problem, request, item.kv_head, row, interruption);
}

}  // namespace

const core::AttentionKernel kAttention = {
    .info = {"cpu/attention", "Every sparse and dense call, in fp32, bf16 or fp16", DeviceKind::kCpu, 0, 0},
    .features = core::Feature::k16BitQueries | core::Feature::kFp32Queries | core::Feature::kWideCache |
                core::Feature::kE4m3Cache | core::kAllFormats | core::Feature::kSeparateValues |
                core::Feature::kLatent | core::kPlannedFeatures | core::kListFeatures | core::kScoreFeatures |
                core::kMaskFeatures,
    .refusal = refusal,
    .tiling = tiling,
    .scratch_bytes = scratch_bytes,
    .run = run};

void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target) {
  constexpr int64_t kFloatsWorthAThread = 1 << 14;
  const int count = plan.merge_count();
  if (count == 0) return;
  constexpr int kBandRows = 8;  // One token's tile may be all that there is to merge.
  const core::MergeItem& first = plan.merges[0];
  const int bands = std::clamp(first.rows.size() / kBandRows, 1, core::ceil_div(target.processors, count));
  const int64_t floats = int64_t{first.rows.size()} * first.pieces * problem.value_dim / bands;
  const int64_t grain = kFloatsWorthAThread / std::max<int64_t>(floats, 1);
  Interruption& interruption = Interruption::current();
  parallel_for(target.processors, int64_t{count} * bands, grain, [&](int64_t index, int /*thread*/) {
    const core::MergeItem& item = plan.merges[index / bands];
    const core::Request request = problem.request(item.request);
    if (!plan.fits(problem, item.request, request)) return;
    const auto start = [&](int64_t band) {
      return item.rows.begin + static_cast<int>(item.rows.size() * band / bands);
    };
    for (int row = start(index % bands); row < start(index % bands + 1); ++row)
      merge_row(problem, partials, item, request, row, interruption);
  });
}

}  // namespace foveal::cpu
