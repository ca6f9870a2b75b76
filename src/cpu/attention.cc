// The CPU's attention kernel: how its work is planned and dealt to threads, and how pieces are merged.
#include <algorithm>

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
  return {.tile_rows = small_tiles ? kDecodeRows : largest_tile(problem),
          .key_block = core::kListAlignment,
          .workers = together * (target.processors > 1 ? target.processors * kListsPerThread : 1),
          .item_cost = 1,
          .split_cost = 1,
          .least_piece = 4,
          .invariant_piece = 1024,
          .schedule = together > 1 ? Schedule::kPerHead : Schedule::kPersistent};
}

size_t thread_bytes(const core::AttentionProblem& problem) {
  return scratch_bytes_of<TileRunner>(problem, core::Partials{}, nullptr);
}

size_t scratch_bytes(const core::AttentionProblem& problem, const core::Target& target) {
  return thread_bytes(problem) * static_cast<size_t>(target.processors);
}

/// Takes the first item of every list, then the second, and so on.
void run_lists(const core::AttentionProblem& problem, const core::PlanView& plan, core::Range workers,
               TileRunner& runner, Interruption& interruption) {
  int longest = 0;
  for (int worker = workers.begin; worker < workers.end; ++worker) {
    longest = std::max(longest, plan.lists[worker].items.size());
  }
  for (int step = 0; step < longest && !interruption.requested(); ++step) {
    for (int worker = workers.begin; worker < workers.end; ++worker) {
      const core::Range items = plan.lists[worker].items;
      if (step < items.size()) runner.add(core::resolve(problem, plan.items[items.begin + step]));
    }
  }
  runner.flush();
}

void run(const core::AttentionProblem& problem, const core::PlanView& plan, const core::Partials& partials,
         void* memory, const core::Target& target) {
  int workers = plan.workers;  // Small calls leave the last lists empty, and need not wake other threads.
  while (workers > 0 && plan.lists[workers - 1].items.empty()) --workers;
  const int together = lists_together(problem);
  const size_t share = thread_bytes(problem);
  Interruption& interruption = Interruption::current();
  parallel_for(target.processors, core::ceil_div(workers, together), 1, [&](int64_t index, int thread) {
    Scratch scratch(memory, share * static_cast<size_t>(thread));
    TileRunner runner(scratch, problem, partials, &interruption);
    const int first = static_cast<int>(index) * together;
    run_lists(problem, plan, {first, std::min(first + together, workers)}, runner, interruption);
  });
}

/// Adds the pieces in their order.
void merge_row(const core::AttentionProblem& problem, const core::Partials& partials,
               const core::MergeItem& item, const core::Request& request, int row,
               Interruption& interruption) {
  float values[2][kMaxRowWidth];
  RowSum total{{}, values[0]};
  for (int first = 0; first < item.pieces; first += kTermsInASum) {
    RowSum sum{{}, values[1]};
    for (int piece = first; piece < std::min(first + kTermsInASum, item.pieces); ++piece) {
      const int64_t own = item.partial_row + int64_t{piece} * item.rows.size() + (row - item.rows.begin);
      sum.add({partials.states[own], partials.row(own)}, problem.value_dim);
    }
    total.add(sum, problem.value_dim);
  }
  total.finish(problem, request, item.kv_head, row, interruption);
}

}  // namespace

const core::AttentionKernel kAttention = {
    .info = {"cpu/attention", "Every sparse and dense call, in fp32, bf16 or fp16", DeviceKind::kCpu, 0, 0},
    .refusal = refusal,
    .tiling = tiling,
    .scratch_bytes = scratch_bytes,
    .run = run};

void merge_partials(const core::AttentionProblem& problem, const core::PlanView& plan,
                    const core::Partials& partials, const core::Target& target) {
  constexpr int64_t kFloatsWorthAThread = 1 << 16;
  const int count = std::min(*plan.merge_count, plan.merge_capacity);
  if (count == 0) return;
  const int64_t floats = int64_t{plan.merges[0].rows.size()} * plan.merges[0].pieces * problem.value_dim;
  const int64_t grain = kFloatsWorthAThread / std::max<int64_t>(floats, 1);
  Interruption& interruption = Interruption::current();
  parallel_for(target.processors, count, grain, [&](int64_t index, int /*thread*/) {
    const core::MergeItem& item = plan.merges[index];
    const core::Request request = problem.request(item.request);
    const core::Range rows = item.rows.intersect({0, request.queries * problem.group.value()});
    for (int row = rows.begin; row < rows.end; ++row)
      merge_row(problem, partials, item, request, row, interruption);
  });
}

}  // namespace foveal::cpu
