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

void copy_to_block(SharedAddress target, SharedAddress source, int bytes, SharedAddress barrier) {
  constexpr const char* kName = "a copy between blocks";
  require_hopper(kName);
  if (bytes % kChunkBytes != 0) fault("gives ", kName, " a size that is no multiple of 16");
  const SharedPlace from = checked_place(this_block(), source, bytes, kChunkBytes, kName);
  const SharedPlace to = checked_place(this_block(), target, bytes, kChunkBytes, kName);
  if (from.block != &this_block()) fault("starts ", kName, " in another block");
  const auto& clock = this_warp().clock;
  for (int byte = 0; byte < bytes; byte += kChunkBytes) {
    const SharedPlace chunk{from.block, from.offset + byte};
    const bool is_released = clock.has_seen(chunk.stamp());
    if (!is_released || (chunk.stamp().needs_fence && !clock.has_fenced(chunk.stamp()))) {
      fault("has ", kName, " read byte ", chunk.byte(), " after a write, with no ",
            is_released ? "fence.proxy.async" : "barrier", " between");
    }
  }
  to.start_copy(bytes);
  start_transfer(*to.block, barrier, bytes, Proxy::kAsync, [from, to, bytes](Stamp stamp) {
    std::memcpy(to.bytes(), from.bytes(), bytes);
    to.mark(bytes, stamp);
  });
}

}  // namespace foveal::model
