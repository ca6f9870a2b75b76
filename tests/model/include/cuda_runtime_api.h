// What few files need of the runtime.
#pragma once

#include <cuda_runtime.h>

/// The model's multiprocessors form one group, and each holds one block. The cluster is the first attribute.
inline cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*, const cudaLaunchConfig_t* config) {
  int device = 0;
  cudaDeviceProp properties{};
  cudaGetDevice(&device);
  cudaGetDeviceProperties(&properties, device);
  *count = properties.multiProcessorCount / static_cast<int>(config->attrs[0].val.clusterDim.x);
  return cudaSuccess;
}
