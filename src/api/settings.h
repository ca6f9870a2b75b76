// The environment variables. Each is read at every call on a GPU.
#pragma once

#include "core/kernel.h"

namespace foveal::api {

/// FOVEAL_CHECK=1: check lengths, offsets and tables on a GPU too.
bool checks_on_gpu();

/// Each choice adds to the one before.
enum class KernelChoice {
  kPortable,  ///< The kernels that need no particular architecture.
  kAuto,      ///< Those for one architecture that have run on its cards.
  kNative,    ///< Those that have run only on the host model.
};

/// FOVEAL_KERNELS: portable, auto or native.
KernelChoice kernel_choice();
KernelChoice least_choice_for(const core::KernelInfo& kernel);

/// FOVEAL_MAX_SHARED_KB: the shared memory that a block may use, in bytes.
int shared_bytes_limit();

}  // namespace foveal::api
