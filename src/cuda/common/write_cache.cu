// `write_cache`. Each slot belongs to one block, so a slot that is named twice gets its last row, whole,
// without scratch memory. A block scans all slots, queues its own, and writes them with all its threads.
#include "cuda/common/octets.cuh"
#include "cuda/common/write_cache.h"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kScansAtOnce = 4;
constexpr int kScanTokens = kScansAtOnce * kThreads;
/// The queue is written out at this length, since finding repeats in it takes quadratic time.
constexpr int kQueueLimit = 256;
constexpr int kOctetsAtOnce = 2;
/// The lanes of the widest group that shares a scale.
constexpr int kGroupLanes = 16;

struct Entry {
  int token;
  int slot;
};

struct Queue {
  Entry entries[kQueueLimit + kScanTokens];
  bool overwritten[kQueueLimit + kScanTokens];
  int length;
};

struct WriteShape {
  core::PackedLayout layout;
  core::Divisor row_octets;  ///< Padded, so that a group's octets fall to neighbouring lanes.
  core::Divisor token_octets;
};

/// Where a thread's eight elements go.
struct Destination {
  core::Place place;
  int head = 0;
  int column = 0;
};

FOVEAL_DEVICE void queue_own_tokens(const core::CacheProblem& problem, int64_t first_token, Queue& queue) {
  int64_t slots[kScansAtOnce];
  const int64_t own_first = first_token + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kScansAtOnce; ++i) {
    const int64_t token = own_first + i * kThreads;
    slots[i] = token < problem.tokens ? problem.slot(static_cast<int>(token)) : -1;
  }
#pragma unroll
  for (int i = 0; i < kScansAtOnce; ++i) {
    const auto slot = static_cast<int>(slots[i]);
    if (problem.cache.place_of_slot(slots[i]).exists() && core::slot_owner(slot, gridDim.x) == blockIdx.x) {
      queue.entries[atomicAdd(&queue.length, 1)] = {static_cast<int>(own_first + i * kThreads), slot};
    }
  }
}

/// A warp an entry.
FOVEAL_DEVICE void mark_overwritten(Queue& queue, int length) {
  for (int i = warp_index(); i < length; i += kThreads / kWarpSize) {
    const Entry own = queue.entries[i];
    bool found = false;
    for (int last = length - 1; last >= 0 && !found; last -= kWarpSize) {
      const Entry other = queue.entries[core::greater(last - lane_index(), 0)];
      found = __any_sync(kAllLanes, other.slot == own.slot && other.token > own.token);
    }
    if (lane_index() == 0) queue.overwritten[i] = found;
  }
}

/// By the whole warp.
FOVEAL_DEVICE void write_packed(const core::CacheProblem& problem, const core::PackedLayout& layout,
                                Destination to, const Octet& elements) {
  float values[kOctet];
  elements.widen(problem.rows.type, values);
  float largest = core::largest_magnitude(values);
  for (int distance = 1; distance * kOctet < layout.group; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (!to.place.exists()) return;
  uint8_t* const row = problem.cache.row(to.place, to.head);
  if (to.column >= layout.codes) {
    Octet(values, DType::kBFloat16)
        .store(row + layout.tail_offset(), DType::kBFloat16, to.column - layout.codes,
               layout.width - layout.codes);
    return;
  }
  const core::GroupScale scale = core::choose_scale(layout.scale_type, largest);
  if ((to.column & (layout.group - 1)) == 0) {
    core::store_scale(layout, problem.cache.scales(to.place, to.head), to.column / layout.group, scale);
  }
  if (layout.code_bits == 8) {
    store_bytes(row + to.column, core::quantize_to_e4m3(values, scale.value));
  } else {
    store_bytes(row + to.column / 2, core::quantize_to_e2m1(values, scale.value));
  }
}

FOVEAL_DEVICE void write_plain(const core::CacheProblem& problem, Destination to, const Octet& elements) {
  const core::KvCache& cache = problem.cache;
  if (!to.place.exists()) return;
  uint8_t* const row = cache.row(to.place, to.head);
  if (cache.is_e4m3()) {
    float values[kOctet];
    elements.widen(problem.rows.type, values);
    store_bytes(row + to.column, core::quantize_to_e4m3(values, problem.scale(0, to.head)),
                cache.width - to.column);
  } else {
    elements.converted(problem.rows.type, cache.type).store(row, cache.type, to.column, cache.width);
  }
}

template <bool kPacked>
FOVEAL_DEVICE void write_queue(const core::CacheProblem& problem, const WriteShape& shape, const Queue& queue,
                               int length) {
  const int count = length * shape.token_octets.value();
  for (int first = 0; first < count; first += kOctetsAtOnce * kThreads) {
    Destination destinations[kOctetsAtOnce];
    Octet elements[kOctetsAtOnce];
#pragma unroll
    for (int i = 0; i < kOctetsAtOnce; ++i) {
      const int index = first + i * kThreads + static_cast<int>(threadIdx.x);
      const int position = shape.token_octets.quotient(index);
      const int head = shape.row_octets.quotient(shape.token_octets.remainder(index));
      const int column = shape.row_octets.remainder(index) * kOctet;
      if (index >= count || column >= problem.cache.width || queue.overwritten[position]) continue;
      const Entry entry = queue.entries[position];
      destinations[i] = {problem.cache.place_of_slot(entry.slot), head, column};
      elements[i] =
          Octet(problem.rows.row(entry.token, head), problem.rows.type, column, problem.cache.width);
    }
#pragma unroll
    for (int i = 0; i < kOctetsAtOnce; ++i) {
      if constexpr (kPacked) {
        write_packed(problem, shape.layout, destinations[i], elements[i]);
      } else {
        write_plain(problem, destinations[i], elements[i]);
      }
    }
  }
}

template <bool kPacked>
__global__ __launch_bounds__(kThreads,
                             1) void write_cache_kernel(const __grid_constant__ core::CacheProblem problem,
                                                        const __grid_constant__ WriteShape shape) {
  auto& queue = dynamic_shared<Queue>();
  if (threadIdx.x == 0) queue.length = 0;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t first_token = 0; first_token < problem.tokens; first_token += kScanTokens) {
    __syncthreads();
    queue_own_tokens(problem, first_token, queue);
    __syncthreads();
    const int length = queue.length;
    if (length < kQueueLimit && first_token + kScanTokens < problem.tokens) continue;
    mark_overwritten(queue, length);
    __syncthreads();
    if (threadIdx.x == 0) queue.length = 0;
    write_queue<kPacked>(problem, shape, queue, length);
  }
}

}  // namespace

void write_cache(const core::CacheProblem& problem, const core::Target& target) {
  const core::KvCache& cache = problem.cache;
  const int octets = core::round_up(core::ceil_div(cache.width, kOctet), cache.is_packed() ? kGroupLanes : 1);
  const WriteShape shape{core::packed_layout(cache.format), core::Divisor(octets),
                         core::Divisor(problem.heads * octets)};
  const LaunchShape grid{static_cast<unsigned>(core::clamp_to_int(problem.tokens, 1, target.processors)),
                         kThreads, sizeof(Queue)};
  if (problem.heads * octets == 0) return;
  if (cache.is_packed()) {
    launch<write_cache_kernel<true>>(grid, target, problem, shape);
  } else {
    launch<write_cache_kernel<false>>(grid, target, problem, shape);
  }
}

}  // namespace foveal::cuda
