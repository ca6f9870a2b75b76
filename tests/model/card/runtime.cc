// The CUDA runtime. Every call does its work before it returns, so streams and events have nothing to order.
#include <cuda_runtime.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "card/control.h"
#include "card/dice.h"
#include "card/global_memory.h"
#include "card/grid.h"
#include "card/reports.h"

namespace foveal::model {
namespace {

constexpr size_t kDefaultSharedBytes = 48 * 1024;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kMostClusterBlocks = 16;
constexpr unsigned kMostOuterBlocks = 65535;

/// Among the module's constants, which kernels may read.
alignas(64) uint8_t arguments[32764];

std::mutex machine;
std::map<std::pair<const void*, int>, size_t> shared_limits;  // By kernel and device.
uint32_t launches = 0;
thread_local std::string last_report;

std::deque<Kernel>& kernels() {
  static std::deque<Kernel> all;
  return all;
}

cudaError_t fail(std::string report) {
  last_report = std::move(report);
  return cudaErrorUnknown;
}

int current_device() {
  int index = 0;
  cudaGetDevice(&index);
  return index;
}

int processors_of(int index) {
  const char* const setting = std::getenv("FOVEAL_MODEL_PROCESSORS");
  return setting != nullptr ? std::max(std::stoi(setting), 1) : kCards[index].processors;
}

/// Null if the card would take the launch.
const char* refusal(const Launch& launch, const void* function) {
  const auto [grid, block, cluster] = std::tuple(launch.grid, launch.block, launch.cluster);
  const unsigned threads = block.x * block.y * block.z;
  const unsigned cluster_blocks = cluster.x * cluster.y * cluster.z;
  const auto limit = shared_limits.find({function, launch.device});
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || std::max(grid.y, grid.z) > kMostOuterBlocks)
    return "the grid is empty or too large";
  if (threads == 0 || threads > kMostThreads) return "a block has no threads or too many";
  if (launch.shared_bytes > (limit != shared_limits.end() ? limit->second : kDefaultSharedBytes))
    return "it asks for more shared memory than it may have";
  if (cluster_blocks == 0 ||
      cluster_blocks > (kCards[launch.device].architecture < 90 ? 1 : kMostClusterBlocks))
    return "the card has no such clusters";
  if (grid.x % cluster.x != 0 || grid.y % cluster.y != 0 || grid.z % cluster.z != 0)
    return "the grid is no multiple of the cluster";
  return nullptr;
}

}  // namespace

Kernel& register_kernel(const char* signature) {
  // "... [with auto kKernel = NAME]"
  std::string name = std::strstr(signature, "= ") + 2;
  name.pop_back();
  for (const std::string_view noise : {"foveal::cuda::", "foveal::", "{anonymous}::", "<unnamed>::"}) {
    for (size_t at = 0; (at = name.find(noise, at)) != std::string::npos;) name.erase(at, noise.size());
  }
  return kernels().emplace_back(Kernel{strdup(name.c_str())});
}

cudaError_t launch(Kernel& kernel, const void* function, const cudaLaunchConfig_t& config, const Call& call) {
  const std::lock_guard lock(machine);
  if (call.bytes > sizeof(arguments)) return fail(text(kernel.name, ": its arguments are too large"));
  std::memcpy(arguments, call.closure, call.bytes);
  Launch launch{[&] { call.run(arguments); },
                current_device(),
                config.grid,
                config.block,
                {},
                config.dynamicSmemBytes,
                false,
                ++launches};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      launch.cluster = {attribute.val.clusterDim.x, attribute.val.clusterDim.y, attribute.val.clusterDim.z};
    } else {
      launch.overlaps_previous = attribute.val.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (const char* const reason = refusal(launch, function)) return fail(text(kernel.name, ": ", reason));
  ++kernel.launches;
  const std::optional<std::string> report = run_grid(launch, processors_of(launch.device));
  return report ? fail(text(kernel.name, ": ", *report)) : cudaSuccess;
}

}  // namespace foveal::model

namespace model = foveal::model;

void foveal_model_seed(uint64_t seed) {
  const std::lock_guard lock(model::machine);
  model::dice.seed(seed);
}

const char* foveal_model_kernel(int index, int* launches) {
  if (index >= std::ssize(model::kernels())) return nullptr;
  *launches = model::kernels()[index].launches;
  return model::kernels()[index].name;
}

const char* cudaGetErrorString(cudaError_t) { return model::last_report.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = model::kCards.size();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  const model::Card& card = model::kCards.at(index);
  *properties = {card.name,
                 card.architecture / 10,
                 card.architecture % 10,
                 model::processors_of(index),
                 static_cast<size_t>(card.shared_bytes),
                 size_t{1} << 30};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int index) {
  *value = model::kCards.at(index).shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {0, model::kCards[model::current_device()].architecture < 90 ? 80 : 90};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  const std::lock_guard lock(model::machine);
  if (bytes > model::kCards[model::current_device()].shared_bytes)
    return model::fail("the card has less shared memory");
  model::shared_limits[{function, model::current_device()}] = bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const std::lock_guard lock(model::machine);
  *memory = model::allocate(model::current_device(), bytes);
  return *memory != nullptr ? cudaSuccess : model::fail("out of memory");
}

cudaError_t cudaFree(void* memory) {
  const std::lock_guard lock(model::machine);
  return memory == nullptr || model::release(memory) ? cudaSuccess
                                                     : model::fail("no allocation starts there");
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  event->milliseconds =
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  return cudaSuccess;
}
