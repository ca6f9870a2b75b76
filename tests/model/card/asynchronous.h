// Work that takes effect some time between its issue and the wait that covers it.
#pragma once

#include "card/machine.h"

namespace foveal::model {

/// These three return false if there was nothing to do.
bool land_copies(Warp& warp);
bool finish_product_group(Warp& warp);
/// One of the above, a transfer or some of tcgen05's work, by the dice.
bool land_something(Cluster& cluster);

/// A warpgroup's warps must have issued the same wgmma instructions.
void require_agreeing_warpgroups(const Block& block);

}  // namespace foveal::model
