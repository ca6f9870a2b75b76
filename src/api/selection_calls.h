// Choosing tokens: index scores, top-k, and both at once.
#pragma once

#include <optional>

#include "api/call.h"
#include "foveal/selection.h"

namespace foveal::api {

/// Its result is the scores, or with a count, the selected indices.
class IndexCall final : public Call {
 public:
  IndexCall(const Tensor& q, const Tensor& k, const Tensor& weights, const IndexOptions& options);
  IndexCall(const Tensor& q, const Tensor& k, const Tensor& weights, int64_t count,
            const SelectOptions& options);

 private:
  void prepare() override;
  void check_contents(HostCopies& copies) const override { api::check_contents(problem_, copies); }
  void launch(uint8_t* workspace) override;
  void write_scores(uint8_t* workspace);

  const Tensor& q_;
  core::IndexProblem problem_;
  std::optional<core::Selection> selection_;
  int64_t row_stride_ = 0;
  const core::IndexKernel* kernel_ = nullptr;  ///< Null if there is nothing to score.
  size_t scratch_offset_ = 0;
  std::optional<size_t> wide_scores_offset_;  ///< If the kernel can't write the type of `out`.
};

class TopKCall final : public Call {
 public:
  TopKCall(const Tensor& scores, int64_t count, const TopKOptions& options);

 private:
  void prepare() override;
  void check_contents(HostCopies& copies) const override { api::check_contents(problem_, copies); }
  void launch(uint8_t* workspace) override;
  bool has_work() const { return problem_.columns > 0 && !result(0).empty(); }

  core::TopKProblem problem_;
};

}  // namespace foveal::api
