// The probes' kernels. They only run instructions and hand back what they left: the host judges it.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm100/operands.cuh"

namespace foveal::cuda::sm100::probing {

inline constexpr int kSumColumns = 128;
inline constexpr int kSteps = 2;

/// One block's operands.
struct alignas(16) Image {
  static constexpr SharedAddress kLeft = 0;
  static constexpr SharedAddress kRight = 16 * 1024;

  uint8_t bytes[32 * 1024];
};

struct Shared {
  Image image;
  uint64_t done;
  ptx::TensorAddress memory;
};

struct Recipe {
  uint64_t left[kSteps];  ///< Descriptors of places in the image.
  uint64_t right[kSteps];
  bool copies_left;  ///< To tensor memory.
  bool reads_fragments;
};

/// What one block's threads read: each has `kSumColumns` registers.
struct Registers {
  float of_thread[kLanes][kSumColumns];
};

template <ptx::TensorProduct kProduct>
inline constexpr int kBlocksOf = kProduct.form == ptx::ProductForm::kPair ? 2 : 1;

FOVEAL_DEVICE void sync_cluster() {
  ptx::fence_before_sync();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  ptx::fence_after_sync();
}

template <ptx::TensorProduct kProduct>
FOVEAL_DEVICE void issue_products(Shared& shared, const Recipe& recipe) {
  const uint64_t origin = (shared_address(&shared.image) & 0x3FFFF) >> 4;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const ptx::TensorAddress left = shared.memory + kSumColumns + 8 * step;
    if (recipe.copies_left) {
      ptx::copy_to_lanes<kBlocksOf<kProduct>>(left, origin + recipe.left[step]);
      ptx::tensor_mma_from_lanes<kProduct>(shared.memory, left, origin + recipe.right[step], step > 0);
    } else {
      ptx::tensor_mma<kProduct>(shared.memory, origin + recipe.left[step], origin + recipe.right[step],
                                step > 0);
    }
  }
  ptx::commit_tensor_work<kBlocksOf<kProduct>>(shared_address(&shared.done));
}

/// Cells that the product leaves alone read as -1. nvcc takes no struct as a kernel's template argument.
template <ptx::ProductForm kForm, DType kType, int kRows, int kColumns, ptx::Major kMajor>
__global__ void product_probe(const Image* images, const __grid_constant__ Recipe recipe, Registers* read) {
  constexpr ptx::TensorProduct kProduct{kForm, kType, kRows, kColumns, kMajor};
  constexpr int kBlocks = kBlocksOf<kProduct>;
  ptx::wait_for_previous_kernel();
  auto& shared = dynamic_shared<Shared>();
  for (unsigned i = threadIdx.x; i < sizeof(Image) / sizeof(uint4); i += kLanes)
    reinterpret_cast<uint4*>(&shared.image)[i] = reinterpret_cast<const uint4*>(&images[blockIdx.x])[i];
  ptx::fence_async_proxy();
  if (threadIdx.x == 0) ptx::mbarrier_init(shared_address(&shared.done), 1);
  sync_cluster();
  if (warp_index() == 0) {
    ptx::allocate_tensor_memory<kBlocks>(shared_address(&shared.memory), 2 * kSumColumns);
    ptx::stop_allocating<kBlocks>();
  }
  sync_cluster();
  const ptx::TensorAddress own = shared.memory + own_lanes();
  float cells[32];
#pragma unroll
  for (float& cell : cells) cell = -1;
  for (int first = 0; first < kSumColumns; first += 32) ptx::store_lanes(own + first, cells);
  ptx::wait_for_tensor_stores();
  sync_cluster();

  if (blockIdx.x == 0 && warp_index() == 0 && ptx::elect_one()) issue_products<kProduct>(shared, recipe);
  ptx::mbarrier_wait(shared_address(&shared.done), 0, "the probe's product");
  __syncwarp();
  ptx::fence_after_sync();
#pragma unroll 1
  for (int part = 0; part < kSumColumns / 32; ++part) {
    if (recipe.reads_fragments) {
      ptx::load_fragments(cells, own + (part % 2 * 16 << 16) + part / 2 * 64);
    } else {
      ptx::load_lanes(cells, own + 32 * part);
    }
    ptx::wait_for_tensor_loads();
#pragma unroll
    for (int i = 0; i < 32; ++i) read[blockIdx.x].of_thread[threadIdx.x][32 * part + i] = cells[i];
  }
  sync_cluster();
  if (warp_index() == 0) ptx::free_tensor_memory<kBlocks>(shared.memory, 2 * kSumColumns);
}

struct Gathers {
  static constexpr int kRows = 8;

  int4 rows[kRows / 4];
  int column;
  int line_bytes;
};

/// By one warp. Bytes that no gather writes stay 0xFF.
inline constexpr int kGatheredChunks = Gathers::kRows * 8;
static __global__ void gather_probe(const __grid_constant__ CUtensorMap map, Gathers gathers,
                                    uint4* gathered) {
  ptx::wait_for_previous_kernel();
  auto& shared = dynamic_shared<Shared>();
  auto* const chunks = reinterpret_cast<uint4*>(&shared.image);
  const SharedAddress done = shared_address(&shared.done);
  for (unsigned i = threadIdx.x; i < kGatheredChunks; i += kWarpSize) chunks[i] = {~0U, ~0U, ~0U, ~0U};
  if (threadIdx.x == 0) ptx::mbarrier_init(done, 1);
  ptx::fence_async_proxy();
  __syncwarp();
  if (ptx::elect_one()) {
    ptx::mbarrier_arrive_expect(done, Gathers::kRows * gathers.line_bytes);
    ptx::gather_rows(shared_address(chunks), map, done, gathers.column, gathers.rows[0]);
    ptx::gather_rows(shared_address(chunks) + 4 * gathers.line_bytes, map, done, gathers.column,
                     gathers.rows[1]);
  }
  ptx::mbarrier_wait(done, 0, "the probe's gathers");
  for (unsigned i = threadIdx.x; i < kGatheredChunks; i += kWarpSize) gathered[i] = chunks[i];
}

}  // namespace foveal::cuda::sm100::probing
