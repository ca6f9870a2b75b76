// The part of the CUDA runtime that Foveal uses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "card/instructions.h"

/// `cudaGetErrorString` has the model's report. Unlike the card's faults, it spoils no later call.
enum cudaError_t { cudaSuccess, cudaErrorNoDevice, cudaErrorUnknown };
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

// Devices.

#define CUDART_VERSION 13000
inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

struct cudaDeviceProp {
  const char* name;
  int major;
  int minor;
  int multiProcessorCount;
  size_t sharedMemPerBlockOptin;
  size_t totalGlobalMem;
};
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum { cudaEnableDefault };

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* index);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             uint64_t flags);
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

// Streams and events.

using cudaStream_t = struct CUstream_st*;
struct CUevent_st {
  double milliseconds;
};
using cudaEvent_t = CUevent_st*;
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };

inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st{};
  return cudaSuccess;
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  *milliseconds = static_cast<float>(stop->milliseconds - start->milliseconds);
  return cudaSuccess;
}

// Memory. Pools keep nothing, so that all memory starts as poison.

using cudaMemPool_t = struct CUmemPoolHandle_st*;
enum { cudaMemAllocationTypePinned, cudaMemLocationTypeDevice, cudaMemPoolAttrReleaseThreshold };
enum cudaMemcpyKind { cudaMemcpyDefault };
struct cudaMemPoolProps {
  int allocType;
  struct {
    int type;
    int id;
  } location;
};

cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
inline cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps*) { return cudaSuccess; }
inline cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) { return cudaSuccess; }
inline cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return cudaFree(memory); }

// Kernels.

struct cudaFuncAttributes {
  size_t sharedSizeBytes;
  int ptxVersion;
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed
};
enum cudaLaunchAttributeID {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int programmaticStreamSerializationAllowed;
    uint3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 grid;  // `gridDim` and `blockDim` are macros here.
  dim3 block;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function);
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int bytes);

namespace foveal::model {

/// Calls a kernel with the arguments that `closure` holds.
struct Call {
  void (*run)(const void* closure);
  const void* closure;
  size_t bytes;
};

Kernel& register_kernel(const char* signature);
cudaError_t launch(Kernel& kernel, const void* function, const cudaLaunchConfig_t& config, const Call& call);

template <auto kKernel>
const char* signature_of() {
  return __PRETTY_FUNCTION__;
}

/// Made as the module loads, so the model also knows the kernels that never run.
template <auto kKernel>
inline Kernel& registered = register_kernel(signature_of<kKernel>());

template <auto kKernel, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, const Arguments&... arguments) {
  const auto call = [=] { kKernel(arguments...); };
  const auto run = [](const void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  return launch(registered<kKernel>, reinterpret_cast<const void*>(kKernel), *config,
                {run, &call, sizeof(call)});
}

}  // namespace foveal::model

#define cudaLaunchKernelEx(config, kernel, ...) \
  ::foveal::model::launch<kernel>(config __VA_OPT__(, ) __VA_ARGS__)
