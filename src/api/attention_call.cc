#include "api/attention_call.h"

#include "api/attention_problems.h"
#include "api/checks.h"
#include "api/messages.h"
#include "api/views.h"

namespace foveal::api {
namespace {

/// A call that leaves the splits open takes its plan's.
void require_planned(const char* name, int planned, int asked) {
  if (asked != 0 && asked != planned) {
    fail("plan: got one made with ", name, " = ", planned > 0 ? text(planned) : "none", "; expected ", name,
         " = ", asked);
  }
}

}  // namespace

PlannedCall::PlannedCall(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                         const AttentionOptions& options)
    : Call("q", q), q_(q), problem_(dense_problem(*this, q, k, v, options)) {
  read_plan_options(options.splits, options.split_size, options.plan);
}

PlannedCall::PlannedCall(const Tensor& q, const Tensor& kv, const Tensor& indices,
                         const SparseAttentionOptions& options)
    : Call("q", q), q_(q), problem_(sparse_problem(*this, q, kv, indices, options)) {
  read_plan_options(options.splits, {}, options.plan);
}

void PlannedCall::read_plan_options(std::optional<int64_t> splits, std::optional<int64_t> split_size,
                                    const Plan* plan) {
  if (splits && split_size) fail("splits: got it together with split_size; expected at most one of them");
  if (splits) options_.splits = require_between("splits", *splits, 1, core::kMaxSplits);
  if (split_size) options_.split_size = require_between("split_size", *split_size, 1, core::kMaxInt);
  if (plan == nullptr) return;

  given_plan_ = &plan->state();
  if (given_plan_->device != device()) {
    fail("plan: got one on device ", given_plan_->device, "; expected ", device(), ", like q");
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

void PlannedCall::choose_kernel_and_layout() {
  kernel_ = &choose_kernel(problem_, target());
  set_kernel_name(kernel_->info.name);
  layout_ = core::lay_out_plan(problem_, kernel_->tiling(problem_, target()), options_);
}

void AttentionCall::add_results() {
  const Dims rows = leading(q_.shape, q_.rank() - 1);
  add_result("out", q_.dtype, out_shape());
  add_result("lse", DType::kFloat32, rows);
  if (problem_.is_sparse) add_result("max_logits", DType::kFloat32, rows);
}

void AttentionCall::prepare() {
  problem_.q = place_queries(q_);
  problem_.out = token_rows("out", result(0), q_.rank() - 2, true);
  problem_.lse = reinterpret_cast<float*>(address_of(result(1).data));
  if (problem_.is_sparse) problem_.max_logits = reinterpret_cast<float*>(address_of(result(2).data));
  if (!has_work()) return;

  choose_kernel_and_layout();
  // This layer may need another kernel than the plan's, with other tiles.
  if (given_plan_ == nullptr || given_plan_->memory == nullptr || given_plan_->layout != layout_) {
    plan_offset_ = reserve(layout_.plan_bytes());
  }
  partials_offset_ = reserve(layout_.partial_bytes());
  if (kernel_->scratch_bytes != nullptr)
    scratch_offset_ = reserve(kernel_->scratch_bytes(problem_, target()));
}

void AttentionCall::check_contents(HostCopies& copies) const {
  PlannedCall::check_contents(copies);
  if (has_work() && !plan_offset_) check_plan(problem_, layout_, given_plan_->memory, copies);
}

void AttentionCall::launch(uint8_t* workspace) {
  if (!has_work()) {
    for (const Result& each : results()) {
      const bool is_out = &each == results().data();
      fill(each.tensor, q_.rank() - 2, is_out ? 0 : core::bit_cast<uint32_t>(-core::kInfinity));
    }
    return;
  }
  fetch_queries(problem_.q, workspace);
  void* const plan_memory = plan_offset_ ? workspace + *plan_offset_ : given_plan_->memory;
  if (plan_offset_) backend().plan(problem_, layout_, plan_memory, target());
  const core::PlanView plan = layout_.view(plan_memory);
  const core::Partials partials = layout_.partials(workspace + partials_offset_);
  kernel_->run(problem_, plan, partials, workspace + scratch_offset_, target());
  if (plan.merge_capacity > 0) backend().merge_partials(problem_, plan, partials, target());
}

void PlanCall::prepare() {
  if (static_cast<size_t>(options_.schedule) >= kScheduleNames.size()) {
    fail("schedule: got ", options_.schedule, "; expected auto, grid, persistent or per_head");
  }
  // The kernel is the one that a contiguous `out` would get. Planning reads no query, so it copies none.
  problem_.q = query_layout(q_);
  problem_.out = token_rows("out", Tensor(nullptr, q_.dtype, out_shape()), q_.rank() - 2, true);
  if (options_.schedule != Schedule::kAuto) layout_.schedule = options_.schedule;
  if (!has_work()) return;

  choose_kernel_and_layout();
  if (given_plan_ != nullptr && given_plan_->layout != layout_) {
    fail("plan: got one for ", given_plan_->kernel, " with schedule ", given_plan_->layout.schedule, " and ",
         given_plan_->layout.workers(), " workers; expected one laid out for ", kernel_->info.name,
         " with schedule ", layout_.schedule, " and ", layout_.workers(), " workers");
  }
  reserve(layout_.plan_bytes());
}

void PlanCall::launch(uint8_t* workspace) {
  if (!has_work()) return;
  memory_ = workspace;
  backend().plan(problem_, layout_, memory_, target());
}

Plan PlanCall::make_plan(Context context) {
  auto state = std::make_shared<PlanState>();
  if (!context.workspace) {
    // Not in stream order: the plan may outlive the stream.
    state->own_memory = std::make_unique<Buffer>(device(), workspace_bytes(), std::nullopt);
    context.workspace = {state->own_memory->data(), state->own_memory->bytes()};
  }
  run(context);
  state->device = device();
  state->shape = PlanShape(problem_);
  state->options = options_;
  state->layout = layout_;
  state->kernel = kernel_name();
  state->requests = problem_.batch.requests;
  state->memory = memory_;
  return Plan(std::move(state));
}

}  // namespace foveal::api
