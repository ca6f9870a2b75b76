#include "card/tensor_memory.h"

#include <utility>

#include "card/planted.h"
#include "card/reports.h"

namespace foveal::model {
namespace {

const char* name_of(Operation operation) {
  constexpr const char* kNames[] = {"", "tcgen05.ld", "tcgen05.st", "tcgen05.cp", "tcgen05.mma"};
  return kNames[static_cast<int>(operation)];
}

Stream stream_of(Operation operation) {
  return operation == Operation::kLoad    ? Stream::kLoads
         : operation == Operation::kStore ? Stream::kStores
                                          : Stream::kFinishedWork;
}

const Warp& issuer_of(const TensorAccess& access) { return *this_cluster().warps[access.warp]; }

bool has_seen(const Clock& clock, const TensorAccess& access, Stream stream) {
  return access.time <= clock.time(writer_of(issuer_of(access), stream));
}

bool is_pipelined(const TensorAccess& earlier, const TensorAccess& later) {
  return later.operation == Operation::kMma &&
         (earlier.operation == Operation::kCopy ||
          (earlier.operation == Operation::kMma && earlier.pipeline == later.pipeline));
}

/// The first link that the chain from `earlier` to the running warp lacks.
const char* missing_link(const TensorAccess& earlier) {
  const Stream stream = stream_of(earlier.operation);
  const Warp& issuer = issuer_of(earlier);
  if (has_seen(this_warp().clock, earlier, stream)) return "tcgen05.fence::after_thread_sync";
  if (stream == Stream::kFinishedWork) return "wait for a tcgen05.commit";
  if (!has_seen(issuer.tensor.ordered, earlier, stream)) return "tcgen05.wait";
  return has_seen(issuer.clock, earlier, stream) ? "barrier" : "tcgen05.fence::before_thread_sync";
}

[[noreturn]] void report_race(const char* deed, int lane, int column, const TensorAccess& earlier) {
  const Warp& issuer = issuer_of(earlier);
  fault(deed, " lane ", lane, ", column ", column, " of tensor memory after a ", name_of(earlier.operation),
        " of warp ", issuer.index, issuer.block == &this_block() ? "" : " of its peer", ", with no ",
        missing_link(earlier), " between");
}

void require_order(const TensorAccess& earlier, const TensorAccess& later, const char* deed, int group,
                   int column) {
  const Clock& ordered = this_warp().tensor.ordered;
  if (earlier.operation == Operation::kNone || has_seen(ordered, earlier, stream_of(earlier.operation)))
    return;
  if (is_pipelined(earlier, later) && has_seen(ordered, earlier, Stream::kIssuedWork)) return;
  report_race(deed, group * kLaneGroup, column, earlier);
}

/// Calls `visit(history, lane group, column)`.
template <class Visitor>
void for_each_history(Block& block, Cells cells, const Visitor& visit) {
  TensorMemory* const memory = block.tensor_memory.get();
  if (cells.lane + cells.lanes > kTensorLanes) fault("reaches past the last lane of tensor memory");
  for (int column = cells.column; column < cells.column + cells.columns; ++column) {
    if (memory == nullptr || column >= kTensorColumns || !memory->is_allocated[column])
      fault("uses column ", column, " of tensor memory, which is not allocated");
    for (int group = cells.lane / kLaneGroup; group < (cells.lane + cells.lanes) / kLaneGroup; ++group)
      visit(memory->histories[column][group], group, column);
  }
}

/// The lanes share clocks, and the first may have gone far on by the time that the others reach a fence. So
/// only the first counts.
bool is_first_at_fence(uint32_t& lanes) {
  const uint32_t own = this_thread().bit();
  const bool is_first = lanes == 0 || (lanes & own) != 0;
  lanes = is_first ? own : lanes | own;
  return is_first;
}

}  // namespace

void require_blackwell(const char* instruction, int blocks) {
  if (!has_tensor_memory(architecture()))
    fault("runs ", instruction, ", which sm_", architecture(), " lacks");
  if (blocks == 0) return;
  int& used = this_cluster().tensor_group;
  if (used != 0 && used != blocks)
    fault("runs ", instruction, " with cta_group::", blocks, " after ::", used);
  used = blocks;
  if (cluster_size() % blocks != 0)
    fault("runs ", instruction, " for a pair, in a cluster of ", cluster_size());
}

Block& block_of_group(int blocks, int index) {
  Block& block = this_cluster().blocks[this_block().rank / blocks * blocks + index];
  if (block.live_warps == 0) fault("issues work for a pair after its peer has exited");
  return block;
}

int writer_of(const Warp& warp, Stream stream) {
  const int warps = static_cast<int>(warp.block->cluster->warps.size());
  return 2 * warps + kTensorStreams * (warp.writer / 2) + static_cast<int>(stream);
}

TensorAccess start_access(Operation operation, uint64_t pipeline) {
  Warp& warp = this_warp();
  const uint32_t time = ++warp.tensor.time;
  if (stream_of(operation) == Stream::kFinishedWork)
    warp.tensor.ordered.see(writer_of(warp, Stream::kIssuedWork), time);
  return {operation, static_cast<uint16_t>(warp.writer / 2), time, pipeline};
}

void note_read(Block& block, Cells cells, const TensorAccess& access) {
  for_each_history(block, cells, [&](TensorMemory::History& history, int group, int column) {
    require_order(history.write, access, "reads", group, column);
    std::erase_if(history.reads, [&](const TensorAccess& read) {
      return read.warp == access.warp && read.operation == access.operation &&
             read.pipeline == access.pipeline;
    });
    history.reads.push_back(access);
  });
}

void note_write(Block& block, Cells cells, const TensorAccess& access) {
  for_each_history(block, cells, [&](TensorMemory::History& history, int group, int column) {
    for (const TensorAccess& read : history.reads) require_order(read, access, "writes", group, column);
    require_order(history.write, access, "writes", group, column);
    history.reads.clear();
    history.write = access;
  });
}

void require_idle(Block& block, int column, int columns) {
  const Warp& warp = this_warp();
  for_each_history(block, {0, kTensorLanes, column, columns}, [&](auto& history, int group, int own_column) {
    history.reads.push_back(std::exchange(history.write, {}));
    for (const TensorAccess& access : std::exchange(history.reads, {})) {
      const Stream stream = stream_of(access.operation);
      if (!has_seen(warp.clock, access, stream) && !has_seen(warp.tensor.ordered, access, stream))
        report_race("frees", group * kLaneGroup, own_column, access);
    }
  });
}

void fence_before_sync() {
  if (planted(Slip::kFenceBeforeSync) != 0) return;
  require_blackwell("tcgen05.fence");
  Warp& warp = this_warp();
  if (is_first_at_fence(warp.tensor.lanes_past_fence[0])) warp.clock.join(warp.tensor.ordered);
}

void fence_after_sync() {
  if (planted(Slip::kFenceAfterSync) != 0) return;
  require_blackwell("tcgen05.fence");
  Warp& warp = this_warp();
  if (is_first_at_fence(warp.tensor.lanes_past_fence[1])) warp.tensor.ordered.join(warp.clock);
}

}  // namespace foveal::model
