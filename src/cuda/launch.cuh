// Launching a kernel: errors become exceptions, and a kernel may start while its predecessor drains.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <string>

#include "core/kernel.h"
#include "foveal/error.h"

namespace foveal::cuda {

/// Throws `DeviceError`, and clears the error so that the next call works.
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline constexpr unsigned kPortableClusterBlocks = 8;

struct LaunchShape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  dim3 cluster_blocks{};  ///< From Hopper on; above 8 in all, not every card has room for one.
};

/// Lets `kernel` use all shared memory. Returns whether its code can wait for a predecessor.
inline bool prepare_kernel(const void* kernel, int device) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  int limit = 0;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading a device limit");
  limit -= static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "reserving shared memory");
  return attributes.ptxVersion >= 90;
}

/// The kernel must call `ptx::wait_for_previous_kernel` before `ptx::allow_next_kernel`, and before it
/// touches global memory. Only what its predecessor has itself waited for may be read earlier.
template <auto kKernel, class... Arguments>
void launch(const LaunchShape& shape, const core::Target& target, const Arguments&... arguments) {
  enum State : char { kUnprepared, kSerial, kOverlapping };
  constexpr int kRememberedDevices = 64;
  static std::atomic<State> states[kRememberedDevices];

  const int device = target.device.index;
  State state = device < kRememberedDevices ? states[device].load() : kUnprepared;
  if (state == kUnprepared) {
    state = prepare_kernel(reinterpret_cast<const void*>(kKernel), device) ? kOverlapping : kSerial;
    if (device < kRememberedDevices) states[device] = state;
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.blocks,       dim3(shape.threads),
                            shape.shared_bytes, static_cast<cudaStream_t>(target.stream),
                            attributes,         0};
  if (state == kOverlapping) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  const dim3 cluster = shape.cluster_blocks;
  if (cluster.x * cluster.y > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {cluster.x, cluster.y, 1};
  }
  if (cluster.x * cluster.y > kPortableClusterBlocks) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel),
                               cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing a large cluster");
  }
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace foveal::cuda
