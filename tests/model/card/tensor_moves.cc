// `tcgen05.ld`, `st` and `wait` (PTX ISA 9.7.16.8). The bits move at once: whatever could tell is reported.
#include "card/planted.h"
#include "card/reports.h"
#include "card/scheduler.h"
#include "card/tensor_memory.h"

namespace foveal::model {
namespace {

struct TensorMove {
  MoveShape shape;
  int count;
  TensorAddress address;
  uint32_t* registers;

  bool operator==(const TensorMove& other) const {
    return shape == other.shape && count == other.count && address == other.address;
  }
};

Cells cells_of(const Warp& warp, const TensorMove& move) {
  const Cells cells = move.shape == MoveShape::k32x32b ? Cells::at(move.address, kLanes, move.count)
                                                       : Cells::at(move.address, kLaneGroup, 2 * move.count);
  const int own = warp.index % 4 * kLanes;
  if (cells.lane < own || cells.lane + cells.lanes > own + kLanes || cells.lane % kLaneGroup != 0) {
    fault("reaches lanes ", cells.lane, " to ", cells.lane + cells.lanes - 1,
          " of tensor memory, but its warp has lanes ", own, " to ", own + kLanes - 1);
  }
  return cells;
}

template <Operation kOperation>
void run_move(Warp& warp, uint32_t lanes) {
  const TensorMove agreed = agreed_operands<TensorMove>(warp, lanes);
  const Cells cells = cells_of(warp, agreed);
  (kOperation == Operation::kLoad ? note_read : note_write)(*warp.block, cells, start_access(kOperation));
  const bool is_whole_lane = agreed.shape == MoveShape::k32x32b;
  for (int thread = 0; thread < kLanes; ++thread) {
    uint32_t* const registers = warp.operands_of<TensorMove>(thread).registers;
    for (int i = 0; i < agreed.count; ++i) {
      const int lane = is_whole_lane ? thread : thread / 4 + i / 2 % 2 * 8;
      const int column = is_whole_lane ? i : i / 4 * 8 + thread % 4 * 2 + i % 2;
      uint32_t& cell = warp.block->tensor_memory->cells[cells.column + column][cells.lane + lane];
      kOperation == Operation::kLoad ? registers[i] = cell : cell = registers[i];
    }
  }
}

template <Stream kStream>
void wait(Warp& warp, uint32_t) {
  warp.tensor.ordered.see(writer_of(warp, kStream), warp.tensor.time);
}

constexpr Collective kLoad{"tcgen05.ld", run_move<Operation::kLoad>};
constexpr Collective kStore{"tcgen05.st", run_move<Operation::kStore>};
constexpr Collective kWaitForLoads{"tcgen05.wait::ld", wait<Stream::kLoads>};
constexpr Collective kWaitForStores{"tcgen05.wait::st", wait<Stream::kStores>};

void run(const Collective& collective, TensorMove operands = {}) {
  require_blackwell(collective.name);
  if (planted(Slip::kLaneQuarter) != 0) operands.address ^= kLanes << 16;
  converge(kWholeWarp, collective, &operands);
}

}  // namespace

void load_tensor_memory(MoveShape shape, void* registers, int count, TensorAddress address) {
  run(kLoad, {shape, count, address, static_cast<uint32_t*>(registers)});
}

void store_tensor_memory(MoveShape shape, const void* registers, int count, TensorAddress address) {
  run(kStore, {shape, count, address, static_cast<uint32_t*>(const_cast<void*>(registers))});
}

void wait_for_tensor_loads() {
  if (planted(Slip::kWaitForLoads) == 0) run(kWaitForLoads);
}

void wait_for_tensor_stores() {
  if (planted(Slip::kWaitForStores) == 0) run(kWaitForStores);
}

}  // namespace foveal::model
