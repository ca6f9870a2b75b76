#include "api/append_call.h"

#include <algorithm>
#include <array>

#include "api/checks.h"
#include "api/messages.h"
#include "api/overlap.h"
#include "api/requests.h"

namespace foveal::api {
namespace {

using Part = core::AppendProblem::Part;

constexpr CacheAxes kCacheAxes{.has_pages = true, .has_heads = true};

/// By `core::AppendFault`.
constexpr std::array kFaults = {"", "has a cache_batch_idx beyond the cache",
                                "has offsets in cu_seqlens_k_new that decrease or leave k",
                                "outgrows the cache: cache_seqlens leaves no room for its new keys",
                                "has new tokens at positions that rotary_cos lacks"};

void require_rows(const char* name, const Tensor& rows) {
  require_type(name, rows.dtype, {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4m3});
  require_contiguous_rows(name, rows);
}

}  // namespace

AppendCall::AppendCall(const Tensor& q, const Tensor& v, const Tensor& v_cache,
                       const std::optional<Tensor>& k_cache, const AppendOptions& options)
    : Call("q", q), query_axes_(q.rank() - 2) {
  require_rank("v_cache", v_cache, 4, 4, "[batch or pages, keys, heads, dim]");
  read_requests(q, v_cache, options);
  const Dims tokens =
      options.k ? read_new_tokens("k", *options.k, options) : read_new_tokens("v", v, options);
  require_rows("q", q);
  problem_.parts[Part::kQueries] = {.from = token_rows("q", q, query_axes_, true),
                                    .cache = {},
                                    .tokens = problem_.batch.tokens,
                                    .heads = static_cast<int>(q.shape[-2]),
                                    .width = static_cast<int>(q.shape[-1])};
  problem_.parts[Part::kValues] = read_rows("v", v, "v_cache", v_cache, tokens);
  if (options.k && k_cache) {
    require_shape("k_cache", *k_cache,
                  leading(v_cache.shape, 3, {k_cache->rank() > 0 ? k_cache->shape[-1] : 0}));
    problem_.parts[Part::kKeys] = read_rows("k", *options.k, "k_cache", *k_cache, tokens);
    caches_overlap_ = overlap(*k_cache, v_cache);
  }
  if (options.rotary_cos || options.rotary_sin) read_rotary(options);

  // The keys may be a part of the values, so neither cache is an input until both have been checked.
  require_apart("v_cache", v_cache);
  if (k_cache) require_apart("k_cache", *k_cache);
  input("v_cache", v_cache);
  if (k_cache) input("k_cache", *k_cache);
  if (options.is_trial) problem_.parts[Part::kValues].tokens = problem_.parts[Part::kKeys].tokens = 0;

  add_result("q", options.query_type.value_or(q.dtype), q.shape);
  add_result("seqlens_k", DType::kInt32, {problem_.batch.requests});
  add_result("cache_batch_idx", DType::kInt32, {problem_.batch.requests});
}

void AppendCall::read_requests(const Tensor& q, const Tensor& cache, const AppendOptions& options) {
  core::Batch& batch = problem_.batch;
  const std::optional<Tensor> none;
  batch = make_batch(*this, q, cache, kCacheAxes,
                     {options.cu_seqlens_q, none, none, options.page_table,
                      options.cache_batch_idx ? &*options.cache_batch_idx : nullptr});
  if (options.cache_batch_idx)
    problem_.cache_rows = request_indices("cache_batch_idx", *options.cache_batch_idx);
  if (!options.page_table) batch.page_table = {};
  if (const auto* lengths = std::get_if<Tensor>(&options.cache_seqlens)) {
    batch.seqlens_k = by_request(*this, "cache_seqlens", *lengths, batch.requests);
  } else {
    problem_.key_count = std::get<int64_t>(options.cache_seqlens);
  }
  problem_.queries = {batch.cu_seqlens_q, batch.tokens, core::Divisor(batch.queries)};
}

Dims AppendCall::read_new_tokens(const char* name, const Tensor& rows, const AppendOptions& options) {
  const std::optional<Tensor>& offsets = options.cu_seqlens_k_new;
  const int64_t requests = problem_.batch.requests;
  core::RequestTokens& keys = problem_.new_keys;
  if (offsets) keys.offsets = by_request(*this, "cu_seqlens_k_new", *offsets, requests + 1);
  const int rank = offsets ? 3 : 4;
  require_rank(name, rows, rank, rank,
               "[batch, keys, heads, dim], or [tokens, heads, dim] with cu_seqlens_k_new");
  keys.tokens = require_count(name, rows.shape, rank - 2, "tokens");
  keys.each = core::Divisor(core::clamp_to_int(rows.shape[1], 0, core::kMaxInt));
  return offsets ? Dims{rows.shape[0]} : Dims{requests, rows.shape[1]};
}

core::AppendedRows AppendCall::read_rows(const char* name, const Tensor& rows, const char* cache_name,
                                         const Tensor& cache, const Dims& tokens) {
  const core::KvCache view = cache_view(cache_name, cache, kCacheAxes, KvFormat::kPlain);
  const Dims shape = leading(tokens, tokens.rank(), {cache.shape[2], cache.shape[3]});
  if (input(name, rows).shape != shape) fail(name, " has shape ", rows.shape, "; expected ", shape);
  require_type(name, rows.dtype, {cache.dtype});
  require_rows(name, rows);
  return {.from = token_rows(name, rows, tokens.rank(), true),
          .cache = view,
          .tokens = problem_.new_keys.tokens,
          .heads = static_cast<int>(cache.shape[2]),
          .width = view.width};
}

void AppendCall::read_rotary(const AppendOptions& options) {
  core::AppendedRows& keys = problem_.parts[Part::kKeys];
  core::AppendedRows& queries = problem_.parts[Part::kQueries];
  if (!options.rotary_cos || !options.rotary_sin || keys.width == 0)
    fail("rotary_cos, rotary_sin or k: got none; expected all three for a rotation");
  const Tensor& cos = input("rotary_cos", *options.rotary_cos);
  const Tensor& sin = input("rotary_sin", *options.rotary_sin);
  require_rank("rotary_cos", cos, 2, 2, "[positions, pairs]");
  require_shape("rotary_sin", sin, cos.shape);
  require_rows("rotary_cos", cos);
  require_rows("rotary_sin", sin);
  keys.pairs = queries.pairs =
      require_between("rotary_cos", cos.shape[1], 0, std::min(keys.width, queries.width) / 2, " pairs");
  problem_.rotary = {.cos = token_rows("rotary_cos", cos, 1, false),
                     .sin = token_rows("rotary_sin", sin, 1, false),
                     .positions = require_between("rotary_cos", cos.shape[0], 1, core::kMaxInt, " positions"),
                     .pairs = keys.pairs,
                     .is_interleaved = options.rotary_interleaved,
                     .queries_advance = options.queries_advance,
                     .first_positions = {}};
  if (options.rotary_seqlens) {
    problem_.rotary.first_positions =
        by_request(*this, "rotary_seqlens", *options.rotary_seqlens, problem_.batch.requests);
  }
}

void AppendCall::prepare() {
  problem_.new_q = token_rows("q", result(0), query_axes_, true);
  problem_.lengths = static_cast<int32_t*>(result(1).data);
  problem_.safe_rows = static_cast<int32_t*>(result(2).data);
}

void AppendCall::check_contents(HostCopies& copies) const {
  core::AppendProblem problem = problem_;
  const int64_t requests = problem.batch.requests;
  copies.fetch(problem.batch.seqlens_k, requests);
  copies.fetch(problem.cache_rows, requests);
  copies.fetch(problem.rotary.first_positions, requests);
  copies.fetch(problem.queries.offsets, requests + 1);
  copies.fetch(problem.new_keys.offsets, requests + 1);
  for (int request = 0; request < requests; ++request) {
    if (const core::AppendFault fault = problem.appending(request).fault; fault != core::AppendFault::kNone)
      fail("request ", request, " ", kFaults[static_cast<size_t>(fault)]);
  }
}

void AppendCall::launch(uint8_t* /*workspace*/) {
  if (problem_.batch.requests == 0) return;
  if (caches_overlap_) {  // Where the two share memory, the keys stay.
    core::AppendProblem values = problem_;
    values.parts[Part::kKeys].tokens = values.parts[Part::kQueries].tokens = 0;
    backend().append(values, target());
    problem_.parts[Part::kValues].tokens = 0;
  }
  backend().append(problem_, target());
}

}  // namespace foveal::api
