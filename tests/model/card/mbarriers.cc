// Barriers in shared memory. Their eight bytes hold a key to the state, so overwriting one is noticed.
#include <cstring>

#include "card/barriers.h"
#include "card/reports.h"
#include "card/scheduler.h"
#include "card/shared_memory.h"

namespace foveal::model {
namespace {

constexpr uint64_t kFirstKey = 0x4241'5252'0000'0000;
constexpr int kMostCount = (1 << 20) - 1;

SharedPlace place_of(Block& own, SharedAddress address) {
  return checked_place(own, address, sizeof(uint64_t), sizeof(uint64_t), "an mbarrier");
}

/// Lets the warp see what the barrier has released, if the phase of this parity is complete.
bool try_to_pass(const MBarrier& barrier, uint32_t parity) {
  if (barrier.phase % 2 == parity) return false;
  this_warp().clock.join(barrier.released);
  return true;
}

MBarrier& own_mbarrier(SharedAddress address, uint32_t parity) {
  MBarrier& barrier = mbarrier_at(this_block(), address);
  if (barrier.block != &this_block()) fault("waits for an mbarrier of another block");
  if (parity > 1) fault("waits for parity ", parity);
  return barrier;
}

}  // namespace

MBarrier& mbarrier_at(Block& own, SharedAddress address) {
  const SharedPlace place = place_of(own, address);
  uint64_t key = 0;
  std::memcpy(&key, place.bytes(), sizeof(key));
  if (key - kFirstKey >= place.block->mbarriers.size())
    fault("uses an mbarrier at byte ", place.byte(), " that is not initialised, or was overwritten");
  return place.block->mbarriers[key - kFirstKey];
}

bool settle(MBarrier& barrier, int arrivals, int bytes) {
  if (arrivals > barrier.pending) {
    fault("finds ", arrivals, " arrivals at the mbarrier at byte ", barrier.address - SharedWindow::kFirst,
          ", whose phase lacks only ", barrier.pending);
  }
  barrier.pending -= arrivals;
  barrier.bytes -= bytes;
  if (barrier.pending != 0 || barrier.bytes != 0) return false;
  ++barrier.phase;
  barrier.pending = barrier.count;
  barrier.released = barrier.gathered;
  for (Thread* waiter : barrier.waiters) wake(*waiter);
  barrier.waiters.clear();
  note_progress();
  return true;
}

void init_mbarrier(SharedAddress address, int count) {
  require_hopper("mbarrier instructions");
  if (count < 1 || count > kMostCount) fault("gives an mbarrier a count of ", count);
  Block& block = this_block();
  const SharedPlace place = place_of(block, address);
  const uint64_t key = kFirstKey + block.mbarriers.size();
  std::memcpy(place.bytes(), &key, sizeof(key));
  const Clock clock(block.cluster->writers);
  block.mbarriers.push_back({&block, place.offset, count, count, 0, 0, clock, clock, {}});
}

void arrive_at_mbarrier(SharedAddress address, int times, int expected_bytes) {
  MBarrier& barrier = mbarrier_at(this_block(), address);
  this_warp().release_to(barrier.gathered);
  if (settle(barrier, times, -expected_bytes)) switch_warps();
}

bool test_mbarrier(SharedAddress address, uint32_t parity) {
  if (try_to_pass(own_mbarrier(address, parity), parity)) return true;
  pause();
  return false;
}

void wait_for_mbarrier(SharedAddress address, uint32_t parity, const char* name) {
  MBarrier& barrier = own_mbarrier(address, parity);
  Thread& thread = this_thread();
  thread.awaited = &barrier;
  thread.awaited_name = name;
  // As on the card, a thread that sleeps through two phases has missed its own.
  while (!try_to_pass(barrier, parity)) {
    barrier.waiters.push_back(&thread);
    sleep_until_woken();
  }
}

}  // namespace foveal::model
