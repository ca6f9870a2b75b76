#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm90/dense/shapes.cuh"
#include "cuda/sm90/dense/staging.cuh"
#include "cuda/tile/block_scan.cuh"
#include "cuda/tile/dequantize.cuh"

namespace foveal::cuda::sm90::dense {
namespace {

/// Of a KV head. Staging a block costs what the loaders lose on it in two tiles.
constexpr int kLeastRows = 384;
/// Requests are served in their order until so much is taken. Invariant calls promise a smaller workspace.
constexpr int64_t kBudgetBytes = int64_t{256} << 20;
constexpr int64_t kInvariantBudgetBytes = int64_t{128} << 20;

constexpr int kThreads = 512;
constexpr int kMostKeys = core::kMaxInt / (kThreads + 1);  ///< So that their sums fit.
constexpr int kPieceColumns = 8;

struct StagingArguments {
  core::AttentionProblem problem;
  Staging::Result result;
  int capacity;
  core::Divisor row_pieces;  ///< A thread takes one piece of a key, and the same piece of its value.
  core::Divisor heads;
};

/// As many requests as a block has threads. Every block works out the same.
struct RequestGroup {
  tile::BlockScan::Storage scan;
  int first_rows[kThreads];
  int first_keys[kThreads];
  core::Request requests[kThreads];

