// What the model's other parts need of barriers.
#pragma once

#include "card/machine.h"

namespace foveal::model {

/// Barriers of a whole block or cluster stop counting on a warp that has exited.
void leave_barriers(Warp& warp);

/// `address` may lie in another block of `own`'s cluster.
MBarrier& mbarrier_at(Block& own, SharedAddress address);

/// Takes arrivals and landed bytes off what the barrier's phase lacks. Returns whether that completes it.
bool settle(MBarrier& barrier, int arrivals, int bytes);

}  // namespace foveal::model
