// `cp.async`. Each thread has a queue. A target is poisoned at the issue, and filled when the copy lands.
#include <cstring>

#include "card/asynchronous.h"
#include "card/barriers.h"
#include "card/global_memory.h"
#include "card/scheduler.h"
#include "card/shared_memory.h"

namespace foveal::model {
namespace {

void enqueue(const Copy& copy) {
  Thread& thread = this_thread();
  thread.copies.push_back(copy);
  thread.warp->copying_lanes |= thread.bit();
}

/// Lands the thread's copies up to the next end of a group or arrival, and that too.
void land_run(Thread& thread) {
  Warp& warp = *thread.warp;
  const Stamp stamp{static_cast<uint16_t>(warp.writer + 1), true, ++warp.copy_time};
  for (bool goes_on = true; goes_on && thread.landed_copies < thread.copies.size();) {
    const Copy& copy = thread.copies[thread.landed_copies++];
    goes_on = copy.kind == Copy::kBytes;
    if (copy.kind == Copy::kBytes) {
      const SharedPlace place{warp.block, copy.target};
      copy.source != nullptr ? std::memcpy(place.bytes(), copy.source, copy.bytes)
                             : std::memset(place.bytes(), 0, copy.bytes);
      place.stamp() = stamp;
    } else if (copy.kind == Copy::kEndOfGroup) {
      --thread.copy_groups;
    } else {
      MBarrier& barrier = mbarrier_at(*warp.block, copy.target);
      barrier.gathered.see(stamp.writer, stamp.time);
      settle(barrier, 1, 0);
    }
  }
  if (thread.landed_copies < thread.copies.size()) return;
  thread.copies.clear();
  thread.landed_copies = 0;
  warp.copying_lanes &= ~thread.bit();
}

}  // namespace

void copy_async(SharedAddress target, const void* source, int bytes, bool present) {
  const SharedPlace place = checked_place(this_block(), target, bytes, bytes, "cp.async");
  if (present) {
    check_global(source, bytes, Access::kRead);
    require_alignment(source, bytes);
  }
  place.start_copy(bytes);
  enqueue({Copy::kBytes, static_cast<uint8_t>(bytes), place.offset, present ? source : nullptr});
}

void commit_copies() {
  ++this_thread().copy_groups;
  enqueue({Copy::kEndOfGroup});
}

void wait_for_copies(int pending_groups) {
  Thread& thread = this_thread();
  while (thread.copy_groups > pending_groups) land_run(thread);
  Warp& warp = *thread.warp;
  warp.clock.see(warp.writer + 1, warp.copy_time);
}

void arrive_after_copies(SharedAddress barrier, bool counts) {
  mbarrier_at(this_block(), barrier).pending += counts ? 0 : 1;
  enqueue({Copy::kArrival, 0, barrier});
}

bool land_copies(Warp& warp) {
  if (warp.copying_lanes == 0 || warp.block->live_warps == 0) return false;
  for_each_lane(warp.copying_lanes, [&](int lane) { land_run(warp.threads[lane]); });
  return true;
}

}  // namespace foveal::model
