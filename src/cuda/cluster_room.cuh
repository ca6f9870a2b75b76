// How many clusters a card runs at once. A cluster's blocks share one group of multiprocessors, and the
// groups' sizes differ from card to card, even of one model.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <mutex>
#include <vector>

#include "cuda/device.h"
#include "cuda/launch.cuh"

namespace foveal::cuda {

inline constexpr int kMostClusterBlocks = 16;

/// By the blocks in a cluster; 0 where the card has no room for one.
using ClusterRoom = std::array<int, kMostClusterBlocks + 1>;

/// Each card is asked once.
template <auto kKernel>
const ClusterRoom& cluster_room(int threads, size_t shared_bytes, const core::Target& target) {
  struct Answer {
    std::once_flag is_given;
    ClusterRoom room{};
  };
  static std::vector<Answer> answers(cards().size());
  Answer& answer = answers[target.device.index];
  std::call_once(answer.is_given, [&] {
    const void* const kernel = reinterpret_cast<const void*>(kKernel);
    prepare_kernel(kernel, target.device.index);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing a large cluster");
    for (unsigned blocks = 1; blocks <= kMostClusterBlocks; ++blocks) {
      cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {blocks, 1, 1};
      const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes, nullptr, &cluster, 1};
      if (cudaOccupancyMaxActiveClusters(&answer.room[blocks], kernel, &config) == cudaSuccess) continue;
      cudaGetLastError();
      answer.room[blocks] = 0;
    }
  });
  return answer.room;
}

}  // namespace foveal::cuda
