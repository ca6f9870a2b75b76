// Queries in two parts that overlap: the tail is added to the others' first panel, in shared memory.
#pragma once

#include "core/plan.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::tile {

/// The tails of `kWarpRows` of a tile's rows, held by a warp while those rows arrive.
template <DType kType, int kWarpRows>
class AddedTail {
 public:
  FOVEAL_DEVICE AddedTail(const core::AttentionProblem& problem, const core::Tile& tile, int first_row) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = core::lesser(tile.rows.begin + first_row + own_row(pass), tile.rows.end - 1);
      const core::QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
      if (row >= tile.rows.begin)
        ptx::load_global(chunks_[pass],
                         problem.q_tail.row(query.token, query.head) + own_chunk() * kChunkBytes);
    }
  }

  /// `first_line` is where the warp's first row lies.
  template <int kLines>
  FOVEAL_DEVICE void add_to(Swizzled<kLines> queries, int first_line) const {
    const uint32_t ones = ptx::pack<kType>(1, 1);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto add = [&](int i, uint32_t pair) {
        return ptx::multiply_add<kType>(chunks_[pass][i], ones, pair);
      };
      const SharedAddress address = queries.chunk(first_line + own_row(pass), own_chunk());
      const auto own = ptx::load_shared<uint4>(address);
      ptx::store_shared(address, uint4{add(0, own.x), add(1, own.y), add(2, own.z), add(3, own.w)});
    }
    __syncwarp();
  }

 private:
  static_assert(core::kTailWidth == kPanelColumns);
  static constexpr int kRowsAtOnce = kWarpSize / kLineChunks;
  static constexpr int kPasses = kWarpRows / kRowsAtOnce;

  static FOVEAL_DEVICE int own_row(int pass) { return pass * kRowsAtOnce + lane_index() / kLineChunks; }
  static FOVEAL_DEVICE int own_chunk() { return lane_index() % kLineChunks; }

  uint32_t chunks_[kPasses][4] = {};
};

}  // namespace foveal::cuda::tile
