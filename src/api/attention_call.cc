#include "api/attention_call.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "api/attention_problems.h"
#include "api/checks.h"
#include "api/messages.h"
#include "api/views.h"

namespace foveal::api {
namespace {

QueryTail tail_of(const Tensor& q, const std::optional<Tensor>& tail, std::optional<int64_t> start = {}) {
  if (!tail || q.rank() == 0 || tail->rank() == 0 || tail->shape[-1] == 0) return {};
  return {&*tail, start.value_or(q.shape[-1])};
}

/// A call that leaves the splits open takes its plan's.
void require_planned(const char* name, int planned, int asked) {
  if (asked != 0 && asked != planned) {
    fail("plan: got one made with ", name, " = ", planned > 0 ? text(planned) : "none", "; expected ", name,
         " = ", asked);
  }
}

/// Plans in the caller's memory share a stamp if one can stand for the other, since planning again there
/// keeps the earlier `Plan` in use. New memory may hold the remains of a plan just like this one.
uint64_t stamp_for(const PlanShape& shape, const core::PlanLayout& layout, bool has_new_memory) {
  static std::atomic<int64_t> new_plans = 0;
  uint64_t stamp = 0;
  const auto mix = [&](int64_t value) {
    stamp = (std::rotl(stamp, 23) + static_cast<uint64_t>(value) + 1) * 0x9E3779B97F4A7C15;
  };
  shape.for_each_value(mix);
  mix(layout.part_count);
  mix(layout.thin.most_rows);
  for (const core::PartLayout& part : layout.parts) {
    for (const int value : {part.teams, part.row_members, part.head_members, part.unit_capacity,
                            part.merge_capacity, part.tiling.tile_rows, part.tiling.key_block,
                            static_cast<int>(part.rule.splitting), part.rule.value}) {
      mix(value);
    }
  }
  mix(has_new_memory ? ++new_plans : 0);
  return stamp | 1;
}

}  // namespace

PlannedCall::PlannedCall(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                         const AttentionOptions& options)
    : Call("q", q),
      q_(q),
      q_tail_(tail_of(q, options.q_tail, options.tail_start)),
      problem_(dense_problem(*this, q, k, v, options)) {
  read_plan_options(options.splits, options.split_size, options.plan);
}

PlannedCall::PlannedCall(const Tensor& q, const Tensor& kv, const Tensor& indices,
                         const SparseAttentionOptions& options)
    : Call("q", q),
      q_(q),
      q_tail_(tail_of(q, options.q_tail)),
      problem_(sparse_problem(*this, q, kv, indices, options)) {
  read_plan_options(options.splits, {}, options.plan);
}

void PlannedCall::read_plan_options(std::optional<int64_t> splits, std::optional<int64_t> split_size,
                                    const Plan* plan) {
  if (splits && split_size) fail("splits: got it together with split_size; expected at most one of them");
  if (splits) options_.splits = require_between("splits", *splits, 1, core::kMaxSplits);
  if (split_size) options_.split_size = require_between("split_size", *split_size, 1, core::kMaxInt);
  if (plan == nullptr) return;

  given_plan_ = &plan->state();
  if (given_plan_->target.device != device()) {
    fail("plan: got one on device ", given_plan_->target.device, "; expected ", device(), ", like q");
  }
  given_plan_->shape.require_same(PlanShape(problem_));
  require_planned("splits", given_plan_->options.splits, options_.splits);
  require_planned("split_size", given_plan_->options.split_size, options_.split_size);
  options_ = given_plan_->options;
}

bool PlannedCall::has_work() const {
  return problem_.batch.tokens > 0 && problem_.batch.requests > 0 && problem_.batch.max_keys > 0 &&
         (problem_.k.slots > 0 || problem_.extra.slots > 0);
}

Dims PlannedCall::out_shape() const { return leading(q_.shape, q_.rank() - 1, {problem_.value_dim}); }

bool PlannedCall::try_split_queries() {
  const Tensor& tail = *q_tail_.rows;
  if (q_.shape[-1] != core::kTailColumn || tail.shape[-1] != core::kTailWidth || needs_copy(q_) ||
      needs_copy(tail) || q_tail_.start % core::kTailColumn != 0 || !has_work())
    return false;
  problem_.q = query_layout(q_, q_.dtype);
  problem_.q_tail = query_layout(tail, q_.dtype);
  problem_.q_tail.data -= q_tail_.start * core::element_bytes(q_.dtype);
  problem_.is_q_split = true;
  problem_.adds_tail = has_added_tail();
  if (!Route::exists(problem_, options_, target())) problem_.is_q_split = problem_.adds_tail = false;
  return problem_.is_q_split;
}

void PlannedCall::lay_out_rows(const Tensor& out) {
  problem_.out = token_rows("out", out, q_.rank() - 2, true);
  if (q_tail_.rows != nullptr && try_split_queries()) return;
  problem_.q = query_layout(q_, q_.dtype, q_tail_);
  if (q_.dtype != DType::kFloat8E4m3 || !has_work()) return;
  // A sum would lose most of its bits in e4m3.
  if (!has_added_tail() && Route::exists(problem_, options_, target())) return;
  const DType type = unquantised_type(problem_).value_or(out.dtype);
  problem_.q = query_layout(q_, type, q_tail_);
  // A GPU's 16-bit kernels write the type of their queries.
  if (type != out.dtype && device().kind != DeviceKind::kCpu) problem_.out = scratch_rows(out.shape, type);
}

void PlannedCall::choose_route() {
  route_ = Route(problem_, options_, target());
  set_kernel_name(route_.kernel().info.name);
}

void AttentionCall::add_results(bool heads_first) {
  const Dims rows = heads_first ? leading(q_.shape, q_.rank() - 3, {q_.shape[-2], q_.shape[-3]})
                                : leading(q_.shape, q_.rank() - 1);
  add_result("out", out_type(), out_shape(),
             q_.dtype == DType::kFloat8E4m3 ? std::optional(DType::kFloat16) : std::nullopt);
  add_result("lse", DType::kFloat32, rows);
  if (problem_.is_sparse) add_result("max_logits", DType::kFloat32, rows);
}

core::RowCopy AttentionCall::conversion_of_out() const {
  return {.to = token_rows("out", result(0), q_.rank() - 2, true),
          .from = problem_.out,
          .column_stride = core::element_bytes(problem_.out.type),
          .tokens = problem_.batch.tokens,
          .heads = problem_.heads,
          .width = problem_.value_dim};
}

core::RowCopy AttentionCall::sinks_as_lse() const {
  constexpr int64_t kBytes = sizeof(float);
  const core::Divisor tokens = problem_.out.batch_tokens;
  const core::Sinks& sinks = problem_.sink;
  return {.to = {address_of(result(1).data), kBytes * tokens.value() * problem_.heads,
                 kBytes * problem_.token_step, kBytes * problem_.head_step, tokens, DType::kFloat32},
          .from = {const_cast<uint8_t*>(sinks.data), 0, 0, sinks.stride, tokens, sinks.type},
          .tokens = problem_.batch.tokens,
          .heads = problem_.heads,
          .width = 1,
          .for_minus_infinity = problem_.empty_lse};
}

void AttentionCall::prepare() {
  lay_out_rows(result(0));
  if (!problem_.is_q_split) problem_.q = place_queries(q_, problem_.q.type, q_tail_);
  if (problem_.out.type != result(0).dtype)
    out_offset_ = reserve(static_cast<size_t>(conversion_of_out().rows() * problem_.out.head_stride));
  problem_.lse = reinterpret_cast<float*>(address_of(result(1).data));
  if (problem_.is_sparse) problem_.max_logits = reinterpret_cast<float*>(address_of(result(2).data));
  if (!has_work()) return;

  choose_route();
  if (route_.kernel().own_items == nullptr) shared_lists_ = SharedLists::of(problem_, options_, target());
  if (shared_lists_) token_counts_offset_ = reserve(static_cast<size_t>(problem_.batch.tokens));
  // This layer may need another kernel than the plan's, with other tiles.
  const bool is_planned =
      given_plan_ != nullptr && given_plan_->has_work && given_plan_->route.layout() == route_.layout();
  if (route_.needs_planner() && !is_planned) plan_offset_ = reserve(route_.layout().plan_bytes());
  route_offset_ = reserve(std::max(route_.workspace_bytes(problem_, target()),
                                   shared_lists_ ? shared_lists_->workspace_bytes() : 0));
}

void AttentionCall::launch(uint8_t* workspace) {
  if (!has_work()) {
    const std::array values{0.0F, problem_.empty_lse, -core::kInfinity};
    for (size_t index = 0; index < results().size(); ++index)
      fill(result(index), q_.rank() - 2, core::bit_cast<uint32_t>(values[index]));
    if (problem_.lse_with_sink && !result(1).empty()) backend().copy_rows(sinks_as_lse(), target());
    return;
  }
  fetch_queries(problem_.q, workspace);
  if (!problem_.is_q_split) problem_.q_tail = problem_.q;
  if (out_offset_) problem_.out.data = workspace + *out_offset_;
  if (shared_lists_) {
    shared_lists_->run(problem_, workspace + token_counts_offset_, workspace + route_offset_, target());
    problem_.token_counts = workspace + token_counts_offset_;
  }
  const bool takes_given_plan = given_plan_ != nullptr && !plan_offset_;
  void* const plan = takes_given_plan ? given_plan_->memory : workspace + plan_offset_.value_or(0);
  if (plan_offset_) backend().plan(problem_, route_.layout(), plan, 0, target());
  route_.run(problem_, plan, takes_given_plan ? given_plan_->stamp : 0, workspace + route_offset_, target());
  if (out_offset_) backend().copy_rows(conversion_of_out(), target());
}

void PlanCall::prepare() {
  if (static_cast<size_t>(options_.schedule) >= kScheduleNames.size()) {
    fail("schedule: got ", options_.schedule, "; expected auto, grid, persistent or per_head");
  }
  // The kernel is the one that a contiguous `out` would get. Planning reads no query, so it copies none.
  lay_out_rows(Tensor(nullptr, out_type(), out_shape()));
  if (!has_work()) return;

  choose_route();
  if (given_plan_ != nullptr && given_plan_->route.layout() != route_.layout()) {
    const auto describe = [](const char* kernel, const core::PlanLayout& layout) {
      return text(kernel, " with schedule ", layout.parts[0].schedule, " and ", layout.parts[0].workers(),
                  " workers");
    };
    fail("plan: got one for ", describe(given_plan_->kernel, given_plan_->route.layout()),
         "; expected one laid out for ", describe(route_.kernel().info.name, route_.layout()));
  }
  reserve(route_.layout().plan_bytes());
}

void PlanCall::launch(uint8_t* workspace) {
  if (!has_work() || route_.layout().is_even()) return;
  memory_ = workspace;
  stamp_ = given_plan_ != nullptr && given_plan_->memory == memory_
               ? given_plan_->stamp
               : stamp_for(PlanShape(problem_), route_.layout(), has_new_memory_);
  backend().plan(problem_, route_.layout(), memory_, stamp_, target());
}

Plan PlanCall::make_plan(Context context, bool has_new_memory) {
  has_new_memory_ = has_new_memory || !context.workspace;
  auto state = std::make_shared<PlanState>();
  if (!context.workspace && workspace_bytes() > 0) {
    // Not in stream order: the plan may outlive the stream.
    state->own_memory = std::make_unique<Buffer>(device(), workspace_bytes(), std::nullopt);
    context.workspace = {state->own_memory->data(), state->own_memory->bytes()};
  }
  run(context);
  state->target = target();
  state->problem = problem_;
  state->has_work = has_work();
  state->shape = PlanShape(problem_);
  state->options = options_;
  state->route = route_;
  state->kernel = kernel_name();
  state->memory = memory_;
  state->stamp = stamp_;
  return Plan(std::move(state));
}

}  // namespace foveal::api
