// Runs the small kernels that test the model itself.
#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "card/control.h"
#include "cuda/ptx/common.cuh"

namespace foveal::cuda::checks {

inline constexpr int kSeeds = 40;
inline constexpr int kPoison = -1;
inline constexpr int kFinitePoison = 0x41414141;

template <class T = int>
class Memory {
 public:
  /// Unwritten.
  explicit Memory(size_t count) : count_(count) {
    cudaMalloc(reinterpret_cast<void**>(&data_), count * sizeof(T));
  }
  explicit Memory(const std::vector<T>& values) : Memory(values.size()) {
    cudaMemcpyAsync(data_, values.data(), count_ * sizeof(T), cudaMemcpyDefault, nullptr);
  }
  Memory(const Memory&) = delete;
  ~Memory() { cudaFree(data_); }

  T* data() const { return data_; }

  std::vector<T> values() const {
    std::vector<T> copy(count_);
    cudaMemcpyAsync(copy.data(), data_, count_ * sizeof(T), cudaMemcpyDefault, nullptr);
    return copy;
  }

 private:
  size_t count_;
  T* data_ = nullptr;
};

struct Shape {
  unsigned warps = 1;
  size_t shared_bytes = 16 * 1024;
  unsigned blocks = 1;
  unsigned cluster = 1;
  bool overlaps_previous = false;
};

/// Empty if the kernel ends well.
template <auto kKernel, class... Arguments>
std::string report_of(Shape shape, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {shape.cluster, 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = shape.overlaps_previous;
  const cudaLaunchConfig_t config{
      shape.blocks, shape.warps * kWarpSize, shape.shared_bytes, nullptr, attributes, 2};
  const cudaError_t status = cudaLaunchKernelEx(&config, kKernel, arguments...);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

/// What `run` returns under each of many seeds.
template <class Run>
auto over_seeds(const Run& run) {
  std::vector<decltype(run())> results;
  for (int seed = 0; seed < kSeeds; ++seed) {
    foveal_model_seed(seed);
    results.push_back(run());
  }
  return results;
}

}  // namespace foveal::cuda::checks
