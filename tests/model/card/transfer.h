// Bytes on their way to a block's shared memory, counted by an mbarrier there: by the copy engine or
// `st.async`.
#pragma once

#include <functional>

#include "card/shared_memory.h"

namespace foveal::model {

enum class Proxy { kGeneric, kAsync };

/// At a seeded moment, `land` must write the bytes and give them its argument as their stamp.
void start_transfer(Block& target, SharedAddress barrier, int bytes, Proxy proxy,
                    std::function<void(Stamp)> land);

}  // namespace foveal::model
