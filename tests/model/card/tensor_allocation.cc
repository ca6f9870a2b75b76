// `tcgen05.alloc`, `dealloc` and `relinquish_alloc_permit` (PTX ISA 9.7.16.7).
#include <bit>
#include <cstring>

#include "card/reports.h"
#include "card/scheduler.h"
#include "card/shared_memory.h"
#include "card/tensor_memory.h"

namespace foveal::model {
namespace {

constexpr int kLeastColumns = 32;

struct Request {
  uint32_t address;
  int columns;

  bool operator==(const Request&) const = default;
};

TensorMemory& memory_of(Block& block) {
  if (block.tensor_memory == nullptr) block.tensor_memory = std::make_shared<TensorMemory>();
  return *block.tensor_memory;
}

Request request_of(Warp& warp, uint32_t lanes) {
  const Request request = agreed_operands<Request>(warp, lanes);
  if (request.columns < kLeastColumns || request.columns > kTensorColumns ||
      !std::has_single_bit(static_cast<unsigned>(request.columns)))
    fault("names ", request.columns, " columns of tensor memory, which is no power of two from 32 to 512");
  return request;
}

/// Nothing promises that an allocation starts at column 0. The blocks of a pair choose alike.
int find_room(const TensorMemory& memory, int columns) {
  const int places = kTensorColumns / columns;
  for (int turn = 0; turn < places; ++turn) {
    const int first = static_cast<int>((this_cluster().first_tensor_place + turn) % places) * columns;
    if (std::none_of(&memory.is_allocated[first], &memory.is_allocated[first] + columns, std::identity()))
      return first;
  }
  fault("waits for ever for ", columns, " columns of tensor memory");
}

void allocate(Warp& warp, uint32_t lanes) {
  const auto [result, columns] = request_of(warp, lanes);
  TensorMemory& memory = memory_of(*warp.block);
  if (!memory.may_allocate) fault("allocates tensor memory after tcgen05.relinquish_alloc_permit");
  if (columns > memory.last_allocation) fault("allocates more tensor memory than the time before");
  memory.last_allocation = columns;
  const auto first = static_cast<TensorAddress>(find_room(memory, columns));
  memory.allocation_sizes[first] = columns;
  std::fill_n(&memory.is_allocated[first], columns, true);
  std::memset(memory.cells[first], warp.block->poison, columns * sizeof(memory.cells[0]));
  const SharedPlace place = checked_place(*warp.block, result, sizeof(first), sizeof(first), "tcgen05.alloc");
  std::memcpy(place.bytes(), &first, sizeof(first));
  place.stamp() = stamp_of_store(warp);
}

void release(Warp& warp, uint32_t lanes) {
  const auto [first, columns] = request_of(warp, lanes);
  TensorMemory& memory = memory_of(*warp.block);
  if (first >= kTensorColumns || memory.allocation_sizes[first] != columns)
    fault("frees ", columns, " columns at ", first, ", which are no allocation of tensor memory");
  require_idle(*warp.block, static_cast<int>(first), columns);
  memory.allocation_sizes[first] = 0;
  std::fill_n(&memory.is_allocated[first], columns, false);
}

constexpr Collective kAllocation{"tcgen05.alloc", allocate, true};
constexpr Collective kRelease{"tcgen05.dealloc", release, true};
constexpr Collective kRelinquishing{"tcgen05.relinquish_alloc_permit", [](Warp& warp, uint32_t) {
                                      memory_of(*warp.block).may_allocate = false;
                                    }};

void run(const Collective& collective, int blocks, Request request) {
  require_blackwell(collective.name, blocks);
  converge(kWholeWarp, collective, &request);
}

}  // namespace

void allocate_tensor_memory(int blocks, SharedAddress result, int columns) {
  run(kAllocation, blocks, {result, columns});
}

void stop_allocating(int blocks) { run(kRelinquishing, blocks, {}); }

void free_tensor_memory(int blocks, TensorAddress address, int columns) {
  run(kRelease, blocks, {address, columns});
}

void require_freed_tensor_memory(const Block& block) {
  if (block.tensor_memory != nullptr &&
      std::ranges::any_of(block.tensor_memory->is_allocated, std::identity()))
    fault("ends a block that has not freed its tensor memory");
}

}  // namespace foveal::model
