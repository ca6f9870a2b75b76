// The operations around attention: merging, cache writes and reads, the dropout mask.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "api/call.h"
#include "foveal/attention.h"
#include "foveal/cache.h"

namespace foveal::api {

/// Its results are out, by default of the parts' type, and lse.
class MergeCall final : public Call {
 public:
  MergeCall(std::span<const Tensor> outs, std::span<const Tensor> lses, const MergeOptions& options,
            std::optional<DType> out_type);

 private:
  void prepare() override;
  void launch(uint8_t* workspace) override;

  int token_axes_ = 0;
  std::vector<core::MergePart> parts_;
  core::MergeProblem problem_;
};

class WriteCacheCall final : public Call {
 public:
  WriteCacheCall(std::span<const CacheWrite> writes, const Tensor& slots);

 private:
  void prepare() override {}
  void check_contents(HostCopies& copies) const override;
  void launch(uint8_t* workspace) override;

  std::vector<core::CacheProblem> problems_;
};

/// Its result is the rows: by default of a 16-bit or fp32 cache's type, else bf16.
class ReadCacheCall final : public Call {
 public:
  ReadCacheCall(const Tensor& cache, const Tensor& slots, const CacheOptions& options,
                std::optional<DType> out_type);

 private:
  void prepare() override;
  void check_contents(HostCopies& copies) const override { api::check_contents(problem_, copies); }
  void launch(uint8_t* workspace) override;

  int token_axes_;
  core::CacheProblem problem_;
};

class DropoutMaskCall final : public Call {
 public:
  DropoutMaskCall(const Tensor& mask, const DropoutMaskOptions& options);

 private:
  void prepare() override {}
  void launch(uint8_t* workspace) override;

  const Tensor& mask_;
  core::DropoutMaskProblem problem_;
};

}  // namespace foveal::api
