#include "foveal/plan.h"

#include <algorithm>

#include "api/messages.h"
#include "api/plan_state.h"
#include "core/runs.h"

namespace foveal {
namespace api {
namespace {

int64_t side_of(int64_t keys) { return keys == core::SlidingWindow::kUnbounded ? -1 : keys; }

/// A plan's items and loads. A worker of two kernels runs its list for the first, then that for the second.
class Listing {
 public:
  explicit Listing(const PlanState& state) : state_(state) {
    if (!state.has_work) return;
    const core::PlanLayout& layout = state.route.layout();
    const Buffer copy(Device{}, std::max<size_t>(layout.plan_bytes(), 1), {});
    if (!layout.is_even()) {
      synchronize(state.target.device);
      copy_and_wait(state.target.device, copy.data(), state.memory, copy.bytes());
      if (static_cast<const core::PlanHeader*>(copy.data())->stamp != state.stamp)
        fail("plan: got one that has only been captured in a graph; expected one that has run");
    }
    if (layout.part_count == 0) add_own_items(static_cast<const core::Request*>(layout.tail(copy.data())));
    for (int part = 0; part < layout.part_count; ++part)
      add_lists(layout.view(copy.data(), state.stamp, part), layout.parts[part].tiling);
    std::stable_sort(items.begin(), items.end(),
                     [](const PlanItem& a, const PlanItem& b) { return a.worker < b.worker; });
  }

  std::vector<PlanItem> items;
  std::vector<std::int64_t> loads;

 private:
  void add_workers(int workers) { loads.resize(std::max(loads.size(), static_cast<size_t>(workers))); }

  void add(const PlanItem& item, const core::Tiling& tiling) {
    add_workers(item.worker + 1);
    loads[static_cast<size_t>(item.worker)] +=
        core::ceil_div(item.key_end - item.key_begin, tiling.key_block) + tiling.item_cost;
    // Ragged padding is no request of the caller's.
    if (item.row_begin < item.row_end && item.request < state_.problem.batch.requests) items.push_back(item);
  }

  void add_lists(const core::PlanView& view, const core::Tiling& tiling) {
    add_workers(view.workers);
    for (int worker = 0; worker < view.workers; ++worker) {
      const core::Range list = view.items_of(worker);
      for (int index = list.begin; index < list.end; ++index) {
        core::WorkItem item = view.item(worker, index);
        if (view.is_even()) item.keys = keys_of_even_item(view, item);
        add({worker, item.request, item.kv_head, item.rows.begin, item.rows.end, item.keys.begin,
             item.keys.end},
            tiling);
      }
    }
  }

  /// Such a call has no lengths in tensors.
  core::Range keys_of_even_item(const core::PlanView& view, const core::WorkItem& item) const {
    core::Tile run;
    core::resolve(state_.problem, view, item, run);
    return run.keys;
  }

  void add_own_items(const core::Request* requests) {
    const core::AttentionKernel& kernel = state_.route.kernel();
    const core::AttentionProblem problem = state_.route.as_expected(state_.problem);
    const core::Tiling tiling = kernel.tiling(problem, state_.target);
    const std::span all(requests, static_cast<size_t>(state_.route.layout().requests));
    add_workers(tiling.workers);
    for (const PlanItem& item : kernel.own_items(problem, all, state_.target)) add(item, tiling);
  }

  const PlanState& state_;
};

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
                   {"causal with total_keys", problem.mask.bounds.total_keys.present()},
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

Schedule Plan::schedule() const {
  return state_->options.schedule != Schedule::kAuto ? state_->options.schedule : state_->route.schedule();
}

const char* Plan::kernel() const { return state_->kernel; }

std::vector<PlanItem> Plan::items() const { return api::Listing(*state_).items; }

std::vector<std::int64_t> Plan::loads() const { return api::Listing(*state_).loads; }

}  // namespace foveal
