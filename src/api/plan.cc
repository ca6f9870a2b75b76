#include "foveal/plan.h"

#include "api/messages.h"
#include "api/plan_state.h"

namespace foveal {
namespace api {
namespace {

int64_t side_of(int64_t keys) { return keys == core::SlidingWindow::kUnbounded ? -1 : keys; }

/// Calls `visit(worker, list, items)` on a copy of the plan in host memory.
template <class Visit>
void for_each_worker(const PlanState& state, const Visit& visit) {
  if (state.memory == nullptr) return;
  const Buffer copy(Device{}, state.layout.plan_bytes(), {});
  synchronize(state.device);
  copy_and_wait(state.device, copy.data(), state.memory, copy.bytes());
  const core::PlanView view = state.layout.view(copy.data(), state.stamp);
  if (!view.is_written())
    fail("plan: got one that has only been captured in a graph; expected one that has run");
  for (int worker = 0; worker < view.workers; ++worker) visit(worker, view.lists[worker], view.items);
}

}  // namespace

PlanShape::PlanShape(const core::AttentionProblem& problem)
    : properties_{{{"sparse", problem.is_sparse},
                   {"ragged", problem.batch.is_ragged()},
                   {"seqlens_q", problem.batch.seqlens_q.present()},
                   {"requests", problem.batch.requests},
                   {"query tokens", problem.batch.tokens},
                   {"most keys", problem.batch.max_keys},
                   {"heads", problem.heads},
                   {"KV heads", problem.kv_heads},
                   {"head size", problem.key_dim},
                   {"value_dim", problem.value_dim},
                   {"extra indices", problem.extra_lists.count},
                   {"left window", side_of(problem.mask.window.left)},
                   {"right window (0 if causal)", side_of(problem.mask.window.right)},
                   {"batch_invariant", problem.batch_invariant}}} {}

void PlanShape::require_same(const PlanShape& call) const {
  for (size_t index = 0; index < properties_.size(); ++index) {
    const auto [name, value] = properties_[index];
    if (const int64_t expected = call.properties_[index].value; value != expected) {
      fail("plan: got one made for other shapes or options, with ", name, " = ", value, "; expected ", name,
           " = ", expected);
    }
  }
}

}  // namespace api

Schedule Plan::schedule() const { return state_->layout.schedule; }

const char* Plan::kernel() const { return state_->kernel; }

std::vector<PlanItem> Plan::items() const {
  std::vector<PlanItem> found;
  api::for_each_worker(*state_, [&](int worker, const core::WorkList& list, const core::WorkItem* items) {
    for (int index = list.items.begin; index < list.items.end; ++index) {
      const core::WorkItem& item = items[index];
      // Ragged padding is no request of the caller's.
      if (item.rows.empty() || item.request >= state_->requests) continue;
      found.push_back({worker, item.request, item.kv_head, item.rows.begin, item.rows.end, item.keys.begin,
                       item.keys.end});
    }
  });
  return found;
}

std::vector<std::int64_t> Plan::loads() const {
  std::vector<std::int64_t> found;
  api::for_each_worker(
      *state_, [&](int, const core::WorkList& list, const core::WorkItem*) { found.push_back(list.load); });
  return found;
}

}  // namespace foveal
