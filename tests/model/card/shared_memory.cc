#include "card/shared_memory.h"

#include "card/dice.h"
#include "card/planted.h"
#include "card/reports.h"

namespace foveal::model {
namespace {

constexpr uint32_t kOffsetMask = (1U << kRankShift) - 1;

}  // namespace

void poison_shared_memory(Block& block, size_t bytes) {
  block.shared_end = SharedWindow::kFirst + bytes;
  block.poison = dice.one_in(2) ? kPoison : kFinitePoison;
  const SharedPlace all{&block, 0};
  std::fill_n(all.bytes(), block.shared_end, block.poison);
  all.mark(block.shared_end, {});
}

SharedPlace checked_place(Block& own, SharedAddress address, size_t size, size_t alignment,
                          const char* what) {
  std::vector<Block>& blocks = own.cluster->blocks;
  const size_t rank = address >> kRankShift;
  if (rank >= blocks.size())
    fault("gives ", what, " the address ", address, ", which is in no shared memory");
  const SharedPlace place{&blocks[rank], address & kOffsetMask};
  if (place.offset < SharedWindow::kFirst || place.offset + size > own.shared_end) {
    fault("reaches outside shared memory with ", what, ": ", size, " bytes at byte ", place.byte(), " of ",
          own.shared_end - SharedWindow::kFirst);
  }
  if ((place.offset & (alignment - 1)) != 0)
    fault("gives ", what, " byte ", place.byte(), " of shared memory, which is no multiple of ", alignment);
  if (place.block != &own && place.block->live_warps == 0)
    fault("reaches with ", what, " into the block of rank ", rank, ", which has exited");
  return place;
}

void* dynamic_shared_memory() { return this_block().shared->bytes.data() + SharedWindow::kFirst; }

// The compiler may hoist these two out of the test that guards their use, so they report nothing.
SharedAddress to_shared(const void* pointer) { return find_shared(pointer).value_or(~0U); }

void* to_generic(SharedAddress address) {
  std::vector<Block>& blocks = this_cluster().blocks;
  const size_t rank = address >> kRankShift;
  return rank < blocks.size() ? SharedPlace{&blocks[rank], address & kOffsetMask}.bytes() : nullptr;
}

SharedAddress in_block_of_rank(SharedAddress address, unsigned rank) {
  require_hopper("mapa");
  if (rank >= cluster_size()) fault("names rank ", rank, " in a cluster of ", cluster_size());
  return rank << kRankShift | (address & kOffsetMask);
}

void fence_async_proxy() {
  require_hopper("fence.proxy.async");
  if (planted(Slip::kProxyFence) != 0) return;
  Warp& warp = this_warp();
  // The lanes share a clock, and the first may have passed later barriers by the time that the others fence.
  const uint32_t own = this_thread().bit();
  if (warp.fenced_lanes == 0 || (warp.fenced_lanes & own) != 0) {
    warp.clock.fence();
    warp.fenced_lanes = 0;
  }
  warp.fenced_lanes |= own;
  warp.clock.fence(warp.writer);
  warp.clock.fence(warp.writer + 1);
  warp.clock.tick(warp.writer);
}

}  // namespace foveal::model
