#include "core/plan_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/planner.h"

namespace foveal::core {
namespace {

/// The planner's executor on one thread.
struct SerialExecutor {
  template <class Step>
  static void for_each(int count, const Step& step) {
    for (int i = 0; i < count; ++i) step(i);
  }

  template <class Step>
  static void for_each_member(int members, const Step& step) {
    for_each(members, step);
  }

  static Range share_of(int count) { return {0, count}; }

  template <class Count>
  static void sum_before(Count* values, int count) {
    values[count] = 0;
    std::exclusive_scan(values, values + count + 1, values, Count{0});
  }

  static int add(int& counter, int value) { return std::exchange(counter, counter + value); }
  static void raise(int& largest, int value) { largest = std::max(largest, value); }
};

template <class T>
size_t bytes_of(int64_t count) {
  return sizeof(T) * static_cast<size_t>(count);
}

size_t merges_offset(const PlanLayout& layout) {
  return sizeof(PlanHeader) + bytes_of<RequestMark>(layout.has_marks ? layout.requests : 0);
}

size_t part_offset(const PlanLayout& layout, int index) {
  size_t offset = merges_offset(layout) + bytes_of<MergeItem>(layout.merge_capacity());
  for (const PartLayout& part : std::span(layout.parts, static_cast<size_t>(index)))
    offset += bytes_of<WorkList>(part.workers()) +
              bytes_of<WorkItem>(int64_t{part.items_per_member()} * part.members());
  return offset;
}

int partial_capacity(const PlanLayout& layout) {
  return layout.parts[0].partial_capacity + layout.parts[1].partial_capacity;
}

/// The kernels take turns at the slots.
int64_t leg_rows(const PlanLayout& layout) {
  return std::max(layout.parts[0].leg_rows(), layout.parts[1].leg_rows());
}

template <class T>
T* at(void* memory, size_t offset) {
  return reinterpret_cast<T*>(static_cast<uint8_t*>(memory) + offset);
}

}  // namespace

PlanLayout lay_out_plan(const AttentionProblem& problem, std::span<const Tiling> tilings,
                        const PlanOptions& options, ThinRule thin) {
  PlanLayout layout;
  layout.thin = thin;
  layout.requests = problem.batch.requests_with_padding();
  layout.partial_stride = partial_stride(problem);
  layout.has_marks = !tilings.empty() && (problem.batch.has_uneven_queries() || problem.batch_invariant);
  for (const Tiling& tiling : tilings) {
    const Requests requests = tilings.size() == 1      ? Requests::kAll
                              : layout.part_count == 0 ? Requests::kAllOrWide
                                                       : Requests::kThin;
    layout.parts[layout.part_count++] = lay_out_part(problem, tiling, options, requests);
  }
  return layout;
}

size_t PlanLayout::plan_bytes() const {
  if (is_even()) return 0;
  return part_offset(*this, part_count) +
         (part_count > 0 ? PlannerScratch<false>::bytes(*this) : bytes_of<Request>(requests));
}

void* PlanLayout::tail(void* plan_memory) const {
  return at<void>(plan_memory, part_offset(*this, part_count));
}

PlanView PlanLayout::view(void* plan_memory, uint64_t stamp, int part) const {
  const PartLayout& own = parts[part];
  PlanView view;
  view.requests = requests;
  view.request_divisor = Divisor(requests);
  view.workers = own.workers();
  view.merge_capacity = merge_capacity();
  view.tile_rows = own.tiling.tile_rows;
  view.cluster_shift = std::countr_zero(static_cast<unsigned>(own.tiling.cluster_tiles));
  view.rule = own.rule;
  if (is_even()) {
    view.deal = own.even_deal();
    return view;
  }
  // Unless a request's rows decide its kernel, the thin one checks the plan, and an idle wide one may just
  // end.
  const int least_wide_rows = part_count == 1 ? 0 : thin.least_key_ratio == 0 ? thin.most_rows + 1 : kMaxInt;
  view.unplanned_rows = part == 0 ? Range{least_wide_rows, kMaxInt} : Range{0, least_wide_rows};
  view.header = at<PlanHeader>(plan_memory, 0);
  view.marks = has_marks && stamp != 0 ? at<RequestMark>(plan_memory, sizeof(PlanHeader)) : nullptr;
  view.merges = at<MergeItem>(plan_memory, merges_offset(*this));
  view.lists = at<WorkList>(plan_memory, part_offset(*this, part));
  view.items = at<WorkItem>(view.lists, bytes_of<WorkList>(own.workers()));
  view.stamp = stamp;
  view.item_capacity = own.items_per_member() * own.members();
  return view;
}

size_t PlanLayout::partial_bytes() const {
  return static_cast<size_t>((partial_capacity(*this) + leg_rows(*this)) *
                             partial_row_bytes(partial_stride)) +
         bytes_of<SoftmaxState>(leg_rows(*this));
}

Partials PlanLayout::partials(void* workspace, int part) const {
  auto* const states = static_cast<SoftmaxState*>(workspace);
  return {.states = states,
          .values = reinterpret_cast<float*>(states + partial_capacity(*this) + 2 * leg_rows(*this)),
          .stride = partial_stride,
          .first_slot_row = partial_capacity(*this),
          .slot_rows = parts[part].slot_rows,
          .to_folded_states = static_cast<int>(leg_rows(*this))};
}

void plan_on_host(const AttentionProblem& problem, const PlanLayout& layout, void* plan_memory,
                  uint64_t stamp) {
  const PlannerTask task(layout, plan_memory, stamp);
  if (is_usual_to_plan(problem, layout)) {
    write_plan<true, SerialExecutor>(problem, task, layout.tail(plan_memory));
  } else {
    write_plan<false, SerialExecutor>(problem, task, layout.tail(plan_memory));
  }
}

}  // namespace foveal::core
