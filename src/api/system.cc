#include "foveal/system.h"

#include <fstream>
#include <iterator>
#include <sstream>

#include "api/backend.h"
#include "api/device.h"
#include "cpu/backend.h"
#include "cuda/device.h"

namespace foveal {
namespace {

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

KernelInfo describe(const core::KernelInfo& info, const char* operation) {
  KernelInfo kernel{info.name, operation, info.supports, info.device, info.first_architecture, {}};
  if (info.last_architecture != core::kMaxInt) kernel.last_architecture = info.last_architecture;
  return kernel;
}

}  // namespace

const char* version() { return FOVEAL_VERSION; }

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{{Device{}, cpu_name(), cpu::instruction_set(), cpu::target().processors}};
  if constexpr (api::kWithCuda) {
    for (const cuda::Card& card : cuda::cards()) found.push_back(card.info);
  }
  return found;
}

std::vector<KernelInfo> kernels() {
  std::vector<KernelInfo> found;
  for (const auto* kernel : api::attention_kernels()) found.push_back(describe(kernel->info, "attention"));
  for (const auto* kernel : api::index_kernels()) found.push_back(describe(kernel->info, "indexer"));
  return found;
}

std::vector<std::string> cuda_architectures() {
  std::istringstream names(FOVEAL_CUDA_ARCHITECTURES);
  return {std::istream_iterator<std::string>(names), {}};
}

}  // namespace foveal
