// Blackwell's tensor memory, and the order of the accesses to it (PTX ISA 9.7.16.1 and 9.7.16.6).
//
// Each warp numbers its accesses in streams, which are writers in the vector clocks. An entry gets there by
// `tcgen05.fence::before_thread_sync` or a commit, travels through barriers, and counts for a warp once
// `tcgen05.fence::after_thread_sync` has copied it to that warp's `ordered` clock.
#pragma once

#include "card/blackwell_instructions.h"
#include "card/machine.h"

namespace foveal::model {

inline constexpr int kTensorLanes = 128;
inline constexpr int kTensorColumns = 512;
/// No access takes fewer lanes.
inline constexpr int kLaneGroup = 16;

/// An entry of `kIssuedWork` says only that a product or copy has started, which serves what is pipelined.
enum class Stream : uint8_t { kLoads, kStores, kFinishedWork, kIssuedWork };

enum class Operation : uint8_t { kNone, kLoad, kStore, kCopy, kMma };

struct TensorAccess {
  Operation operation = Operation::kNone;
  uint16_t warp = 0;  ///< Among the cluster's.
  uint32_t time = 0;
  uint64_t pipeline = 0;  ///< Of a product: its shape and accumulator.
};

/// `lanes` x `columns` cells. Both ends of the lanes are multiples of `kLaneGroup`.
struct Cells {
  int lane;
  int lanes;
  int column;
  int columns;

  static Cells at(TensorAddress address, int lanes, int columns) {
    return {static_cast<int>(address >> 16), lanes, static_cast<int>(address & 0xFFFF), columns};
  }
};

struct TensorMemory {
  struct History {
    TensorAccess write;
    std::vector<TensorAccess> reads;  ///< Since that write; the last of each warp and kind.
  };

  alignas(64) uint32_t cells[kTensorColumns][kTensorLanes];
  History histories[kTensorColumns][kTensorLanes / kLaneGroup];
  std::array<uint16_t, kTensorColumns> allocation_sizes{};  ///< At each allocation's first column.
  std::array<bool, kTensorColumns> is_allocated{};
  int last_allocation = kTensorColumns;
  bool may_allocate = true;
};

/// Reports another card, and a `cta_group` that the kernel or its cluster contradicts. 0 is for none.
void require_blackwell(const char* instruction, int blocks = 0);

/// The running block's, or the `index`th of its pair.
Block& block_of_group(int blocks, int index);

int writer_of(const Warp& warp, Stream stream);

/// Numbers a new access of the running warp.
TensorAccess start_access(Operation operation, uint64_t pipeline = 0);

/// Both report cells that aren't allocated, and earlier accesses that `access` may overtake.
void note_read(Block& block, Cells cells, const TensorAccess& access);
void note_write(Block& block, Cells cells, const TensorAccess& access);

/// Reports accesses to these columns that may not have finished.
void require_idle(Block& block, int column, int columns);

/// As a block ends.
void require_freed_tensor_memory(const Block& block);

/// Finishes the oldest product, copy or commit. False if there is none.
bool finish_tensor_work(Cluster& cluster);

}  // namespace foveal::model
