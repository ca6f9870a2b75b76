#include "card/transfer.h"

#include <cstring>

#include "card/barriers.h"
#include "card/reports.h"

namespace foveal::model {

void start_transfer(Block& target, SharedAddress barrier_address, int bytes, Proxy proxy,
                    std::function<void(Stamp)> land) {
  MBarrier& barrier = mbarrier_at(this_block(), barrier_address);
  if (barrier.block != &target) fault("names a target and an mbarrier in different blocks");
  ++target.arriving_transfers;
  this_cluster().transfers.emplace_back([bytes, proxy, land = std::move(land), &issuer = this_warp(),
                                         &barrier] {
    const Stamp stamp{static_cast<uint16_t>(issuer.writer + 1), proxy == Proxy::kGeneric, ++issuer.copy_time};
    land(stamp);
    --barrier.block->arriving_transfers;
    barrier.gathered.see(stamp.writer, stamp.time);
    settle(barrier, 0, bytes);
  });
}

void store_async(SharedAddress target, uint4 value, SharedAddress barrier) {
  require_hopper("st.async");
  const SharedPlace place = checked_place(this_block(), target, sizeof(value), sizeof(value), "st.async");
  place.start_copy(sizeof(value));
  start_transfer(*place.block, barrier, sizeof(value), Proxy::kGeneric, [place, value](Stamp stamp) {
    std::memcpy(place.bytes(), &value, sizeof(value));
    place.stamp() = stamp;
  });
}

}  // namespace foveal::model
