#include "api/selection_calls.h"

#include "api/checks.h"
#include "api/messages.h"
#include "api/requests.h"
#include "api/views.h"

namespace foveal::api {
namespace {

constexpr uint32_t kNoIndex = ~uint32_t{0};

core::IndexArray by_token(Call& call, const char* name, const std::optional<Tensor>& tensor,
                          const Dims& tokens) {
  if (!tensor) return {};
  require_shape(name, call.input(name, *tensor), tokens);
  return token_indices(name, *tensor, tokens.rank());
}

CacheAxes index_axes(const Tensor& k, const IndexOptions& options) {
  if (options.page_table) {
    require_rank("k", k, 3, 4, "[pages, page, D], since page_table is given");
    if (options.cu_seqlens_k)
      fail("cu_seqlens_k: got it together with page_table; expected seqlens_k for a paged cache");
    if (!options.seqlens_k && !options.lengths)
      fail("seqlens_k: got none; expected [B], since page_table is given");
  } else if (options.cu_seqlens_k) {
    require_rank("k", k, 2, 2, "[Tk, D], since cu_seqlens_k is given");
  } else {
    require_rank("k", k, 2, 4, "[Tk, D], [B, Sk, D] or [pages, page, D]");
  }
  const CacheAxes axes{.has_pages = k.rank() > 2, .has_heads = k.rank() > 3};
  if (axes.heads(k) != 1) fail("k: got shape ", k.shape, "; expected no head axis, or one of size 1");
  return axes;
}

void read_key_scale(Call& call, const NumberOrTensor<double>& k_scale, const Tensor& k, CacheAxes axes,
                    core::IndexProblem& problem) {
  if (const auto* number = std::get_if<double>(&k_scale)) {
    problem.k_scale_constant = require_finite("k_scale", *number);
  } else if (const auto* tensor = std::get_if<Tensor>(&k_scale)) {
    require_type("k_scale", call.input("k_scale", *tensor).dtype, {DType::kFloat32});
    const Dims shape = leading(k.shape, axes.token_axes(), {1});
    if (tensor->rank() > 0 && tensor->shape != shape) {
      require_shape("k_scale", *tensor, leading(k.shape, axes.token_axes()));
    }
    const Dims strides = tensor->rank() > 0 ? tensor->strides : Dims{0, 0};
    const Tensor column(tensor->data, DType::kFloat32, shape, leading(strides, axes.token_axes(), {1}));
    problem.k_scale = cache_view("k_scale", column, {axes.has_pages, false}, KvFormat::kPlain);
  }
}

/// Leaves `q` unset.
core::IndexProblem index_problem(Call& call, const Tensor& q, const Tensor& k, const Tensor& weights,
                                 const IndexOptions& options) {
  count_query_tokens(q);
  if (q.dtype != DType::kFloat8E4m3) require_query_type("q", q);
  if (options.kv_format != KvFormat::kPlain && options.kv_format != KvFormat::kIndexFp8) {
    fail("kv_format: got ", options.kv_format, "; expected index_fp8 or none");
  }
  core::IndexProblem problem;
  problem.heads = static_cast<int>(q.shape[-2]);
  problem.dim = static_cast<int>(q.shape[-1]);

  const CacheAxes axes = index_axes(call.input("k", k), options);
  problem.k = cache_view("k", k, axes, options.kv_format);
  if (!problem.k.is_packed() && k.dtype != DType::kFloat8E4m3) {
    q.dtype == DType::kFloat8E4m3 ? require_query_type("k", k)
                                  : require_type("k", k.dtype, {q.dtype, DType::kFloat8E4m3});
  }
  if (problem.k.width != problem.dim) {
    fail("k: got rows of ", problem.k.width, " elements; expected ", problem.dim, ", the head size of q");
  }
  read_key_scale(call, options.k_scale, k, axes, problem);
  problem.batch = make_batch(
      call, q, k, axes, {options.cu_seqlens_q, options.cu_seqlens_k, options.seqlens_k, options.page_table});

  const Dims tokens = leading(q.shape, q.rank() - 2);
  require_shape("weights", call.input("weights", weights), leading(q.shape, q.rank() - 1));
  require_float_type("weights", weights.dtype);
  problem.weights = token_rows("weights", weights, tokens.rank(), true);
  problem.lengths = by_token(call, "lengths", options.lengths, tokens);
  problem.starts = by_token(call, "starts", options.starts, tokens);
  problem.columns =
      require_between("columns", options.columns.value_or(problem.batch.max_keys), 0, core::kMaxInt);
  problem.from_starts = options.from_starts;
  return problem;
}

}  // namespace

IndexCall::IndexCall(const Tensor& q, const Tensor& k, const Tensor& weights, const IndexOptions& options)
    : Call("q", q), q_(q), problem_(index_problem(*this, q, k, weights, options)) {
  add_result("out", DType::kFloat32, leading(q.shape, q.rank() - 2, {problem_.columns}), DType::kBFloat16);
}

IndexCall::IndexCall(const Tensor& q, const Tensor& k, const Tensor& weights, int64_t count,
                     const SelectOptions& options)
    : Call("q", q), q_(q), problem_(index_problem(*this, q, k, weights, options.index)) {
  if (options.index.columns || options.index.from_starts)
    fail("columns or from_starts: got one; expected neither, as select_tokens returns no scores");
  selection_ = {.count = require_between("count", count, 0, core::kMaxInt), .as_slots = options.slots};
  if (options.slots) slotted_axes("k", k);
  add_result("out", DType::kInt32, leading(q.shape, q.rank() - 2, {count}));
}

void IndexCall::prepare() {
  problem_.q = place_queries(q_);
  row_stride_ = joint_stride("out", result(0), q_.rank() - 2);
  const core::Batch& batch = problem_.batch;
  if (result(0).empty() || batch.requests == 0 || batch.max_keys == 0 || problem_.k.slots == 0) return;
  kernel_ = &choose_kernel(problem_, target());
  set_kernel_name(kernel_->info.name);
  if (selection_ && kernel_->select_scratch_bytes != nullptr) {
    scratch_offset_ = reserve(kernel_->select_scratch_bytes(problem_, selection_->count, target()));
  } else if (!selection_ && kernel_->scores_scratch_bytes != nullptr) {
    scratch_offset_ = reserve(kernel_->scores_scratch_bytes(problem_, target()));
  }
  if (result(0).dtype == DType::kBFloat16 && !kernel_->writes_bf16(problem_))
    wide_scores_offset_ =
        reserve(sizeof(float) * static_cast<size_t>(int64_t{batch.tokens} * problem_.columns));
}

void IndexCall::write_scores(uint8_t* workspace) {
  const Tensor& out = result(0);
  void* const scratch = workspace + scratch_offset_;
  if (!wide_scores_offset_)
    return kernel_->scores(problem_, {out.data, row_stride_, out.dtype}, scratch, target());
  const Tensor wide(workspace + *wide_scores_offset_, DType::kFloat32, out.shape);
  kernel_->scores(problem_, {wide.data, problem_.columns}, scratch, target());
  backend().copy_rows({.to = token_rows("out", out, out.rank() - 1, false),
                       .from = token_rows("out", wide, out.rank() - 1, false),
                       .column_stride = sizeof(float),
                       .tokens = problem_.batch.tokens,
                       .heads = 1,
                       .width = problem_.columns},
                      target());
}

void IndexCall::launch(uint8_t* workspace) {
  if (kernel_ == nullptr) {
    const uint32_t unseen =
        core::bit_cast<uint32_t>(-core::kInfinity) >> (result(0).dtype == DType::kBFloat16 ? 16 : 0);
    fill(result(0), q_.rank() - 2, selection_ ? kNoIndex : unseen);
    return;
  }
  fetch_queries(problem_.q, workspace);
  if (selection_) {
    selection_->data = static_cast<int32_t*>(result(0).data);
    selection_->row_stride = row_stride_;
    kernel_->select(problem_, *selection_, workspace + scratch_offset_, target());
  } else {
    write_scores(workspace);
  }
}

TopKCall::TopKCall(const Tensor& scores, int64_t count, const TopKOptions& options) : Call("scores", scores) {
  require_rank("scores", scores, 1, Dims::kMaxRank, "[..., N]");
  require_float_type("scores", scores.dtype);
  require_contiguous_rows("scores", scores);
  const int row_axes = scores.rank() - 1;
  problem_.rows = require_count("scores", scores.shape, row_axes, "rows");
  problem_.columns = require_between("scores", scores.shape[-1], 0, core::kMaxInt, " scores a row");
  problem_.scores = token_rows("scores", scores, row_axes, false);
  problem_.lengths = by_token(*this, "lengths", options.lengths, leading(scores.shape, row_axes));
  problem_.selection.count = require_between("count", count, 0, core::kMaxInt);
  add_result("out", DType::kInt32, leading(scores.shape, row_axes, {count}));
}

void TopKCall::prepare() {
  problem_.selection.data = static_cast<int32_t*>(result(0).data);
  problem_.selection.row_stride = joint_stride("out", result(0), result(0).rank() - 1);
  if (has_work()) reserve(backend().top_k_scratch_bytes(problem_, target()));
}

void TopKCall::launch(uint8_t* workspace) {
  if (has_work()) {
    backend().top_k(problem_, workspace, target());
  } else {
    fill(result(0), result(0).rank() - 1, kNoIndex);
  }
}

}  // namespace foveal::api
