// Writes a warp's 16 rows of weighted sums, already multiplied by their factors, to the output or the
// partials.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::tile {

/// The shared memory that one warp's `store_rows` needs, aligned to 128 bytes.
inline constexpr int kStoreStagingBytes = kWarpRows * kLineBytes;

FOVEAL_DEVICE uint8_t* output_row(const core::AttentionProblem& problem, const core::Tile& tile, int row) {
  const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
  return problem.out.row(query.token, query.head);
}

template <int kCount>
FOVEAL_DEVICE void store_partial_rows(const core::Partials& partials, const core::Tile& tile, int first_row,
                                      int first_column, const float (&sums)[kCount]) {
  const int columns = partials.stride - first_column - fragment_column(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    if (row >= tile.rows.end) continue;
    float* const target =
        partials.row(tile.partial_row + (row - tile.rows.begin)) + first_column + fragment_column(0);
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      if (8 * (i / 4) < columns) *reinterpret_cast<float2*>(target + 8 * (i / 4)) = {sums[i], sums[i + 1]};
    }
  }
}

/// Sends `columns` of a staged panel to each row's `first_column`. Lane l has row l % 16's address, or null.
FOVEAL_DEVICE void send_panel(Swizzled<kWarpRows> panel, uint8_t* own_row, int first_column, int columns,
                              bool whole_chunks) {
  const auto target = [&](int row) {
    return reinterpret_cast<uint16_t*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), row));
  };
  if (whole_chunks) {
    const int chunk = lane_index() % kLineChunks;
#pragma unroll
    for (int first_row = 0; first_row < kWarpRows; first_row += kWarpSize / kLineChunks) {
      const int row = first_row + lane_index() / kLineChunks;
      const auto elements = ptx::load_shared<uint4>(panel.chunk(row, chunk));
      uint16_t* const start = target(row);
      if (start != nullptr && 8 * chunk < columns)
        __stwb(reinterpret_cast<uint4*>(start + first_column) + chunk, elements);
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < kWarpRows * kPanelColumns; first += kWarpSize) {
    const int row = first / kPanelColumns;
    const int column = first % kPanelColumns + lane_index();
    const auto element = ptx::load_shared<uint16_t>(panel.chunk(row, column / 8) + column % 8 * 2);
    uint16_t* const start = target(row);
    if (start != nullptr && column < columns) start[first_column + column] = element;
  }
}

/// A panel at a time passes through `staging`, so that each row's 128 bytes leave together.
template <DType kType, int kCount>
FOVEAL_DEVICE void store_output_rows(const core::AttentionProblem& problem, const core::Tile& tile,
                                     int first_row, int first_column, const float (&sums)[kCount],
                                     SharedAddress staging) {
  const Swizzled<kWarpRows> panel{staging};
  const int own_row = first_row + lane_index() % kWarpRows;
  uint8_t* const own_target = own_row < tile.rows.end ? output_row(problem, tile, own_row) : nullptr;
  const int columns = core::lesser(problem.value_dim - first_column, 2 * kCount);
  const bool whole_chunks =
      __all_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_target) % kChunkBytes == 0 && columns % 8 == 0);
#pragma unroll
  for (int first_step = 0; first_step < kCount / 8; first_step += 4) {
#pragma unroll
    for (int step = 0; step < 4 && first_step + step < kCount / 8; ++step) {
      uint32_t fragment[4];
      pack_fragment<kType>(fragment, sums, first_step + step);
#if __CUDA_ARCH__ >= 900
      ptx::store_matrices(panel.fragment(0, step), fragment);
#else
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::store_shared(panel.chunk(fragment_row(i % 2), 2 * step + i / 2) + 2 * fragment_column(0),
                          fragment[i]);
      }
#endif
    }
    __syncwarp();
    send_panel(panel, own_target, first_column + 16 * first_step, columns - 16 * first_step, whole_chunks);
    __syncwarp();
  }
}

/// `first_row` is the warp's first row, counted like `tile.rows`; `first_column` is a multiple of 8.
template <DType kType, int kCount>
FOVEAL_DEVICE void store_rows(const core::AttentionProblem& problem, const core::Partials& partials,
                              const core::Tile& tile, int first_row, int first_column,
                              const float (&sums)[kCount], SharedAddress staging) {
  if (tile.is_whole()) {
    store_output_rows<kType>(problem, tile, first_row, first_column, sums, staging);
  } else {
    store_partial_rows(partials, tile, first_row, first_column, sums);
  }
}

}  // namespace foveal::cuda::tile
