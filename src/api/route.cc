#include "api/route.h"

#include <algorithm>

#include "api/device.h"

namespace foveal::api {
namespace {

/// The tiles of the kernels for decoding have up to so many rows.
constexpr int kMostThinRows = 32;
/// Of e4m3 queries those kernels take fewer: see `few_rows::query_refusal`.
constexpr int kMostThinRowsOfE4m3 = 16;
/// A request of so many rows costs such a kernel little.
constexpr int kMostRowsInThinTiles = 64;
/// A launch of its own costs a short prompt some 16 microseconds. Wide tiles lose as much on decodes of a
/// thousand keys, once one key of each comes to so many elements for a multiprocessor.
constexpr int kLeastElementsForTwo = 1000;
/// A key and a value of fewer elements together take a wide tile no less time.
constexpr int kLeastKeyElements = 192;
/// Up to so many tokens that divide evenly among the requests are taken for speculative ones.
constexpr int kMostSpeculativeTokens = 512;
/// See `core::ThinRule`.
constexpr int kLeastKeyRatio = 2;

int rows_of(const core::AttentionProblem& problem, int64_t queries) {
  return core::clamp_to_int(queries * problem.group.value(), 0, core::kMaxInt);
}

int mean_rows(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  return rows_of(
      problem, batch.is_ragged() ? core::ceil_div(batch.tokens, std::max(batch.requests, 1)) : batch.queries);
}

/// Of a ragged call's longest request, if the others have one query each.
int most_rows(const core::AttentionProblem& problem) {
  return rows_of(problem, int64_t{1} + std::max(problem.batch.tokens - problem.batch.requests, 0));
}

int most_thin_rows(const core::AttentionProblem& problem) {
  return problem.q.type == DType::kFloat8E4m3 ? kMostThinRowsOfE4m3 : kMostThinRows;
}

/// What the second of two kernels is to expect.
int thin_rows(const core::AttentionProblem& problem) {
  return std::clamp(most_thin_rows(problem), problem.group.value(), mean_rows(problem));
}

/// Whether a ragged call has no wide request, for certain or by all odds.
bool looks_thin(const core::AttentionProblem& problem) {
  const core::Batch& batch = problem.batch;
  const bool is_speculative = batch.tokens % batch.requests == 0 && batch.tokens <= kMostSpeculativeTokens;
  return mean_rows(problem) <= kMostThinRows &&
         (most_rows(problem) <= kMostRowsInThinTiles || is_speculative);
}

/// What a kernel is to expect that gets all requests. Wide tiles lose a tenth on thin requests, and thin
/// tiles three quarters on wide ones. Under `batch_invariant` the other requests must not sway it.
int usual_rows(const core::AttentionProblem& problem) {
  if (problem.batch_invariant && problem.batch.has_uneven_queries()) return core::kMaxInt;
  if (!problem.batch.is_ragged()) return mean_rows(problem);
  return looks_thin(problem) ? mean_rows(problem) : most_rows(problem);
}

bool has_cuts(const core::PlanOptions& options) { return options.splits > 0 || options.split_size > 0; }

Dealing dealing_for(const core::PlanOptions& options) {
  return has_cuts(options) || options.schedule != Schedule::kAuto ? Dealing::kByPlan : Dealing::kAny;
}

bool may_mix(const core::AttentionProblem& problem, const core::PlanOptions& options,
             const core::Target& target) {
  const core::Batch& batch = problem.batch;
  // With the caller's own cuts, a query has the same bits in a chunk of any length.
  if (problem.batch_invariant) return batch.has_uneven_queries() && !has_cuts(options);
  if (!batch.is_ragged()) return false;
  const int each = problem.key_dim + (problem.is_latent ? 0 : problem.value_dim);
  const int64_t elements = int64_t{batch.requests} * problem.kv_heads * std::max(each, kLeastKeyElements);
  return elements >= int64_t{kLeastElementsForTwo} * target.processors &&
         mean_rows(problem) <= kMostThinRows && !looks_thin(problem);
}

}  // namespace

bool Route::exists(const core::AttentionProblem& problem, const core::PlanOptions& options,
                   const core::Target& target) {
  core::AttentionProblem usual = problem;
  usual.usual_rows = usual_rows(problem);
  return find_kernel(usual, target, dealing_for(options)) != nullptr;
}

Route::Route(const core::AttentionProblem& problem, const core::PlanOptions& options,
             const core::Target& target) {
  const bool is_gpu = target.device.kind != DeviceKind::kCpu;
  if (is_gpu && may_mix(problem, options, target) && take_two_kernels(problem, options, target)) return;
  core::AttentionProblem usual = problem;
  usual.usual_rows = usual_rows(problem);
  stops_[0] = {&choose_kernel(usual, target, dealing_for(options)), usual.usual_rows};
  const core::Tiling tiling = kernel().tiling(usual, target);
  layout_ = core::lay_out_plan(problem, {&tiling, kernel().own_items == nullptr ? 1U : 0U}, options);
}

bool Route::take_two_kernels(core::AttentionProblem problem, const core::PlanOptions& options,
                             const core::Target& target) {
  const bool is_invariant = problem.batch_invariant;
  const bool is_mostly_thin = mean_rows(problem) <= most_thin_rows(problem);
  const std::array rows = {is_invariant ? core::kMaxInt : most_rows(problem),
                           is_invariant ? problem.group.value() : thin_rows(problem)};
  if (rows[1] > kMostThinRows) return false;
  std::array<Stop, 2> stops;
  std::array<core::Tiling, 2> tilings;
  for (size_t part = 0; part < stops.size(); ++part) {
    problem.usual_rows = rows[part];
    stops[part] = {find_kernel(problem, target, Dealing::kByPlan), rows[part]};
    if (stops[part].kernel == nullptr) return false;
    tilings[part] = stops[part].kernel->tiling(problem, target);
  }
  if (tilings[1].tile_rows >= tilings[0].tile_rows) return false;

  core::ThinRule thin{tilings[1].tile_rows, kLeastKeyRatio};
  // A request's kernel then follows from the request alone, and one that is never cut stays with the wide.
  if (is_invariant) thin = {std::min(thin.most_rows, rows_of(problem, core::kMaxInvariantQueries)), 0};
  if (rows_of(problem, problem.batch.most_queries()) <= thin.most_rows) {
    stops_[0] = stops[1];
    layout_ = core::lay_out_plan(problem, {&tilings[1], 1}, options);
  } else {
    stops_ = stops;
    usual_stop_ = is_mostly_thin ? 1 : 0;
    layout_ = core::lay_out_plan(problem, tilings, options, thin);
  }
  return true;
}

core::AttentionProblem Route::as_expected(core::AttentionProblem problem) const {
  problem.usual_rows = stops_[usual_stop_].usual_rows;
  return problem;
}

size_t Route::scratch_offset() const { return core::round_up(layout_.partial_bytes(), kScratchAlignment); }

size_t Route::workspace_bytes(const core::AttentionProblem& problem, const core::Target& target) const {
  size_t scratch_bytes = 0;
  for (const auto& [kernel, rows] : stops_) {
    if (kernel == nullptr || kernel->scratch_bytes == nullptr) continue;
    core::AttentionProblem own = problem;
    own.usual_rows = rows;
    scratch_bytes = std::max(scratch_bytes, kernel->scratch_bytes(own, target));
  }
  return scratch_offset() + scratch_bytes;
}

void Route::run(const core::AttentionProblem& problem, void* plan_memory, uint64_t stamp, uint8_t* workspace,
                const core::Target& target) const {
  core::AttentionProblem own = problem;
  core::PlanView plan;
  for (int part = 0; const auto& [kernel, rows] : stops_) {
    if (kernel == nullptr) break;
    own.usual_rows = rows;
    if (layout_.part_count > 0) plan = layout_.view(plan_memory, stamp, part);
    kernel->run(own, plan, layout_.partials(workspace, part++), workspace + scratch_offset(), target);
  }
  if (layout_.merge_capacity() == 0) return;
  backend_of(target.device)
      .merge_partials(problem, layout_.view(plan_memory, stamp), layout_.partials(workspace), target);
}

}  // namespace foveal::api
