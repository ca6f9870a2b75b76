// `cudaSetDevice` would replace a context of the caller's own, and setting the earlier device back would make
// a context there. So the driver's stack of contexts is used, which the runtime follows.
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <string>

#include "cuda/device.h"
#include "cuda/launch.cuh"

namespace foveal::cuda {
namespace {

template <class Function>
Function entry_point(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function>(function);
}

struct Driver {
  PFN_cuCtxGetDevice_v2000 context_device = entry_point<PFN_cuCtxGetDevice_v2000>("cuCtxGetDevice");
  PFN_cuDeviceGet_v2000 device = entry_point<PFN_cuDeviceGet_v2000>("cuDeviceGet");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_primary =
      entry_point<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain");
  PFN_cuCtxPushCurrent_v4000 push = entry_point<PFN_cuCtxPushCurrent_v4000>("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop = entry_point<PFN_cuCtxPopCurrent_v4000>("cuCtxPopCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// The driver numbers its errors as the runtime does.
void check_driver(CUresult status, const char* action) { check(static_cast<cudaError_t>(status), action); }

CUcontext primary_context(CUdevice device) {
  static std::mutex mutex;
  static std::map<CUdevice, CUcontext> contexts;
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) check_driver(driver().retain_primary(&context, device), "cuDevicePrimaryCtxRetain");
  return context;
}

}  // namespace

bool enter_device(int index) {
  CUdevice wanted = 0;
  check_driver(driver().device(&wanted, index), "cuDeviceGet");
  CUdevice current = 0;
  if (driver().context_device(&current) == CUDA_SUCCESS && current == wanted) return false;
  check_driver(driver().push(primary_context(wanted)), "cuCtxPushCurrent");
  return true;
}

void leave_device() noexcept {
  CUcontext left = nullptr;
  driver().pop(&left);
}

}  // namespace foveal::cuda
