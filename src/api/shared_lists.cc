#include "api/shared_lists.h"

#include <algorithm>
#include <utility>

#include "api/device.h"
#include "api/views.h"

namespace foveal::api {
namespace {

/// The rows of a group of tokens: one tile of the kernels for many heads.
constexpr int kGroupRows = 64;
/// For each multiprocessor. Looking costs about 11 microseconds, which a shorter call wins back too seldom.
/// Tokens that the shapes show to be one request's are sure to be neighbours.
constexpr int64_t kLeastKeysOfPrompt = 8192;
constexpr int64_t kLeastKeysOfRequests = 2560;

/// 1 if none can share. A group stays within a request, where the shapes show those.
int group_tokens(const core::AttentionProblem& problem) {
  const int longest = core::round_up(
      std::min(std::max(problem.lists.count, problem.extra_lists.count), core::ListSharing::kMostEntries),
      core::ListSharing::kListStep);
  const int most = std::clamp(std::min(kGroupRows / problem.heads, core::ListSharing::kMostEntries / longest),
                              1, core::SharedEntry::kMostReaders);
  const int neighbours = problem.q.batch_tokens.value();
  if (neighbours >= 4 * most) return most;
  int tokens = most;
  while (neighbours % tokens != 0) --tokens;
  return tokens;
}

bool is_worth_looking(const core::AttentionProblem& problem, const core::PlanOptions& options,
                      const core::Target& target) {
  const bool has_requests = problem.q.batch_tokens.value() < problem.batch.tokens;
  const int64_t least_keys = (has_requests ? kLeastKeysOfRequests : kLeastKeysOfPrompt) * target.processors;
  // A token's bits would depend on its neighbours, and the caller's cuts would fall on other lists.
  if (problem.batch_invariant || options.splits > 0 || options.schedule != Schedule::kAuto) return false;
  return problem.is_sparse && backend_of(target.device).share_lists != nullptr && problem.lists.count > 0 &&
         std::max(problem.k.slots, problem.extra.slots) <= core::ListSharing::kMostSlots &&
         target.shared_bytes >= core::ListSharing::kSharedBytes &&
         int64_t{problem.batch.tokens} * problem.batch.max_keys >= least_keys;
}

/// Problems number their lists as they do their tokens, by (batch, token).
core::IndexArray by_group(const core::AttentionProblem& problem, const void* data, int64_t group_bytes) {
  return {data, {problem.q.batch_tokens.value() * group_bytes, group_bytes, sizeof(int)}};
}

core::AttentionProblem of_groups(core::AttentionProblem problem, const core::ListSharing& sharing) {
  const auto lists_of = [&](const core::Unions& unions) {
    if (unions.capacity == 0) return core::IndexLists{};
    return core::IndexLists{
        by_group(problem, unions.entries, unions.capacity * int64_t{sizeof(core::SharedEntry)}),
        by_group(problem, unions.lengths, sizeof(int)), unions.capacity};
  };
  problem.has_shared_lists = true;
  problem.lists = lists_of(sharing.unions[0]);
  problem.extra_lists = lists_of(sharing.unions[1]);
  problem.token_counts = sharing.shared_tokens;
  problem.batch.requests = sharing.groups;
  problem.batch.queries = sharing.group_tokens;
  problem.batch.max_keys =
      core::round_up(problem.lists.count, core::kListAlignment) + problem.extra_lists.count;
  problem.usual_rows = sharing.group_tokens * problem.heads;
  return problem;
}

int capacity_for(const core::IndexLists& lists, const core::ListSharing& sharing) {
  const auto at_no_gain =
      static_cast<int>(static_cast<float>(lists.count * sharing.group_tokens) / sharing.key_cost);
  return std::max(at_no_gain, lists.count);
}

}  // namespace

std::optional<SharedLists> SharedLists::of(const core::AttentionProblem& problem,
                                           const core::PlanOptions& options, const core::Target& target) {
  if (!is_worth_looking(problem, options, target) || group_tokens(problem) == 1) return {};
  SharedLists shared;
  core::ListSharing& sharing = shared.sharing_;
  sharing.group_tokens = group_tokens(problem);
  sharing.groups = core::ceil_div(problem.batch.tokens, sharing.group_tokens);

  sharing.unions[0].capacity = problem.lists.count;
  sharing.unions[1].capacity = problem.extra_lists.count;
  const core::AttentionProblem groups = of_groups(problem, shared.placed_in(nullptr));
  const core::AttentionKernel* const kernel = find_kernel(groups, target, Dealing::kByPlan);
  if (kernel == nullptr) return {};
  sharing.least_keys = kernel->least_shared_keys;
  sharing.key_cost = kernel->shared_key_cost(groups, target);
  if (sharing.key_cost >= static_cast<float>(sharing.group_tokens)) return {};
  sharing.unions[0].capacity = capacity_for(problem.lists, sharing);
  sharing.unions[1].capacity = capacity_for(problem.extra_lists, sharing);

  const auto count = static_cast<size_t>(sharing.groups);
  for (size_t list = 0; list < 2; ++list) {
    shared.entries_[list] = shared.reserve(count * static_cast<size_t>(sharing.unions[list].capacity) *
                                           sizeof(core::SharedEntry));
    shared.lengths_[list] = shared.reserve(count * sizeof(int));
  }
  shared.shared_tokens_ = shared.reserve(count);

  const core::AttentionProblem unions = of_groups(problem, shared.placed_in(nullptr));
  shared.route_ = Route(unions, {.schedule = Schedule::kPersistent}, target);
  shared.plan_ = shared.reserve(shared.route_.layout().plan_bytes());
  shared.of_route_ = shared.reserve(shared.route_.workspace_bytes(unions, target));
  return shared;
}

size_t SharedLists::reserve(size_t bytes) {
  return std::exchange(bytes_, bytes_ + core::round_up(bytes, kScratchAlignment));
}

core::ListSharing SharedLists::placed_in(uint8_t* workspace) const {
  const auto at = [&](size_t offset) {
    return workspace != nullptr ? workspace + offset : address_of(nullptr);
  };
  core::ListSharing sharing = sharing_;
  for (size_t list = 0; list < 2; ++list) {
    sharing.unions[list].entries = reinterpret_cast<core::SharedEntry*>(at(entries_[list]));
    sharing.unions[list].lengths = reinterpret_cast<int*>(at(lengths_[list]));
  }
  sharing.shared_tokens = at(shared_tokens_);
  return sharing;
}

void SharedLists::run(const core::AttentionProblem& problem, uint8_t* token_counts, uint8_t* workspace,
                      const core::Target& target) const {
  const Backend& backend = backend_of(target.device);
  core::ListSharing sharing = placed_in(workspace);
  sharing.lone_tokens = token_counts;
  backend.share_lists(problem, sharing, target);
  const core::AttentionProblem unions = of_groups(problem, sharing);
  backend.plan(unions, route_.layout(), workspace + plan_, 0, target);
  route_.run(unions, workspace + plan_, 0, workspace + of_route_, target);
}

}  // namespace foveal::api
