// A warp's share of the FP8 latent kernel's output: 64 columns of all rows.
//
// An e4m3 product needs its keys side by side, which values in shared memory are not. So it is transposed:
// the values are the left operand, which comes from registers, and the weights the right.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/latent_fp8/pipeline.cuh"
#include "cuda/tile/e4m3_operands.cuh"
#include "cuda/tile/e4m3_results.cuh"
#include "cuda/tile/row_store.cuh"

namespace foveal::cuda::sm90::latent_fp8 {

class ColumnSums {
 public:
  /// The block's weights must be ready.
  FOVEAL_DEVICE void add(Position position) {
    const Buffer buffer = shared().keys(position);
    const unsigned thread = fresh_thread_index();
    const SharedAddress values =
        buffer.head.chunk(thread % kWarpSize, first_column(thread) / tile::kChunkBytes);
    const float4* const factors = shared().weighings[position.stage()].rescale + thread % 4;
    const float4 rescale[kRows / 16] = {factors[0], factors[4], factors[8], factors[12]};
    Columns columns[kParts];
    Part parts[2];
    load(columns[0], values);
    issue(parts[0], columns[0], buffer, false);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const bool has_next = part + 1 < kParts;
      if (has_next) load(columns[part + 1], values ^ (part + 1) * tile::kChunkBytes);
      ptx::wgmma_wait<0>();
      ptx::pin(parts[part % 2]);
      if (has_next) issue(parts[(part + 1) % 2], columns[part + 1], buffer, part + 1 >= 2);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const float4& own = rescale[i / 8];
        const float factor = i / 4 % 2 == 0 ? (i % 2 == 0 ? own.x : own.y) : (i % 2 == 0 ? own.z : own.w);
        sums_[part][i] = fmaf(sums_[part][i], factor, parts[part % 2][i]);
      }
      ptx::pin(sums_[part]);
    }
  }

  /// Lane i has the factors of rows i and 32 + i. Returns whether this lane has a result that needs repair.
  FOVEAL_DEVICE bool store_results(const core::AttentionProblem& problem, const core::Tile& tile,
                                   const float (&factors)[2]) {
    uint8_t* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows[i] = tile::output_row(problem, tile, tile.rows.begin + i * kWarpSize + lane_index());
    const int size = tile.rows.size();
    for_each_own_row([&](int own, int row) {
      const float factor = __shfl_sync(kAllLanes, factors[own / 8], row);
#pragma unroll
      for (Part& part : sums_) {
        part[Layout::index(0, own)] *= factor;
        part[Layout::index(1, own)] *= factor;
      }
    });
    uint32_t pairs[kOwnRows][kParts];
    bool needs_repair;
    tile::visit_result_type(problem, [&]<DType kType>() {
      tile::ResultWatch<kType> watch;
      for_each_own_row([&](int own, int /*row*/) {
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          pairs[own][part] =
              watch(ptx::pack<kType>(sums_[part][Layout::index(0, own)], sums_[part][Layout::index(1, own)]));
      });
      needs_repair = watch.needs_repair();
    });
    const int column = own_column();
    for_each_own_row([&](int own, int row) {
      auto* const target =
          ptx::opaque(reinterpret_cast<uint32_t*>(from_lane(rows[own / 8], row) + 2 * column));
      if (row >= size) return;
#pragma unroll
      for (int part = 0; part < kParts; ++part) __stcs(target + kPartColumns / 2 * part, pairs[own][part]);
    });
    return needs_repair;
  }

  FOVEAL_DEVICE void store_partials(const core::Partials& partials, const core::Tile& tile) const {
    const int size = tile.rows.size();
    float* const first = ptx::opaque(partials.row(tile.partial_row + Layout::key(0)) + own_column());
    for_each_own_row([&](int own, int row) {
      if (row >= size) return;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        *reinterpret_cast<float2*>(first + (own / 2 * 8 + own % 2) * kValueDim + kPartColumns * part) = {
            sums_[part][Layout::index(0, own)], sums_[part][Layout::index(1, own)]};
      }
    });
  }

 private:
  static constexpr int kPartColumns = tile::kWarpRows;
  static constexpr int kParts = kValueDim / kConsumerWarps / kPartColumns;
  static constexpr int kSteps = kKeys / tile::kE4m3StepKeys;
  static constexpr int kOwnRows = kRows / 4;
  /// One product's sums. The layout's keys are the output's rows, and its two rows are neighbouring columns.
  using Part = float[2 * kOwnRows];
  using Columns = uint32_t[kSteps][4];
  using Layout = tile::QuadLayout;

  static FOVEAL_DEVICE int first_column(unsigned thread) {
    return static_cast<int>((thread - kWarpgroupSize) / kWarpSize) * kParts * kPartColumns;
  }
  static FOVEAL_DEVICE int own_column() {
    return first_column(fresh_thread_index()) + 2 * tile::fragment_row(0);
  }

  /// Calls `visit(its number among this lane's, row)`.
  template <class Visitor>
  static FOVEAL_DEVICE void for_each_own_row(const Visitor& visit) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) visit(own, Layout::key(own));
  }

  static FOVEAL_DEVICE void load(Columns& columns, SharedAddress values) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t loaded[4];
      ptx::load_matrices<true>(loaded, values + step * tile::kE4m3StepKeys * tile::kLineBytes);
      tile::sort_e4m3_columns(columns[step], loaded);
    }
  }

  static FOVEAL_DEVICE void issue(Part& part, const Columns& columns, Buffer buffer, bool is_reused) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::wgmma_from_registers<Head::kType>(part, columns[step], buffer.tail_step(step),
                                             step > 0 || (is_reused && tile::in_same_registers()));
    ptx::wgmma_commit();
  }

  Part sums_[kParts] = {};
};

}  // namespace foveal::cuda::sm90::latent_fp8
