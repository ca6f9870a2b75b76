// The few-rows kernels' two products: K Q' for a block's scores, and V' P' for the weighted sums.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/few_rows_pipeline.cuh"
#include "cuda/tile/dequantize.cuh"

namespace foveal::cuda::sm90::few_rows {

/// Of 16-bit rows, which wgmma reads where they lie.
template <class S>
class ElementProducts {
 public:
  /// In each panel of the values, a lane sums this column and the one `kColumnStep` on.
  static FOVEAL_DEVICE int own_column() { return Layout<S>::key(0); }
  static constexpr int kColumnStep = 8;

  static FOVEAL_DEVICE void multiply_keys(typename S::Scores& scores, typename Shared<S>::Position block,
                                          typename S::Queries queries) {
    const auto keys = shared<S>().keys(block);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::Keys::kColumnSteps; ++step)
      ptx::wgmma<S::kType>(scores, keys.column_step(step), queries.column_step(step), step > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    ptx::pin(scores);
  }

  static FOVEAL_DEVICE void multiply_values(typename S::Sums& sums, typename Shared<S>::Position block) {
    const auto values = shared<S>().values(block);
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < S::kValuePanels; ++panel) {
        ptx::wgmma<S::kType, ptx::Major::kMN>(sums[panel], values.row_step(step, panel),
                                              shared<S>().weights().column_step(step));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait();
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
  }
};

/// Of e4m3 codes, which become fp16 in registers at one instruction a pair, and never return to shared
/// memory. bf16 would take four, so the products are in fp16 whatever the queries' type.
template <class S>
class CodeProducts {
 public:
  static FOVEAL_DEVICE int own_column() {
    return tile::kWarpRows * warp_in_group() + 2 * tile::fragment_row(0);
  }
  static constexpr int kColumnStep = 1;

