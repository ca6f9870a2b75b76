// What tests can ask of the model. Python reaches these through ctypes.
#pragma once

#include <cstdint>

extern "C" {

/// The same seed and the same launches give the same schedule.
[[gnu::visibility("default")]] void foveal_model_seed(uint64_t seed);

/// From now on, that warp of every block makes a slip that planted.cc names; -1 is no warp. False if there is
/// no such slip.
[[gnu::visibility("default")]] bool foveal_model_plant(const char* slip, int warp, int bit);

/// The name of a kernel in this build, and how often it has run. Null past the last.
[[gnu::visibility("default")]] const char* foveal_model_kernel(int index, int* launches);
}
