// Choosing tokens: the lightning indexer and an exact top-k. docs/operations.md defines every argument.
//
// `*_workspace_size` and `*_kernel` read no tensor: data pointers may be null, and results may be left out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/options.h"
#include "foveal/tensor.h"
#include "foveal/types.h"

namespace foveal {

#define FOVEAL_INDEX_OPTIONS(OPTION)          \
  OPTION(std::optional<Tensor>, cu_seqlens_q) \
  OPTION(std::optional<Tensor>, cu_seqlens_k) \
  OPTION(std::optional<Tensor>, seqlens_k)    \
  OPTION(std::optional<Tensor>, page_table)   \
  OPTION(std::optional<Tensor>, lengths)      \
  OPTION(std::optional<Tensor>, starts)       \
  OPTION(NumberOrTensor<double>, k_scale)     \
  OPTION(KvFormat, kv_format)

/// Only `index_scores` takes these.
#define FOVEAL_SCORE_ROW_OPTIONS(OPTION)       \
  OPTION(std::optional<std::int64_t>, columns) \
  OPTION(bool, from_starts)

struct IndexOptions {
  FOVEAL_INDEX_OPTIONS(FOVEAL_DECLARE_OPTION)
  FOVEAL_SCORE_ROW_OPTIONS(FOVEAL_DECLARE_OPTION)
};

/// `scores` is fp32 or bf16, by default with a column for each key that the shapes allow a request.
void index_scores(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& scores,
                  const IndexOptions& options = {}, const Context& context = {});
std::size_t index_scores_workspace_size(const Tensor& q, const Tensor& k, const Tensor& weights,
                                        const IndexOptions& options = {});
const char* index_scores_kernel(const Tensor& q, const Tensor& k, const Tensor& weights,
                                const IndexOptions& options = {});

#define FOVEAL_TOP_K_OPTIONS(OPTION) OPTION(std::optional<Tensor>, lengths)

struct TopKOptions {
  FOVEAL_TOP_K_OPTIONS(FOVEAL_DECLARE_OPTION)
};

/// `indices` is int32, `count` a row.
void top_k(const Tensor& scores, std::int64_t count, const Tensor& indices, const TopKOptions& options = {},
           const Context& context = {});
std::size_t top_k_workspace_size(const Tensor& scores, std::int64_t count, const TopKOptions& options = {});

struct SelectOptions {
  IndexOptions index{};
  bool slots = true;  ///< Else positions within the request.
};

void select_tokens(const Tensor& q, const Tensor& k, const Tensor& weights, std::int64_t count,
                   const Tensor& indices, const SelectOptions& options = {}, const Context& context = {});
std::size_t select_tokens_workspace_size(const Tensor& q, const Tensor& k, const Tensor& weights,
                                         std::int64_t count, const SelectOptions& options = {});

}  // namespace foveal
