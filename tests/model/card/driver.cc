// The CUDA driver: each thread's stack of contexts, and the table of entry points.
#include <cuda.h>
#include <cuda_runtime.h>

#include <map>
#include <string_view>
#include <vector>

namespace {

thread_local std::vector<CUdevice> contexts;

}  // namespace

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = new CUctx_st{device};
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_VALUE;
  *device = contexts.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context->device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  contexts.pop_back();
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDevice(int* index) {
  *index = contexts.empty() ? 0 : contexts.back();
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t) {
#define FOVEAL_ENTRY(entry) \
  { #entry, reinterpret_cast < void*>(entry) }
  static const std::map<std::string_view, void*> entries{
      FOVEAL_ENTRY(cuDeviceGet),     FOVEAL_ENTRY(cuDevicePrimaryCtxRetain),
      FOVEAL_ENTRY(cuCtxGetDevice),  FOVEAL_ENTRY(cuCtxPushCurrent),
      FOVEAL_ENTRY(cuCtxPopCurrent), FOVEAL_ENTRY(cuTensorMapEncodeTiled)};
#undef FOVEAL_ENTRY
  *function = entries.at(name);
  return cudaSuccess;
}
