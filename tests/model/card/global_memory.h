// Device memory: host memory whose bounds the model knows.
#pragma once

#include <cstddef>

namespace foveal::model {

enum class Access { kRead, kWrite };

/// Poisoned, and aligned to 256 bytes. Null if the host has no room.
void* allocate(int device, size_t bytes);
/// False unless `allocate` gave this pointer.
bool release(void* memory);

/// Reports an access of the running thread that leaves its card's allocations, or that may overtake the
/// previous kernel.
void check_global(const void* address, size_t size, Access access);

}  // namespace foveal::model
