#include "api/utility_calls.h"

#include "api/checks.h"
#include "api/messages.h"
#include "api/requests.h"
#include "api/views.h"

namespace foveal::api {
namespace {

const Tensor& first_part(std::span<const Tensor> outs) {
  require_between("outs", static_cast<int64_t>(outs.size()), 1, core::kMaxSplits, " parts");
  return outs[0];
}

const Tensor& first_cache(std::span<const CacheWrite> writes) {
  require_between("cache", static_cast<int64_t>(writes.size()), 1, core::kMaxSplits, " caches");
  return writes[0].cache;
}

void require_parts(const char* name, std::span<const Tensor> parts, size_t count) {
  if (parts.size() != count) fail(name, ": got ", parts.size(), " parts; expected ", count, ", like outs");
}

core::TokenRows merge_rows(Call& call, const char* name, const Tensor& part, DType dtype, const Dims& shape,
                           int token_axes) {
  require_shape(name, call.input(name, part), shape);
  require_type(name, part.dtype, {dtype});
  return token_rows(name, part, token_axes, true);
}

/// Leaves `rows` unset.
core::CacheProblem cache_problem(Call& call, const Tensor& cache, const Tensor& slots,
                                 const CacheOptions& options) {
  const CacheAxes axes = slotted_axes("cache", cache);
  require_rank("slots", call.input("slots", slots), 0, Dims::kMaxRank - 2, "at most 4 axes");
  core::CacheProblem problem;
  problem.cache = cache_view("cache", cache, axes, options.kv_format);
  problem.tokens = require_count("slots", slots.shape, slots.rank(), "slots");
  problem.slots = token_indices("slots", slots, slots.rank());
  problem.heads = static_cast<int>(axes.heads(cache));
  problem.scale = cache_scale(call, "scale", options.scale, problem.cache, problem.heads);
  return problem;
}

Dims rows_shape(const Tensor& slots, const core::CacheProblem& problem, bool has_heads) {
  Dims shape = slots.shape;
  if (has_heads) shape.push_back(problem.heads);
  shape.push_back(problem.cache.width);
  return shape;
}

core::Range mask_range(const char* name, int64_t first, int64_t count) {
  if (first < 0 || first > core::kMaxInt || count > core::kMaxInt - first) {
    fail(name, ": got ", count, " from ", first, " on; expected positions from 0 to below 2^31");
  }
  return {static_cast<int>(first), static_cast<int>(first + count)};
}

}  // namespace

MergeCall::MergeCall(std::span<const Tensor> outs, std::span<const Tensor> lses, const MergeOptions& options,
                     std::optional<DType> out_type)
    : Call("outs", first_part(outs)), token_axes_(outs[0].rank() - 2) {
  const Tensor& first = outs[0];
  require_rank("outs", first, 2, Dims::kMaxRank, "parts of [..., H, Dv]");
  require_float_type("outs", first.dtype);
  require_float_type("out", out_type.value_or(first.dtype));
  problem_.tokens = require_count("outs", first.shape, token_axes_, "tokens");
  problem_.heads = require_between("outs", first.shape[-2], 1, kMaxHeads, " heads");
  problem_.value_dim = require_between("outs", first.shape[-1], 1, kMaxHeadSize, " elements a head");
  require_parts("lses", lses, outs.size());
  if (!options.sums.empty()) require_parts("sums", options.sums, outs.size());

  const Dims rows = leading(first.shape, token_axes_ + 1);
  parts_.resize(outs.size());
  for (size_t index = 0; index < outs.size(); ++index) {
    core::MergePart& part = parts_[index];
    part.out = merge_rows(*this, "outs", outs[index], first.dtype, first.shape, token_axes_);
    require_contiguous_rows("outs", outs[index]);
    part.lse = merge_rows(*this, "lses", lses[index], DType::kFloat32, rows, token_axes_);
    if (options.sums.empty()) continue;
    part.sum = merge_rows(*this, "sums", options.sums[index], DType::kFloat32, rows, token_axes_);
  }
  problem_.parts = parts_.data();
  problem_.part_count = static_cast<int>(parts_.size());
  problem_.base_two = options.base == LogBase::kTwo;
  if (options.sink) problem_.sink = make_sinks(*this, *options.sink, problem_.heads);
  add_result("out", out_type.value_or(first.dtype), first.shape);
  add_result("lse", DType::kFloat32, rows);
}

void MergeCall::prepare() {
  problem_.out = token_rows("out", result(0), token_axes_, true);
  problem_.lse = static_cast<float*>(result(1).data);
  if (problem_.tokens > 0) reserve(backend().merge_scratch_bytes(problem_));
}

void MergeCall::launch(uint8_t* workspace) {
  if (problem_.tokens > 0) backend().merge(problem_, workspace, target());
}

WriteCacheCall::WriteCacheCall(std::span<const CacheWrite> writes, const Tensor& slots)
    : Call("cache", first_cache(writes)) {
  problems_.reserve(writes.size());
  for (const auto& [cache, rows, options] : writes) {
    if (!problems_.empty()) input("cache", cache);
    core::CacheProblem& problem = problems_.emplace_back(cache_problem(*this, cache, slots, options));
    require_float_type("rows", input("rows", rows).dtype);
    // With one head, the rows may have a head axis or not.
    const bool has_heads = problem.heads > 1 || rows.rank() == slots.rank() + 2;
    require_shape("rows", rows, rows_shape(slots, problem, has_heads));
    require_contiguous_rows("rows", rows);
    problem.rows = token_rows("rows", rows, slots.rank(), has_heads);
  }
  for (const CacheWrite& write : writes) require_apart("cache", write.cache);
}

void WriteCacheCall::check_contents(HostCopies& copies) const {
  for (const core::CacheProblem& problem : problems_) api::check_contents(problem, copies);
}

void WriteCacheCall::launch(uint8_t* /*workspace*/) {
  std::erase_if(problems_, [](const core::CacheProblem& problem) {
    return problem.tokens == 0 || problem.cache.slots == 0;
  });
  if (!problems_.empty()) backend().write_cache(problems_, target());
}

ReadCacheCall::ReadCacheCall(const Tensor& cache, const Tensor& slots, const CacheOptions& options,
                             std::optional<DType> out_type)
    : Call("cache", cache), token_axes_(slots.rank()), problem_(cache_problem(*this, cache, slots, options)) {
  const DType type = out_type.value_or(core::element_bytes(cache.dtype) > 1 ? cache.dtype : DType::kBFloat16);
  require_float_type("out", type);
  add_result("out", type, rows_shape(slots, problem_, cache.rank() == 4));
}

void ReadCacheCall::prepare() {
  problem_.rows = token_rows("out", result(0), token_axes_, result(0).rank() == token_axes_ + 2);
}

void ReadCacheCall::launch(uint8_t* /*workspace*/) {
  if (problem_.tokens > 0) backend().read_cache(problem_, target());
}

DropoutMaskCall::DropoutMaskCall(const Tensor& mask, const DropoutMaskOptions& options)
    : Call("mask", mask), mask_(mask) {
  require_rank("mask", mask, 4, 4, "[B, H, Sq, Sk]");
  require_type("mask", mask.dtype, {DType::kBool, DType::kUInt8});
  require_contiguous("mask", mask);
  problem_ = {.dropout = make_dropout(*this, options.dropout, options.seed),
              .requests = mask_range("requests", options.first_request, mask.shape[0]),
              .heads = mask_range("heads", options.first_head, mask.shape[1]),
              .queries = mask_range("queries", options.first_query, mask.shape[2]),
              .keys = mask_range("keys", options.first_key, mask.shape[3])};
  require_apart("mask", mask);
}

void DropoutMaskCall::launch(uint8_t* /*workspace*/) {
  problem_.mask = static_cast<uint8_t*>(mask_.data);
  if (!mask_.empty()) backend().dropout_mask(problem_, target());
}

}  // namespace foveal::api
