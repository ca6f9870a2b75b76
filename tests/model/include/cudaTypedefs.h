#pragma once

#include <cuda.h>

using PFN_cuDeviceGet_v2000 = decltype(&cuDeviceGet);
using PFN_cuDevicePrimaryCtxRetain_v7000 = decltype(&cuDevicePrimaryCtxRetain);
using PFN_cuCtxGetDevice_v2000 = decltype(&cuCtxGetDevice);
using PFN_cuCtxPushCurrent_v4000 = decltype(&cuCtxPushCurrent);
using PFN_cuCtxPopCurrent_v4000 = decltype(&cuCtxPopCurrent);
using PFN_cuTensorMapEncodeTiled_v12000 = decltype(&cuTensorMapEncodeTiled);
