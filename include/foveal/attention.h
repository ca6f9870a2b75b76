// Sparse and dense attention, their plans and their merge. docs/operations.md defines every argument.
//
// `*_workspace_size` and `*_kernel` read no tensor: data pointers may be null, and results may be left out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "foveal/context.h"
#include "foveal/options.h"
#include "foveal/plan.h"
#include "foveal/tensor.h"
#include "foveal/types.h"

namespace foveal {

enum class LogBase : std::uint8_t { kE, kTwo };

#define FOVEAL_SPARSE_ATTENTION_OPTIONS(OPTION)  \
  OPTION(std::optional<Tensor>, lengths)         \
  OPTION(std::optional<double>, scale)           \
  OPTION(std::optional<std::int64_t>, value_dim) \
  OPTION(std::optional<Tensor>, sink)            \
  OPTION(KvFormat, kv_format)                    \
  OPTION(NumberOrTensor<double>, q_scale)        \
  OPTION(NumberOrTensor<double>, kv_scale)       \
  OPTION(std::optional<Tensor>, extra_kv)        \
  OPTION(std::optional<Tensor>, extra_indices)   \
  OPTION(std::optional<Tensor>, extra_lengths)   \
  OPTION(KvFormat, extra_kv_format)              \
  OPTION(std::optional<std::int64_t>, splits)    \
  OPTION(bool, batch_invariant)                  \
  OPTION(bool, heads_first)                      \
  OPTION(std::optional<double>, empty_lse)       \
  OPTION(LogBase, base)                          \
  OPTION(std::optional<Tensor>, q_tail)          \
  OPTION(const Plan*, plan)

struct SparseAttentionOptions {
  FOVEAL_SPARSE_ATTENTION_OPTIONS(FOVEAL_DECLARE_OPTION)
};

struct SparseAttentionResults {
  Tensor out;         ///< Of q's type; bf16 or fp16 for e4m3 queries.
  Tensor lse;         ///< Contiguous fp32.
  Tensor max_logits;  ///< The same.
};

void sparse_attention(const Tensor& q, const Tensor& kv, const Tensor& indices,
                      const SparseAttentionResults& results, const SparseAttentionOptions& options = {},
                      const Context& context = {});
std::size_t sparse_attention_workspace_size(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                            const std::optional<SparseAttentionResults>& results = {},
                                            const SparseAttentionOptions& options = {});
const char* sparse_attention_kernel(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                    const std::optional<SparseAttentionResults>& results = {},
                                    const SparseAttentionOptions& options = {});

/// The query at position p sees the keys from p - left to p + right. A side of -1 is unbounded.
struct Window {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

#define FOVEAL_ATTENTION_OPTIONS(OPTION)          \
  OPTION(std::optional<Tensor>, cu_seqlens_q)     \
  OPTION(std::optional<Tensor>, cu_seqlens_k)     \
  OPTION(std::optional<Tensor>, seqlens_q)        \
  OPTION(std::optional<Tensor>, seqlens_k)        \
  OPTION(std::optional<Tensor>, page_table)       \
  OPTION(NumberOrTensor<std::int64_t>, q_offset)  \
  OPTION(std::optional<double>, scale)            \
  OPTION(bool, causal)                            \
  OPTION(Window, window)                          \
  OPTION(std::optional<Tensor>, key_ranges)       \
  OPTION(std::optional<Tensor>, mask)             \
  OPTION(double, softcap) /* 0 is none. */        \
  OPTION(std::optional<Tensor>, alibi_slopes)     \
  OPTION(std::optional<Tensor>, sink)             \
  OPTION(double, dropout)                         \
  OPTION(NumberOrTensor<std::int64_t>, seed)      \
  OPTION(std::optional<std::int64_t>, value_dim)  \
  OPTION(KvFormat, kv_format)                     \
  OPTION(NumberOrTensor<double>, q_scale)         \
  OPTION(NumberOrTensor<double>, k_scale)         \
  OPTION(NumberOrTensor<double>, v_scale)         \
  OPTION(std::optional<std::int64_t>, splits)     \
  OPTION(std::optional<std::int64_t>, split_size) \
  OPTION(bool, batch_invariant)                   \
  OPTION(bool, heads_first)                       \
  OPTION(std::optional<double>, empty_lse)        \
  OPTION(bool, lse_with_sink)                     \
  OPTION(std::optional<Tensor>, q_tail)           \
  OPTION(std::optional<std::int64_t>, chunk)      \
  OPTION(std::optional<Tensor>, key_starts)       \
  OPTION(std::optional<Tensor>, causal_flags)     \
  OPTION(std::optional<Tensor>, total_keys)       \
  OPTION(std::int64_t, rank)                      \
  OPTION(std::optional<std::int64_t>, ranks)      \
  OPTION(std::optional<std::int64_t>, key_count)  \
  OPTION(std::optional<Tensor>, cache_batch_idx)  \
  OPTION(std::optional<std::int64_t>, tail_start) \
  OPTION(const Plan*, plan)

struct AttentionOptions {
  FOVEAL_ATTENTION_OPTIONS(FOVEAL_DECLARE_OPTION)
};

struct AttentionResults {
  Tensor out;  ///< Of q's type; bf16 or fp16 for e4m3 queries.
  Tensor lse;  ///< Contiguous fp32.
};

/// Without `v`, the value is the start of the key (latent attention).
void attention(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
               const AttentionResults& results, const AttentionOptions& options = {},
               const Context& context = {});
std::size_t attention_workspace_size(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                                     const std::optional<AttentionResults>& results = {},
                                     const AttentionOptions& options = {});
const char* attention_kernel(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                             const std::optional<AttentionResults>& results = {},
                             const AttentionOptions& options = {});

/// A plan lives in the context's workspace, which must outlast it; without a workspace it owns its memory.
/// Planning into the same workspace again updates the plan in place.
Plan plan(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v, const AttentionOptions& options,
          Schedule schedule = Schedule::kAuto, const Context& context = {});
Plan plan(const Tensor& q, const Tensor& kv, const Tensor& indices, const SparseAttentionOptions& options,
          Schedule schedule = Schedule::kAuto, const Context& context = {});
std::size_t plan_workspace_size(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                                const AttentionOptions& options, Schedule schedule = Schedule::kAuto);
std::size_t plan_workspace_size(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                const SparseAttentionOptions& options, Schedule schedule = Schedule::kAuto);

struct MergeOptions {
  std::span<const Tensor> sums{};  ///< With these, `lses` holds the rows' maxima.
  std::optional<Tensor> sink{};
  LogBase base = LogBase::kE;
};

/// Joins attention over disjoint sets of keys. `results.out` may have another type than the parts.
void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const AttentionResults& results,
           const MergeOptions& options = {}, const Context& context = {});
std::size_t merge_workspace_size(std::span<const Tensor> outs, std::span<const Tensor> lses,
                                 const MergeOptions& options = {});

/// The mask's shape gives the size of a window of the whole mask, and these its corner.
struct DropoutMaskOptions {
  double dropout = 0;
  NumberOrTensor<std::int64_t> seed{};
  std::int64_t first_request = 0;
  std::int64_t first_head = 0;
  std::int64_t first_query = 0;
  std::int64_t first_key = 0;
};

/// Fills a contiguous bool `[requests, heads, queries, keys]`: true where `attention` keeps a probability.
void dropout_mask(const Tensor& mask, const DropoutMaskOptions& options, const Context& context = {});

}  // namespace foveal
