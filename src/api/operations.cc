// The public functions. Each makes a `Call` and asks it one thing.
#include "api/attention_call.h"
#include "api/selection_calls.h"
#include "api/utility_calls.h"
#include "foveal/foveal.h"

namespace foveal {
namespace {

using api::Call;

Call& with(Call&& call, const Tensor& result) {
  call.set_result(0, result);
  return call;
}

Call& with(Call&& call, const std::optional<AttentionResults>& results) {
  if (results) {
    call.set_result(0, results->out);
    call.set_result(1, results->lse);
  }
  return call;
}

Call& with(Call&& call, const std::optional<SparseAttentionResults>& results) {
  if (results) {
    call.set_result(0, results->out);
    call.set_result(1, results->lse);
    call.set_result(2, results->max_logits);
  }
  return call;
}

}  // namespace

void sparse_attention(const Tensor& q, const Tensor& kv, const Tensor& indices,
                      const SparseAttentionResults& results, const SparseAttentionOptions& options,
                      const Context& context) {
  with(api::AttentionCall(q, kv, indices, options), results).run(context);
}

size_t sparse_attention_workspace_size(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                       const std::optional<SparseAttentionResults>& results,
                                       const SparseAttentionOptions& options) {
  return with(api::AttentionCall(q, kv, indices, options), results).workspace_bytes();
}

const char* sparse_attention_kernel(const Tensor& q, const Tensor& kv, const Tensor& indices,
                                    const std::optional<SparseAttentionResults>& results,
                                    const SparseAttentionOptions& options) {
  return with(api::AttentionCall(q, kv, indices, options), results).kernel_name();
}

void attention(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
               const AttentionResults& results, const AttentionOptions& options, const Context& context) {
  with(api::AttentionCall(q, k, v, options), results).run(context);
}

size_t attention_workspace_size(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                                const std::optional<AttentionResults>& results,
                                const AttentionOptions& options) {
  return with(api::AttentionCall(q, k, v, options), results).workspace_bytes();
}

const char* attention_kernel(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                             const std::optional<AttentionResults>& results,
                             const AttentionOptions& options) {
  return with(api::AttentionCall(q, k, v, options), results).kernel_name();
}

Plan plan(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v, const AttentionOptions& options,
          Schedule schedule, const Context& context) {
  return api::PlanCall(q, k, v, options, schedule).make_plan(context);
}

Plan plan(const Tensor& q, const Tensor& kv, const Tensor& indices, const SparseAttentionOptions& options,
          Schedule schedule, const Context& context) {
  return api::PlanCall(q, kv, indices, options, schedule).make_plan(context);
}

size_t plan_workspace_size(const Tensor& q, const Tensor& k, const std::optional<Tensor>& v,
                           const AttentionOptions& options, Schedule schedule) {
  return api::PlanCall(q, k, v, options, schedule).workspace_bytes();
}

size_t plan_workspace_size(const Tensor& q, const Tensor& kv, const Tensor& indices,
                           const SparseAttentionOptions& options, Schedule schedule) {
  return api::PlanCall(q, kv, indices, options, schedule).workspace_bytes();
}

void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const AttentionResults& results,
           const MergeOptions& options, const Context& context) {
  with(api::MergeCall(outs, lses, options, results.out.dtype), results).run(context);
}

size_t merge_workspace_size(std::span<const Tensor> outs, std::span<const Tensor> lses,
                            const MergeOptions& options) {
  return api::MergeCall(outs, lses, options, {}).workspace_bytes();
}

void dropout_mask(const Tensor& mask, const DropoutMaskOptions& options, const Context& context) {
  api::DropoutMaskCall(mask, options).run(context);
}

void write_cache(const Tensor& cache, const Tensor& rows, const Tensor& slots, const CacheOptions& options,
                 const Context& context) {
  const CacheWrite write{cache, rows, options};
  write_cache({&write, 1}, slots, context);
}

void write_cache(std::span<const CacheWrite> writes, const Tensor& slots, const Context& context) {
  api::WriteCacheCall(writes, slots).run(context);
}

void read_cache(const Tensor& cache, const Tensor& slots, const Tensor& rows, const CacheOptions& options,
                const Context& context) {
  with(api::ReadCacheCall(cache, slots, options, rows.dtype), rows).run(context);
}

void index_scores(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& scores,
                  const IndexOptions& options, const Context& context) {
  with(api::IndexCall(q, k, weights, options), scores).run(context);
}

size_t index_scores_workspace_size(const Tensor& q, const Tensor& k, const Tensor& weights,
                                   const IndexOptions& options) {
  return api::IndexCall(q, k, weights, options).workspace_bytes();
}

const char* index_scores_kernel(const Tensor& q, const Tensor& k, const Tensor& weights,
                                const IndexOptions& options) {
  return api::IndexCall(q, k, weights, options).kernel_name();
}

void top_k(const Tensor& scores, std::int64_t count, const Tensor& indices, const TopKOptions& options,
           const Context& context) {
  with(api::TopKCall(scores, count, options), indices).run(context);
}

size_t top_k_workspace_size(const Tensor& scores, std::int64_t count, const TopKOptions& options) {
  return api::TopKCall(scores, count, options).workspace_bytes();
}

void select_tokens(const Tensor& q, const Tensor& k, const Tensor& weights, std::int64_t count,
                   const Tensor& indices, const SelectOptions& options, const Context& context) {
  with(api::IndexCall(q, k, weights, count, options), indices).run(context);
}

size_t select_tokens_workspace_size(const Tensor& q, const Tensor& k, const Tensor& weights,
                                    std::int64_t count, const SelectOptions& options) {
  return api::IndexCall(q, k, weights, count, options).workspace_bytes();
}

}  // namespace foveal