  /// Makes the queries fp16, with their columns in the order in which a lane gets a key's codes. Returns what
  /// their dot products must be multiplied by.
  ///
  /// A bf16 query takes on the exponent of the scores' `scale`. An element is then exact from 2^-23 to 2^9 of
  /// a base-2 score for a code of 1. Smaller ones err by 2^-31, and larger ones lead to the repair.
  static FOVEAL_DEVICE float convert_queries(typename S::Queries queries, DType type, float scale) {
    constexpr int kHeadroom = 7;
    constexpr int kBias = 127;
    constexpr int kSteps = S::Queries::kColumnSteps;
    constexpr int kLanes = kWarpgroupSize / S::kRows;
    const int exponent =
        min(static_cast<int>(__float_as_uint(scale) >> 23 & 0xFF) + kHeadroom, 2 * kBias - 1);
    const float factor = __int_as_float(exponent << 23);
    const auto convert = [&](uint32_t pair) {
      const float2 values = ptx::unpack<DType::kBFloat16>(pair);
      return type == DType::kBFloat16 ? ptx::pack<DType::kFloat16>(values.x * factor, values.y * factor)
                                      : pair;
    };
    const bool are_codes = S::are_query_codes(type);
    const int row = thread_index() / kLanes;
    // Codes fill the first half of their row. So a row stays in one warp, which works from its end.
#pragma unroll 1
    for (int first_step = (kSteps - 1) / kLanes * kLanes; first_step >= 0; first_step -= kLanes) {
      const int step = first_step + thread_index() % kLanes;
      const SharedAddress first = queries.chunk(row, 2 * step);
      const SharedAddress second = first ^ tile::kChunkBytes;
      const bool has_step = kSteps % kLanes == 0 || step < kSteps;
      const auto left =
          has_step ? ptx::load_shared<uint4>(are_codes ? queries.chunk(row, step) : first) : uint4{};
      __syncwarp();
      if (!has_step) continue;
      if (are_codes) {
        const uint4 low = tile::widen_e4m3<S::kType>({left.x, left.y});
        const uint4 high = tile::widen_e4m3<S::kType>({left.z, left.w});
        ptx::store_shared(first, uint4{low.x, low.z, high.x, high.z});
        ptx::store_shared(second, uint4{low.y, low.w, high.y, high.w});
      } else {
        const auto right = ptx::load_shared<uint4>(second);
        ptx::store_shared(first, uint4{convert(left.x), convert(left.z), convert(right.x), convert(right.z)});
        ptx::store_shared(second,
                          uint4{convert(left.y), convert(left.w), convert(right.y), convert(right.w)});
      }
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(kScorers, kWarpgroupSize);
    return type == DType::kBFloat16 ? __int_as_float((2 * kBias - exponent) << 23) : 1;
  }

  static FOVEAL_DEVICE void multiply_keys(typename S::Scores& scores, typename Shared<S>::Position block,
                                          typename S::Queries queries) {
    const auto keys = shared<S>().keys(block);
    const auto load = [&](int step, uint32_t(&codes)[4]) {
      ptx::load_matrices(codes, keys.fragment(tile::kWarpRows * warp_in_group(), step / 2));
    };
    const auto widen = [](Fragment& fragment, int half, uint32_t four_columns) {
      fragment[half] = ptx::e4m3_to_fp16<0>(four_columns);
      fragment[half + 2] = ptx::e4m3_to_fp16<1>(four_columns);
    };
    in_groups<S::Queries::kColumnSteps>(load, widen, [&](int step, const Fragment& fragment) {
      ptx::wgmma_from_registers<S::kType>(scores, fragment, queries.column_step(step), step > 0);
    });
    ptx::wgmma_wait();
    ptx::pin(scores);
  }

  static FOVEAL_DEVICE void multiply_values(typename S::Sums& sums, typename Shared<S>::Position block) {
    constexpr int kSteps = kKeys / 16;
    const auto weights = shared<S>().weights();
    const auto values = shared<S>().values(block);
    const auto load = [&](int step, uint32_t(&codes)[4]) {
      const int panel = step / kSteps;
      const SharedAddress first =
          values.chunk(lane_index(), warp_in_group()) ^ panel % 2 * tile::kPanelColumns;
      ptx::load_matrices<true>(
          codes, first + panel / 2 * S::Keys::kPanelBytes + step % kSteps * 16 * tile::kLineBytes);
    };
    // Transposed as 16-bit elements, a word has two columns of two keys.
    const auto widen = [](Fragment& fragment, int half, uint32_t by_key) {
      const uint32_t by_column = ptx::permute_bytes(by_key, 0, 0x3120);
      fragment[2 * half] = ptx::e4m3_to_fp16<0>(by_column);
      fragment[2 * half + 1] = ptx::e4m3_to_fp16<1>(by_column);
    };
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
    in_groups<S::kValuePanels * kSteps>(load, widen, [&](int step, const Fragment& fragment) {
      ptx::wgmma_from_registers<S::kType>(sums[step / kSteps], fragment, weights.column_step(step % kSteps));
    });
    ptx::wgmma_wait();
#pragma unroll
    for (auto& panel : sums) ptx::pin(panel);
  }

 private:
  using Fragment = uint32_t[4];

  /// While one group of steps is multiplied, the next is widened and the one after that is loaded. A load
  /// brings two steps.
  template <int kSteps, class Load, class Widen, class Multiply>
  static FOVEAL_DEVICE void in_groups(const Load& load, const Widen& widen, const Multiply& multiply) {
    constexpr int kGroup = 4;
    static_assert(kSteps % kGroup == 0);
    uint32_t codes[2][kGroup / 2][4];
    Fragment fragments[2][kGroup];
#pragma unroll
    for (int group = -1; group < kSteps / kGroup; ++group) {
#pragma unroll
      for (int i = 0; i < kGroup && (group + 1) * kGroup < kSteps; i += 2)
        load((group + 1) * kGroup + i, codes[(group + 1) % 2][i / 2]);
      if (group < 0) continue;
      if (group >= 2) ptx::wgmma_wait<1>();
#pragma unroll
      for (int i = 0; i < 2 * kGroup; ++i)
        widen(fragments[group % 2][i / 2], i % 2, codes[group % 2][i / 4][i % 4]);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kGroup; ++i) multiply(group * kGroup + i, fragments[group % 2][i]);
      ptx::wgmma_commit();
    }
  }
};

template <class S>
using Products = std::conditional_t<S::kHoldsCodes, CodeProducts<S>, ElementProducts<S>>;

}  // namespace foveal::cuda::sm90::few_rows
