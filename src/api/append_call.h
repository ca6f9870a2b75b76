// The append of `flash_attn_with_kvcache`, under its arguments' names. Only the Python package makes this
// call.
#pragma once

#include <optional>

#include "api/call.h"
#include "foveal/options.h"
#include "foveal/types.h"

namespace foveal::api {

#define FOVEAL_APPEND_OPTIONS(OPTION)             \
  OPTION(std::optional<Tensor>, k)                \
  OPTION(std::optional<Tensor>, cu_seqlens_q)     \
  OPTION(std::optional<Tensor>, cu_seqlens_k_new) \
  OPTION(NumberOrTensor<int64_t>, cache_seqlens)  \
  OPTION(std::optional<Tensor>, cache_batch_idx)  \
  OPTION(std::optional<Tensor>, page_table)       \
  OPTION(std::optional<Tensor>, rotary_cos)       \
  OPTION(std::optional<Tensor>, rotary_sin)       \
  OPTION(std::optional<Tensor>, rotary_seqlens)   \
  OPTION(bool, rotary_interleaved)                \
  OPTION(bool, queries_advance)                   \
  OPTION(std::optional<DType>, query_type)        \
  OPTION(bool, is_trial) /* Leaves the caches alone. */

struct AppendOptions {
  FOVEAL_APPEND_OPTIONS(FOVEAL_DECLARE_OPTION)
};

/// Its results are the attention call's q, seqlens_k and cache_batch_idx.
class AppendCall final : public Call {
 public:
  AppendCall(const Tensor& q, const Tensor& v, const Tensor& v_cache, const std::optional<Tensor>& k_cache,
             const AppendOptions& options);

 private:
  void read_requests(const Tensor& q, const Tensor& cache, const AppendOptions& options);
  /// Returns the axes that count them.
  Dims read_new_tokens(const char* name, const Tensor& rows, const AppendOptions& options);
  void read_rotary(const AppendOptions& options);
  core::AppendedRows read_rows(const char* name, const Tensor& rows, const char* cache_name,
                               const Tensor& cache, const Dims& tokens);

  void prepare() override;
  void check_contents(HostCopies& copies) const override;
  void launch(uint8_t* workspace) override;

  core::AppendProblem problem_;
  int query_axes_;
  bool caches_overlap_ = false;
};

}  // namespace foveal::api
