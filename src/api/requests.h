// The arguments that several operations share: the forms of a batch, values for each head, dropout.
#pragma once

#include <optional>

#include "api/call.h"
#include "api/views.h"
#include "core/batch.h"
#include "core/dropout.h"
#include "core/mask.h"

namespace foveal::api {

/// Positions stay this close to 0, so that an unbounded window still reaches every key.
inline constexpr int64_t kFarthestPosition = core::SlidingWindow::kUnbounded / 2;

/// Checks the rank and the limits of `q`, and returns its count of tokens.
int count_query_tokens(const Tensor& q);

struct BatchTensors {
  const std::optional<Tensor>& cu_seqlens_q;
  const std::optional<Tensor>& cu_seqlens_k;
  const std::optional<Tensor>& seqlens_k;
  const std::optional<Tensor>& page_table;
  const Tensor* cache_batch_idx = nullptr;
};

/// A `q` of three axes without offsets is one request, and so is a `k` without pages or offsets.
core::Batch make_batch(Call& call, const Tensor& q, const Tensor& k, CacheAxes axes,
                       const BatchTensors& tensors);

/// Integers of shape `[size]`.
core::IndexArray by_request(Call& call, const char* name, const Tensor& tensor, int64_t size);

/// An fp32 tensor of shape `[heads]`, or, if `requests` is given, `[requests, heads]`.
core::HeadValues head_values(Call& call, const char* name, const Tensor& tensor, int heads,
                             std::optional<int> requests = {});

/// A floating-point tensor of shape `[heads]`.
core::Sinks make_sinks(Call& call, const Tensor& tensor, int heads);

/// None, one positive number, or `head_values`. Without `heads`, a tensor has one element.
core::HeadValues e4m3_scale(Call& call, const char* name, const NumberOrTensor<double>& scale,
                            std::optional<int> heads = {}, std::optional<int> requests = {});

/// The same, if the cache is plain e4m3.
core::HeadValues cache_scale(Call& call, const char* name, const NumberOrTensor<double>& scale,
                             const core::KvCache& cache, std::optional<int> heads = {},
                             std::optional<int> requests = {});

core::Dropout make_dropout(Call& call, double rate, const NumberOrTensor<int64_t>& seed);

}  // namespace foveal::api
