// The warp that brings each job's queries.
#pragma once

#include "cuda/sm90/dense/pipeline.cuh"
#include "cuda/sm90/dense/row_copies.cuh"

namespace foveal::cuda::sm90::dense {

template <Shape kShape>
class QueryLoader {
 public:
  FOVEAL_DEVICE QueryLoader(const core::AttentionProblem& problem, Shared<kShape>& shared)
      : problem_(problem), shared_(shared) {}

  FOVEAL_DEVICE void run() const {
    shared_.for_each_job([&](const Job& job, auto position) {
      // A single buffer may be free only one step before it is needed again.
      if constexpr (kShape.stages.queries == 1) prefetch(job.tile);
      const typename Shared<kShape>::QueryPosition lap{position.count};
      const int rows = warp_uniform(job.tile.rows.size());
#pragma unroll 1
      for (int consumer = 0; consumer < kShape.consumers; ++consumer) {
        auto& barriers = shared_.query_barriers[consumer];
        barriers.free.wait_for_last_lap(lap, "queries free");
        const int first_row = consumer * kConsumerRows;
#pragma unroll 1
        for (int row = 0; row < kConsumerRows && first_row < rows; row += kWarpSize) {
          copy_32_rows<kShape.key_panels()>(shared_.queries[lap.stage()][consumer].tile(), row,
                                            source(job.tile, first_row + row + lane_index()), row_bytes());
        }
        arrive_after_copies(barriers.ready[lap]);
      }
    });
  }

 private:
  FOVEAL_DEVICE int row_bytes() const {
    return kShape.element_bytes * (problem_.key_dim - first_column<kShape>());
  }

  /// Null past the tile's end. `row` counts from its start.
  FOVEAL_DEVICE const uint8_t* source(const core::Tile& tile, int row) const {
    const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, tile.rows.begin + row);
    return row < tile.rows.size()
               ? problem_.q.row(query.token, query.head) + kShape.element_bytes * first_column<kShape>()
               : nullptr;
  }

  FOVEAL_DEVICE void prefetch(const core::Tile& tile) const {
#pragma unroll 1
    for (int first = 0; first < kShape.rows(); first += kWarpSize) {
      const uint8_t* const row = source(tile, first + lane_index());
#pragma unroll
      for (int byte = 0; byte < kShape.element_bytes * kShape.key_width; byte += tile::kLineBytes) {
        if (row != nullptr && byte < row_bytes()) ptx::prefetch_to_l2(row + byte);
      }
    }
  }

  const core::AttentionProblem& problem_;
  Shared<kShape>& shared_;
};

}  // namespace foveal::cuda::sm90::dense