  /// The last that starts at or before `row`.
  FOVEAL_DEVICE int owner_of(int row, int count) const {
    int low = 0;
    while (count - low > 1) {
      const int middle = (low + count) / 2;
      (first_rows[middle] <= row ? low : count) = middle;
    }
    return low;
  }
};

/// The keys that the request's blocks can cover, if it is worth staging.
FOVEAL_DEVICE core::Range wanted_keys(const StagingArguments& arguments, const core::Request& request) {
  const core::Range keys = arguments.problem.mask.window.keys_of(request);
  if (keys.empty() || request.queries * arguments.problem.group.value() < kLeastRows) return {};
  const int begin = core::greater(keys.begin - kLongestBlock, 0);
  return {begin, core::clamp_to_int(core::lesser<int64_t>(int64_t{keys.end} + kLongestBlock,
                                                          int64_t{begin} + arguments.capacity),
                                    0, core::kMaxInt)};
}

/// By the whole block. Only the loaders can hide a page whose number is out of range, so such a request is
/// left to them.
FOVEAL_DEVICE void record(const StagingArguments& arguments, const core::Request& request,
                          StagedKeys staged) {
  const core::AttentionProblem& problem = arguments.problem;
  const core::Range keys = staged.keys.intersect(problem.mask.window.keys_of(request));
  const core::Divisor& page_size = problem.k.page_size;
  bool has_holes = false;
  if (problem.batch.page_table.present() && !keys.empty()) {
    for (int page = page_size.quotient(keys.begin) + thread_index(); page <= page_size.quotient(keys.end - 1);
         page += kThreads) {
      has_holes |= !problem.dense_place(request, page * page_size.value()).exists();
    }
  }
  if (__syncthreads_or(has_holes) != 0) staged = {};
  if (thread_index() == 0) arguments.result.requests[request.index] = staged;
}

template <DType kType>
FOVEAL_DEVICE void stage_piece(const StagingArguments& arguments, const core::Request& request, int key,
                               int row, int head, int column) {
  const core::AttentionProblem& problem = arguments.problem;
  const core::Place place =
      problem.mask.window.keys_of(request).contains(key) ? problem.dense_place(request, key) : core::Place{};
  uint4 pieces[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const core::KvCache& cache = side == 0 ? problem.k : problem.v;
    if (!place.exists() || column >= cache.width) continue;
    if (cache.is_e4m3()) {
      const auto codes = *reinterpret_cast<const uint2*>(cache.row(place, head) + column);
      pieces[side] = {codes.x, codes.y, 0, 0};
    } else {
      pieces[side] = *reinterpret_cast<const uint4*>(cache.row(place, head) + 2 * column);
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const core::KvCache& target = arguments.result.caches[side];
    if ((side == 0 ? problem.k : problem.v).is_e4m3())
      pieces[side] = tile::widen_e4m3<kType>({pieces[side].x, pieces[side].y});
    if (column < target.width)
      *reinterpret_cast<uint4*>(target.row({0, row}, head) + 2 * column) = pieces[side];
  }
}

template <DType kType>
__global__ __launch_bounds__(kThreads,
                             3) void staging_kernel(const __grid_constant__ StagingArguments arguments) {
  const core::Batch& batch = arguments.problem.batch;
  auto& group = dynamic_shared<RequestGroup>();
  tile::BlockScan scan(group.scan);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int blocks = static_cast<int>(gridDim.x);
  const int key_pieces = arguments.heads.value() * arguments.row_pieces.value();
  for (int first = 0, taken = 0; first < batch.requests; first += kThreads) {
    const int count = core::lesser(batch.requests - first, kThreads);
    const core::Request own =
        thread_index() < count ? arguments.problem.dense_request(first + thread_index()) : core::Request{};
    const core::Range keys = wanted_keys(arguments, own);
    const auto [before, total] = scan(keys.size());
    const int end = core::lesser(taken + total, arguments.capacity);
    group.first_rows[thread_index()] = core::lesser(taken + before, end);
    group.first_keys[thread_index()] = keys.begin;
    group.requests[thread_index()] = own;
    __syncthreads();

    for (int i = block_index(); i < count; i += blocks) {
      const int rows = (i + 1 < count ? group.first_rows[i + 1] : end) - group.first_rows[i];
      const int first_key = group.first_keys[i];
      record(arguments, group.requests[i], {{first_key, first_key + rows}, group.first_rows[i] - first_key});
    }
    for (int piece = taken * key_pieces + block_index() * kThreads + thread_index(); piece < end * key_pieces;
         piece += blocks * kThreads) {
      const int head_row = arguments.row_pieces.quotient(piece);
      const int row = arguments.heads.quotient(head_row);
      const int i = group.owner_of(row, count);
      stage_piece<kType>(arguments, group.requests[i], group.first_keys[i] + (row - group.first_rows[i]), row,
                         arguments.heads.remainder(head_row),
                         arguments.row_pieces.remainder(piece) * kPieceColumns);
    }
    taken = end;
  }
}

}  // namespace

Staging::Staging(const core::AttentionProblem& problem) : problem_(problem) {
  const core::Batch& batch = problem.batch;
  const int64_t group = problem.group.value();
  const bool is_slow = problem.k.is_e4m3() || problem.v.is_e4m3() || !has_boxes(problem);
  if (!is_slow || batch.most_queries() * group < kLeastRows) return;
  const int64_t requests = core::lesser<int64_t>(batch.requests, batch.tokens * group / kLeastRows);
  const int64_t keys = core::lesser<int64_t>(requests * batch.max_keys, problem.k.slots);
  const int64_t key_bytes = int64_t{2} * problem.kv_heads * (problem.key_dim + problem.value_dim);
  const int64_t budget = problem.batch_invariant ? kInvariantBudgetBytes : kBudgetBytes;
  capacity_ =
      core::clamp_to_int(core::lesser(keys + requests * kLongestBlock, budget / key_bytes), 0, kMostKeys);
}

int64_t Staging::bytes_of(const core::KvCache& cache) const {
  return int64_t{2} * capacity_ * problem_.kv_heads * cache.width;
}

size_t Staging::scratch_bytes() const {
  if (capacity_ == 0) return 0;
  return static_cast<size_t>(bytes_of(problem_.k) + bytes_of(problem_.v)) +
         sizeof(StagedKeys) * static_cast<size_t>(problem_.batch.requests);
}

Staging::Result Staging::run(void* scratch, const core::Target& target) const {
  auto* memory = static_cast<uint8_t*>(scratch);
  const auto place_cache = [&](const core::KvCache& narrow) {
    core::KvCache cache;
    cache.data = memory;
    cache.head_stride = int64_t{2} * narrow.width;
    cache.row_stride = cache.head_stride * problem_.kv_heads;
    cache.page_size = core::Divisor(capacity_);
    cache.pages = 1;
    cache.slots = capacity_;
    cache.width = narrow.width;
    cache.type = problem_.q.type;
    memory += bytes_of(narrow);
    return cache;
  };
  const Result result{{place_cache(problem_.k), place_cache(problem_.v)},
                      reinterpret_cast<StagedKeys*>(memory)};
  const int row_pieces = core::greater(problem_.key_dim, problem_.value_dim) / kPieceColumns;
  const StagingArguments arguments{problem_, result, capacity_, core::Divisor(row_pieces),
                                   core::Divisor(problem_.kv_heads)};
  const int blocks = core::lesser(core::ceil_div(capacity_ * problem_.kv_heads * row_pieces, kThreads),
                                  3 * target.processors);
  const LaunchShape shape{static_cast<unsigned>(blocks), kThreads, sizeof(RequestGroup)};
  if (problem_.q.type == DType::kBFloat16) {
    launch<staging_kernel<DType::kBFloat16>>(shape, target, arguments);
  } else {
    launch<staging_kernel<DType::kFloat16>>(shape, target, arguments);
  }
  return result;
}

}  // namespace foveal::cuda::sm90::dense
