// What this build holds and what this machine offers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "foveal/types.h"

namespace foveal {

struct DeviceInfo {
  Device device;
  std::string name;
  std::string architecture;       ///< Such as "AVX2" or "sm_90".
  int processors = 0;             ///< Threads or multiprocessors.
  int shared_bytes = 0;           ///< That one block may use; 0 for the CPU.
  std::int64_t memory_bytes = 0;  ///< 0 for the CPU.
};

struct KernelInfo {
  std::string name;
  std::string operation;  ///< "attention" or "indexer".
  std::string supports;
  DeviceKind device = DeviceKind::kCpu;
  int first_architecture = 0;            ///< 90 for compute capability 9.0; 0 for the CPU.
  std::optional<int> last_architecture;  ///< None if later cards run it too.
};

const char* version();

/// The CPU, then each GPU. Without a driver there is no GPU.
std::vector<DeviceInfo> devices();

/// The kernels in this build, in the order in which a call tries them.
std::vector<KernelInfo> kernels();

/// The GPU code in this build, such as "sm_90a".
std::vector<std::string> cuda_architectures();

}  // namespace foveal
