// `tcgen05.mma`, `cp` and `commit` (PTX ISA 9.7.16.9 to 9.7.16.12). They are checked as they are issued, and
// take effect at a seeded moment before their commit arrives.
#include <cstring>
#include <utility>

#include "card/barriers.h"
#include "card/planted.h"
#include "card/scheduler.h"
#include "card/tensor_core.h"
#include "card/tensor_operand.h"
#include "card/tensor_shape.h"
#include "core/numbers.h"

namespace foveal::model {
namespace {

constexpr int kDepthColumns = kDepthBytes / sizeof(uint32_t);

class Mma {
 public:
  explicit Mma(const TensorMma& mma) : mma_(mma), shape_(mma) {
    const int lane = static_cast<int>(mma.d >> 16);
    if (lane != 0 && !(shape_.uses_half_the_lanes && lane == kLaneGroup))
      fault("gives tcgen05.mma sums that start at lane ", lane);
    if (mma.a_is_in_tensor_memory && mma.a >> 16 != mma.d >> 16)
      fault("gives tcgen05.mma a left operand in other lanes than its sums");
    const uint64_t shape = shape_.rows << 16 | shape_.columns << 1 | (mma.is_weight_stationary ? 1 : 0);
    const TensorAccess access = start_access(Operation::kMma, shape << 32 | mma.d);
    for (int index = 0; index < mma.blocks; ++index) add_block(block_of_group(mma.blocks, index), access);
  }

  void operator()() const {
    static std::vector<uint8_t> bytes;
    alignas(64) static float right[kMostColumns * kDepthBytes];
    bytes.clear();
    for (const TensorOperand& half : b_) half.read(bytes);
    widen_all(shape_.type, bytes.data(), shape_.columns * depth(), right);
    for (size_t index = 0; index < blocks_.size(); ++index) {
      bytes.clear();
      if (!mma_.a_is_in_tensor_memory) a_[index].read(bytes);
      for (int band = 0; band < shape_.bands(); ++band)
        multiply(*blocks_[index]->tensor_memory, shape_.band(band), bytes, right);
    }
  }

 private:
  int element_bytes() const { return core::element_bytes(shape_.type); }
  int depth() const { return kDepthBytes / element_bytes(); }

  Cells sums_of(Band band) const {
    return Cells::at(mma_.d + (band.lane << 16), kLaneGroup, shape_.lane_columns());
  }
  Cells left_of(Band band) const { return Cells::at(mma_.a + (band.lane << 16), kLaneGroup, kDepthColumns); }

  void add_block(Block& block, const TensorAccess& access) {
    blocks_.push_back(&block);
    for (int band = 0; band < shape_.bands(); ++band) {
      if (mma_.a_is_in_tensor_memory) note_read(block, left_of(shape_.band(band)), access);
      note_write(block, sums_of(shape_.band(band)), access);
    }
    if (!mma_.a_is_in_tensor_memory)
      a_.emplace_back(block, mma_.a, shape_.rows, element_bytes(), shape_.a_is_mn_major, "tcgen05.mma");
    b_.emplace_back(block, mma_.b, shape_.columns / mma_.blocks, element_bytes(), shape_.b_is_mn_major,
                    "tcgen05.mma");
  }

  /// A left operand in tensor memory is read from the band's own lanes, whatever rows they stand for.
  void multiply(TensorMemory& memory, Band band, const std::vector<uint8_t>& shared_left,
                const float* right) const {
    const Cells own = left_of(band);
    LeftWords left;
    for (int word = 0; word < kDepthColumns; ++word) {
      for (int row = 0; row < kLaneGroup; ++row) {
        const void* const source =
            mma_.a_is_in_tensor_memory
                ? static_cast<const void*>(&memory.cells[own.column + word][own.lane + row])
                : &shared_left[(band.row + row) * kDepthBytes + word * sizeof(uint32_t)];
        std::memcpy(&left[word][row], source, sizeof(uint32_t));
      }
    }
    const Cells cells = sums_of(band);
    auto* const sums = reinterpret_cast<float*>(&memory.cells[cells.column][cells.lane]);
    for (int column = 0; column < cells.columns && !mma_.accumulates; ++column)
      std::fill_n(sums + static_cast<ptrdiff_t>(column) * kTensorLanes, kLaneGroup, 0.0F);
    add_widened_product(shape_.type, left, right + static_cast<ptrdiff_t>(band.column) * depth(),
                        cells.columns, sums, kTensorLanes);
  }

  TensorMma mma_;
  TensorShape shape_;
  std::vector<Block*> blocks_;
  std::vector<TensorOperand> a_;
  std::vector<TensorOperand> b_;
};

void commit_to(MBarrier& barrier, const Clock& clock) {
  ++barrier.block->arriving_transfers;
  this_cluster().tensor_work.emplace_back([&barrier, clock] {
    --barrier.block->arriving_transfers;
    barrier.gathered.join(clock);
    settle(barrier, 1, 0);
  });
}

}  // namespace

void issue_tensor_mma(const TensorMma& mma) {
  require_blackwell("tcgen05.mma", mma.blocks);
  TensorMma issued = mma;
  issued.b ^= planted(Slip::kOperandBit);
  issued.descriptor ^= planted(Slip::kInstructionBit);
  this_cluster().tensor_work.emplace_back(Mma(issued));
  this_warp().tensor.issuing_lanes |= this_thread().bit();
}

void issue_tensor_copy(int blocks, TensorAddress target, uint64_t source) {
  require_blackwell("tcgen05.cp", blocks);
  const Cells cells = Cells::at(target, kTensorLanes, kDepthColumns);
  const TensorAccess access = start_access(Operation::kCopy);
  for (int index = 0; index < blocks; ++index) {
    Block& block = block_of_group(blocks, index);
    note_write(block, cells, access);
    const TensorOperand rows(block, source, kTensorLanes, 1, false, "tcgen05.cp");
    this_cluster().tensor_work.emplace_back([&memory = *block.tensor_memory, cells, rows] {
      std::vector<uint8_t> bytes;
      rows.read(bytes);
      for (size_t i = 0; i < bytes.size() / sizeof(uint32_t); ++i) {
        std::memcpy(&memory.cells[cells.column + i % kDepthColumns][i / kDepthColumns],
                    &bytes[i * sizeof(uint32_t)], sizeof(uint32_t));
      }
    });
  }
  this_warp().tensor.issuing_lanes |= this_thread().bit();
}

void commit_tensor_work(int blocks, SharedAddress barrier, uint16_t ranks) {
  require_blackwell("tcgen05.commit", blocks);
  if (planted(Slip::kCommit) != 0) return;
  Warp& warp = this_warp();
  if ((std::exchange(warp.tensor.issuing_lanes, 0) & ~this_thread().bit()) != 0)
    fault("runs a tcgen05.commit, which doesn't cover what other lanes have issued");
  Clock clock = warp.tensor.ordered;  // A commit includes `fence::before_thread_sync`.
  warp.release_to(clock);
  if (planted(Slip::kCommitsWait) == 0) clock.see(writer_of(warp, Stream::kFinishedWork), warp.tensor.time);
  if (ranks == 0) commit_to(mbarrier_at(this_block(), barrier), clock);
  for (unsigned rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1) != 0)
      commit_to(mbarrier_at(this_block(), in_block_of_rank(barrier, rank)), clock);
  }
  switch_warps();
}

bool finish_tensor_work(Cluster& cluster) {
  if (cluster.tensor_work.empty()) return false;
  cluster.tensor_work.front()();
  cluster.tensor_work.pop_front();
  return true;
}

}  // namespace foveal::model
