// The environment variables. Each is read at every call on a GPU.
#pragma once

namespace foveal::api {

/// FOVEAL_CHECK=1: check lengths, offsets and tables on a GPU too.
bool checks_on_gpu();

/// FOVEAL_KERNELS=portable: leave out the kernels that need one architecture.
bool only_portable_kernels();

/// FOVEAL_MAX_SHARED_KB: the shared memory that a block may use, in bytes.
int shared_bytes_limit();

}  // namespace foveal::api
