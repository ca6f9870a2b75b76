// Attention: choose the kernels, plan, and run them.
#pragma once

#include <optional>

#include "api/call.h"
#include "api/plan_state.h"
#include "api/shared_lists.h"
#include "foveal/attention.h"

namespace foveal::api {

/// What attention and planning share: the problem and its route.
class PlannedCall : public Call {
 public:
  PlannedCall(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
              const AttentionOptions& options);
  PlannedCall(const Tensor& q, const Tensor& kv, const Tensor& indices,
              const SparseAttentionOptions& options);

 protected:
  void check_contents(HostCopies& copies) const override { api::check_contents(problem_, copies); }

  bool has_work() const;
  Dims out_shape() const;
  /// That of `out`, unless the caller gives another.
  DType out_type() const { return q_.dtype == DType::kFloat8E4m3 ? DType::kBFloat16 : q_.dtype; }
  /// Sets the rows of `q` and `out` as the kernel gets them, which may be copies without memory yet.
  void lay_out_rows(const Tensor& out);
  void choose_route();

  const Tensor& q_;
  QueryTail q_tail_;
  core::AttentionProblem problem_;
  core::PlanOptions options_;
  const PlanState* given_plan_ = nullptr;
  Route route_;

 private:
  bool has_added_tail() const { return q_tail_.rows != nullptr && q_tail_.start < q_.shape[-1]; }
  /// Whether a kernel takes `q` and its tail where they lie. The problem then has their rows.
  bool try_split_queries();
  void read_plan_options(std::optional<int64_t> splits, std::optional<int64_t> split_size, const Plan* plan);
};

/// Its results are out, lse and, if it is sparse, max_logits.
class AttentionCall final : public PlannedCall {
 public:
  template <class Third, class Options>
  AttentionCall(const Tensor& q, const Tensor& k, const Third& third, const Options& options)
      : PlannedCall(q, k, third, options) {
    add_results(options.heads_first);
  }

 private:
  void add_results(bool heads_first);
  /// For `lse_with_sink`, in a call without keys.
  core::RowCopy sinks_as_lse() const;
  core::RowCopy conversion_of_out() const;
  void prepare() override;
  void launch(uint8_t* workspace) override;

  std::optional<size_t> plan_offset_;        ///< None if the given plan serves, or none is needed.
  std::optional<SharedLists> shared_lists_;  ///< The route takes the tokens that these leave.
  size_t token_counts_offset_ = 0;
  size_t route_offset_ = 0;
  std::optional<size_t> out_offset_;  ///< If the kernel writes another type than that of `out`.
};

/// The plan is written into the workspace. With a plan among the options, it must come out laid out alike.
class PlanCall final : public PlannedCall {
 public:
  template <class Third, class Options>
  PlanCall(const Tensor& q, const Tensor& k, const Third& third, const Options& options, Schedule schedule)
      : PlannedCall(q, k, third, options) {
    if (schedule != Schedule::kAuto) options_.schedule = schedule;
  }

  /// `has_new_memory` says that the workspace was allocated for this plan.
  Plan make_plan(Context context, bool has_new_memory = false);

 private:
  void prepare() override;
  void launch(uint8_t* workspace) override;

  void* memory_ = nullptr;
  bool has_new_memory_ = false;
  uint64_t stamp_ = 0;
};

}  // namespace foveal::api
