#include "api/attention_problems.h"

#include <algorithm>
#include <cmath>

#include "api/checks.h"
#include "api/messages.h"
#include "api/requests.h"

namespace foveal::api {
namespace {

constexpr int kDefaultValueDim = 512;
/// A cap beyond these changes no result, but the kernels' products with it would overflow.
constexpr float kSmallestCap = 1e-20F;
constexpr float kLargestCap = 1e20F;

/// The options that only the shared parts see, which hand kernels a tile, a scale or a cache, or store
/// statistics. `kv_format` gives a feature for each format.
constexpr auto kOptionsOfAllKernels = std::to_array<std::string_view>(
    {"cu_seqlens_q", "cu_seqlens_k",  "seqlens_q",     "seqlens_k", "q_offset",        "causal",
     "lengths",      "extra_indices", "extra_lengths", "kv_format", "extra_kv_format", "value_dim",
     "scale",        "q_scale",       "k_scale",       "v_scale",   "kv_scale",        "seed",
     "splits",       "split_size",    "heads_first",   "empty_lse", "lse_with_sink",   "base",
     "rank",         "ranks",         "key_count",     "plan"});

#define FOVEAL_REQUIRE_FEATURE(type, name)                                                                   \
  static_assert(                                                                                             \
      std::ranges::count(core::kFeatureNames, #name) + std::ranges::count(kOptionsOfAllKernels, #name) == 1, \
      "give " #name " a feature, or kernels would take it and ignore it");
FOVEAL_ATTENTION_OPTIONS(FOVEAL_REQUIRE_FEATURE)
FOVEAL_SPARSE_ATTENTION_OPTIONS(FOVEAL_REQUIRE_FEATURE)

void require_type_or_e4m3(const char* name, const Tensor& tensor) {
  if (tensor.dtype != DType::kFloat8E4m3) require_query_type(name, tensor);
}

/// Returns the width of whole queries.
int read_tail(Call& call, const Tensor& q, const Tensor& tail, std::optional<int64_t> start) {
  require_type("q_tail", call.input("q_tail", tail).dtype, {q.dtype});
  const Dims rows = leading(q.shape, q.rank() - 1);
  if (tail.rank() != q.rank() || leading(tail.shape, q.rank() - 1) != rows)
    fail("q_tail: got shape ", tail.shape, "; expected ", rows, " like q, and then its own columns");
  const auto width = static_cast<int>(q.shape[-1]);
  const int own =
      require_between("q_tail", tail.shape[-1], 0, start ? width : kMaxHeadSize - width, " elements a head");
  if (start) require_between("tail_start", *start, 0, width - own);
  return start ? width : width + own;
}

/// What the two calls share before their caches are known.
template <class Options>
core::AttentionProblem start_problem(Call& call, const Tensor& q, const Options& options,
                                     std::optional<int64_t> tail_start = {}) {
  core::AttentionProblem problem;
  problem.batch.tokens = count_query_tokens(q);
  require_type_or_e4m3("q", q);
  problem.heads = static_cast<int>(q.shape[-2]);
  if (tail_start && !options.q_tail) fail("q_tail: got none; expected a tensor, since tail_start is given");
  problem.key_dim =
      options.q_tail ? read_tail(call, q, *options.q_tail, tail_start) : static_cast<int>(q.shape[-1]);
  problem.scores.scale = require_finite("scale", options.scale.value_or(1 / std::sqrt(problem.key_dim)));
  if (options.sink) problem.sink = make_sinks(call, *options.sink, problem.heads);
  problem.batch_invariant = options.batch_invariant;
  problem.token_step = options.heads_first ? 1 : problem.heads;
  problem.head_step = options.heads_first ? core::clamp_to_int(q.shape[-3], 0, core::kMaxInt) : 1;
  if (const std::optional<double> empty = options.empty_lse)
    problem.empty_lse = std::isinf(*empty) ? static_cast<float>(*empty) : require_finite("empty_lse", *empty);
  return problem;
}

core::KvCache key_cache(const char* name, const Tensor& cache, CacheAxes axes, KvFormat format,
                        const Tensor& q, int key_dim) {
  const core::KvCache view = cache_view(name, cache, axes, format);
  if (!view.is_packed()) {
    q.dtype == DType::kFloat8E4m3 ? require_type_or_e4m3(name, cache)
                                  : require_type(name, cache.dtype, {q.dtype, DType::kFloat8E4m3});
  }
  if (view.width != key_dim) {
    fail(name, ": got rows of ", view.width, " elements",
         view.is_packed() ? text(" in kv_format ", format) : "", "; expected ", key_dim,
         ", the head size of q", key_dim != q.shape[-1] ? " and q_tail" : "");
  }
  return view;
}

void read_values_from_keys(core::AttentionProblem& problem, std::optional<int64_t> value_dim) {
  problem.is_latent = true;
  problem.v = problem.k;
  problem.value_dim = require_between(
      "value_dim", value_dim.value_or(std::min(problem.key_dim, kDefaultValueDim)), 1, problem.key_dim);
}

void read_values(core::AttentionProblem& problem, const Tensor& k, const Tensor& v, CacheAxes axes,
                 const AttentionOptions& options) {
  if (problem.k.is_packed()) {
    fail("v: got a tensor together with kv_format ", options.kv_format,
         "; expected none, since a packed row is both key and value");
  }
  if (v.rank() != k.rank() || leading(v.shape, v.rank() - 1) != leading(k.shape, k.rank() - 1)) {
    fail("v: got shape ", v.shape, "; expected that of k, ", k.shape, ", but for the last axis");
  }
  require_type("v", v.dtype, {k.dtype});
  problem.v = cache_view("v", v, axes, KvFormat::kPlain);
  problem.value_dim = problem.v.width;
  if (options.value_dim && *options.value_dim != problem.value_dim) {
    fail("value_dim: got ", *options.value_dim, "; expected none, or the ", problem.value_dim, " of v");
  }
}

CacheAxes dense_axes(const Tensor& k, const AttentionOptions& options) {
  if (options.page_table) {
    require_rank("k", k, 3, 4, "[pages, page, Hkv, D], since page_table is given");
    if (options.seqlens_k && options.cu_seqlens_k)
      fail("cu_seqlens_k: got it together with page_table and seqlens_k; expected one of the two");
    if (!options.seqlens_k && !options.cu_seqlens_k && !options.key_count)
      fail("seqlens_k: got none; expected [B], since page_table is given");
  } else if (options.cu_seqlens_k) {
    require_rank("k", k, 3, 3, "[Tk, Hkv, D], since cu_seqlens_k is given");
    return {.has_pages = false, .has_heads = true};
  } else {
    require_rank("k", k, options.kv_format == KvFormat::kPlain ? 4 : 3, 4,
                 "[B, Sk, Hkv, D], or [Tk, Hkv, D] with cu_seqlens_k");
  }
  return {.has_pages = true, .has_heads = k.rank() == 4};
}

void read_key_count(const AttentionOptions& options, core::Batch& batch) {
  if (options.seqlens_k || options.cu_seqlens_k)
    fail("key_count: got it together with seqlens_k or cu_seqlens_k; expected one of them");
  if (*options.key_count > batch.max_keys) {
    fail("key_count: got ", *options.key_count, "; expected at most ", batch.max_keys, ", which the ",
         options.page_table ? "page table" : "cache", " holds for a request");
  }
  batch.max_keys = core::clamp_to_int(*options.key_count, 0, batch.max_keys);
}

void read_q_offset(Call& call, const NumberOrTensor<int64_t>& q_offset, core::Batch& batch) {
  if (const auto* number = std::get_if<int64_t>(&q_offset)) {
    batch.has_q_offset = true;
    batch.q_offset = std::clamp(*number, -kFarthestPosition, kFarthestPosition);
  } else if (const auto* tensor = std::get_if<Tensor>(&q_offset)) {
    if (call.input("q_offset", *tensor).rank() > 0) require_shape("q_offset", *tensor, {batch.requests});
    batch.q_offsets = request_indices("q_offset", *tensor);
  }
}

core::SlidingWindow make_window(const AttentionOptions& options) {
  const Window window = options.window;
  if (window.left < -1 || window.right < -1) {
    fail("window: got (", window.left, ", ", window.right,
         "); expected sides of 0 or more, or -1 for no bound");
  }
  const auto side = [](int64_t keys) {
    return keys < 0 ? core::SlidingWindow::kUnbounded : std::min(keys, core::SlidingWindow::kUnbounded);
  };
  return {side(window.left), options.causal ? 0 : side(window.right)};
}

core::RequestFlags request_flags(Call& call, const char* name, const Tensor& flags, int requests) {
  require_type(name, call.input(name, flags).dtype,
               {DType::kBool, DType::kUInt8, DType::kInt32, DType::kInt64});
  require_shape(name, flags, {requests});
  const int bytes = core::element_bytes(flags.dtype);
  return {address_of(flags.data), requests > 1 ? flags.strides[0] * bytes : 0, bytes};
}

void read_shard(Call& call, const AttentionOptions& options, int requests, core::Mask& mask) {
  if (!options.ranks) fail("ranks: got none; expected a number, since total_keys is given");
  const int ranks = require_between("ranks", *options.ranks, 1, core::kMaxInt);
  const int rank = require_between("rank", options.rank, 0, ranks - 1);
  const core::IndexArray totals = by_request(call, "total_keys", *options.total_keys, requests);
  const std::initializer_list<std::pair<const char*, bool>> by_position = {
      {"q_offset", !std::holds_alternative<std::monostate>(options.q_offset)},
      {"window", options.window.left >= 0 || options.window.right >= 0},
      {"alibi_slopes", options.alibi_slopes.has_value()},
      {"dropout", options.dropout != 0},
      {"chunk", options.chunk.has_value()},
      {"key_starts", options.key_starts.has_value()},
      {"causal_flags", options.causal_flags.has_value()}};
  for (const auto& [name, is_given] : by_position) {
    if (is_given) fail(name, ": got it together with total_keys; expected none, as a shard's keys have gaps");
  }
  if (!options.causal) return;
  mask.window = {};
  mask.bounds = {.is_present = true, .total_keys = totals, .rank = rank, .ranks = core::Divisor(ranks)};
}

void read_bounds(Call& call, const AttentionOptions& options, int requests, core::Mask& mask) {
  if (options.total_keys) return read_shard(call, options, requests, mask);
  if (options.ranks || options.rank != 0)
    fail("total_keys: got none; expected [B], since rank or ranks is given");
  core::KeyBounds& bounds = mask.bounds;
  if (options.key_starts) bounds.starts = by_request(call, "key_starts", *options.key_starts, requests);
  if (options.causal_flags)
    bounds.is_causal = request_flags(call, "causal_flags", *options.causal_flags, requests);
  if (options.chunk)
    bounds.chunk = core::Divisor(require_between("chunk", *options.chunk, 1, core::KeyBounds::kLongestChunk));
  bounds.has_chunks = options.chunk.has_value();
  bounds.is_present = options.key_starts || options.causal_flags || options.chunk;
}

void read_key_ranges(Call& call, const Tensor& q, const Tensor& ranges, core::Mask& mask) {
  const int token_axes = q.rank() - 2;
  require_shape("key_ranges", call.input("key_ranges", ranges), leading(q.shape, token_axes, {2}));
  mask.key_ranges = token_indices("key_ranges", ranges, token_axes);
  mask.batch_tokens = token_rows("key_ranges", ranges, token_axes, true).batch_tokens;
}

void read_matrix(Call& call, const Tensor& q, const Tensor& matrix, core::Mask& mask) {
  const int token_axes = q.rank() - 2;
  const Dims tokens = leading(q.shape, token_axes);
  if (call.input("mask", matrix).rank() != q.rank() || leading(matrix.shape, token_axes) != tokens ||
      (matrix.shape[-2] != 1 && matrix.shape[-2] != q.shape[-2])) {
    fail("mask: got shape ", matrix.shape, "; expected ", tokens, " like q, then ", q.shape[-2],
         " heads or 1, and then M keys");
  }
  if (q.dtype == DType::kFloat8E4m3) {
    require_type("mask", matrix.dtype, {DType::kBool, DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  } else if (q.dtype == DType::kFloat32) {
    require_type("mask", matrix.dtype, {DType::kBool, DType::kFloat32});
  } else {
    require_type("mask", matrix.dtype, {DType::kBool, DType::kFloat32, q.dtype});
  }
  mask.columns = require_between("mask", matrix.shape[-1], 0, core::kMaxInt, " keys");
  mask.matrix = token_rows("mask", matrix, token_axes, matrix.shape[-2] > 1);
  mask.column_stride = (mask.columns > 1 ? matrix.strides[-1] : 1) * core::element_bytes(matrix.dtype);
}

struct ListNames {
  const char* indices;
  const char* lengths;
};

core::KvCache sparse_cache(Call& call, const char* name, const Tensor& cache, KvFormat format,
                           const Tensor& q, int key_dim) {
  const CacheAxes axes = slotted_axes(name, call.input(name, cache));
  if (axes.heads(cache) != 1) {
    fail(name, ": got shape ", cache.shape, "; expected one KV head, [pages, page, 1, D]");
  }
  return key_cache(name, cache, axes, format, q, key_dim);
}

core::IndexLists index_lists(Call& call, const ListNames& names, const Tensor& indices,
                             const std::optional<Tensor>& lengths, const Tensor& q) {
  const int token_axes = q.rank() - 2;
  const Dims tokens = leading(q.shape, token_axes);
  if (call.input(names.indices, indices).rank() != token_axes + 1 ||
      leading(indices.shape, token_axes) != tokens) {
    fail(names.indices, ": got shape ", indices.shape, "; expected ", tokens, " like q, and then K");
  }
  core::IndexLists lists;
  lists.indices = token_indices(names.indices, indices, token_axes);
  lists.count = require_between(names.indices, indices.shape[-1], 0, core::kMaxInt, " indices a token");
  if (lengths) {
    require_shape(names.lengths, call.input(names.lengths, *lengths), tokens);
    lists.lengths = token_indices(names.lengths, *lengths, token_axes);
  }
  return lists;
}

void read_extra_cache(Call& call, const Tensor& q, const SparseAttentionOptions& options,
                      core::AttentionProblem& problem) {
  if (!options.extra_indices) fail("extra_indices: got none; expected a tensor, since extra_kv is given");
  problem.extra =
      sparse_cache(call, "extra_kv", *options.extra_kv, options.extra_kv_format, q, problem.key_dim);
  if (problem.k.is_wide() && problem.extra.is_wide())
    require_type("extra_kv", problem.extra.type, {problem.k.type, DType::kFloat8E4m3});
  if (!problem.extra.is_e4m3() && !std::holds_alternative<std::monostate>(options.kv_scale))
    fail("kv_scale: got a scale, which serves both caches; expected extra_kv to be plain float8_e4m3fn too");
  problem.extra_lists =
      index_lists(call, {"extra_indices", "extra_lengths"}, *options.extra_indices, options.extra_lengths, q);
  if (problem.extra_lists.count == 0) return;
  const int64_t keys =
      core::round_up<int64_t>(problem.lists.count, core::kListAlignment) + problem.extra_lists.count;
  problem.batch.max_keys = require_between("extra_indices", keys, 0, core::kMaxInt, " indices in both lists");
}

}  // namespace

core::AttentionProblem dense_problem(Call& call, const Tensor& q, const Tensor& k,
                                     const std::optional<Tensor>& v, const AttentionOptions& options) {
  core::AttentionProblem problem = start_problem(call, q, options, options.tail_start);
  problem.lse_with_sink = options.lse_with_sink && options.sink;
  if (!options.cu_seqlens_q) require_rank("q", q, 4, 4, "[B, Sq, H, D], or [T, H, D] with cu_seqlens_q");
  const CacheAxes axes = dense_axes(call.input("k", k), options);
  problem.k = key_cache("k", k, axes, options.kv_format, q, problem.key_dim);
  if (v) {
    read_values(problem, k, call.input("v", *v), axes, options);
  } else {
    read_values_from_keys(problem, options.value_dim);
  }

  problem.kv_heads = static_cast<int>(axes.heads(k));
  if (problem.heads % problem.kv_heads != 0) {
    fail("q: got ", problem.heads, " heads; expected a multiple of the ", problem.kv_heads, " heads of k");
  }
  problem.group = core::Divisor(problem.heads / problem.kv_heads);
  require_count("q", {q.shape[-3], problem.group.value()}, 2, "queries and heads for one KV head");

  core::Batch& batch = problem.batch;
  batch = make_batch(call, q, k, axes,
                     {options.cu_seqlens_q, options.cu_seqlens_k, options.seqlens_k, options.page_table,
                      options.cache_batch_idx ? &*options.cache_batch_idx : nullptr});
  if (options.cache_batch_idx)
    problem.cache_rows() = request_indices("cache_batch_idx", *options.cache_batch_idx);
  if (options.key_count) read_key_count(options, batch);
  read_q_offset(call, options.q_offset, batch);
  if (options.seqlens_q) batch.seqlens_q = by_request(call, "seqlens_q", *options.seqlens_q, batch.requests);
  batch.note_if_plain();
  problem.mask.window = make_window(options);
  read_bounds(call, options, batch.requests, problem.mask);
  if (options.key_ranges) read_key_ranges(call, q, *options.key_ranges, problem.mask);
  if (options.mask) read_matrix(call, q, *options.mask, problem.mask);

  if (options.softcap != 0) {
    problem.scores.softcap =
        std::clamp(require_positive("softcap", options.softcap), kSmallestCap, kLargestCap);
  }
  if (options.alibi_slopes) {
    problem.scores.alibi_slopes =
        head_values(call, "alibi_slopes", *options.alibi_slopes, problem.heads, batch.requests);
  }
  problem.scores.q_scale = e4m3_scale(call, "q_scale", options.q_scale, problem.kv_heads, batch.requests);
  problem.scores.k_scale =
      cache_scale(call, "k_scale", options.k_scale, problem.k, problem.kv_heads, batch.requests);
  problem.v_scale =
      problem.is_latent && std::holds_alternative<std::monostate>(options.v_scale)
          ? problem.scores.k_scale
          : cache_scale(call, "v_scale", options.v_scale, problem.v, problem.kv_heads, batch.requests);
  problem.dropout = make_dropout(call, options.dropout, options.seed);
  return problem;
}

core::AttentionProblem sparse_problem(Call& call, const Tensor& q, const Tensor& kv, const Tensor& indices,
                                      const SparseAttentionOptions& options) {
  core::AttentionProblem problem = start_problem(call, q, options);
  problem.log_unit = options.base == LogBase::kTwo ? core::kLog2E : 1;
  problem.is_sparse = true;
  problem.group = core::Divisor(problem.heads);
  problem.k = sparse_cache(call, "kv", kv, options.kv_format, q, problem.key_dim);
  read_values_from_keys(problem, options.value_dim);
  problem.scores.q_scale = e4m3_scale(call, "q_scale", options.q_scale);
  problem.scores.k_scale = problem.v_scale = cache_scale(call, "kv_scale", options.kv_scale, problem.k);
  problem.lists = index_lists(call, {"indices", "lengths"}, indices, options.lengths, q);
  problem.batch.requests = problem.batch.tokens;
  problem.batch.queries = 1;
  problem.batch.max_keys = problem.lists.count;
  if (options.extra_kv) {
    read_extra_cache(call, q, options, problem);
  } else if (options.extra_indices || options.extra_lengths || options.extra_kv_format != KvFormat::kPlain) {
    fail(
        "extra_kv: got none; expected a cache, since extra_indices, extra_lengths or extra_kv_format is "
        "given");
  }
  return problem;
}

std::optional<DType> unquantised_type(const core::AttentionProblem& problem) {
  if (problem.k.is_wide()) return problem.k.type;
  if (problem.extra.data != nullptr && problem.extra.is_wide()) return problem.extra.type;
  return {};
}

}  // namespace foveal::api
