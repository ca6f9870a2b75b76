// The running softmax for weights in e4m3, of the two rows that a lane holds part of.
//
// e4m3 spans only 2 ** 15 in full precision. So each block's weights stand against that block's own largest
// score, and the fp32 sums of the blocks before it follow, up or down.
#pragma once

#include "core/numbers.h"
#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"

namespace foveal::cuda::tile {

class BlockSoftmax {
 public:
  /// Each block's product starts from zero and joins the others in fp32, so only that type limits a sum.
  static constexpr int kLongestSum = 1 << 20;

  /// The tensor cores keep 10 bits fewer than fp32. Under a larger scale, what they cut off a term of 1
  /// decides the weights, even where the terms cancel to a small score. NaN leaves such rows to the repair.
  /// `earlier` is a factor that the scores have had already.
  static FOVEAL_DEVICE float trusted(float scale, float earlier = 1) {
    return scale * earlier < core::kHugeScore * 0x1p-10F ? scale : core::not_a_number();
  }

  BlockSoftmax() = default;

  /// Goes on from the states of this lane's upper and lower row.
  FOVEAL_DEVICE BlockSoftmax(const core::SoftmaxState& upper, const core::SoftmaxState& lower)
      : rows_{upper, lower} {
    if (lane_index() % 4 != 0) rows_[0].sum = rows_[1].sum = 0;
  }

  /// The largest of each row's scores, unscaled. All lanes call it.
  template <int kCount>
  static FOVEAL_DEVICE float2 tops_of(const float (&scores)[kCount]) {
    // Floats from zero up are ordered like integers, of which one instruction compares three.
    int bits[2] = {std::numeric_limits<int>::min(), std::numeric_limits<int>::min()};
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      bits[half_of(i)] =
          __vimax3_s32(bits[half_of(i)], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    const float2 quick{quad_max(__int_as_float(bits[0])), quad_max(__int_as_float(bits[1]))};
    if (__all_sync(kAllLanes, (quick.x >= 0) & (quick.y >= 0))) [[likely]]
      return quick;
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    return {quad_max(fmaxf(tops[0], tops[1])), quad_max(fmaxf(tops[2], tops[3]))};
  }

  /// Turns unscaled scores into weights, in place. Sums of earlier weights must be multiplied by `rescale`.
  template <int kCount>
  FOVEAL_DEVICE void update(float (&scores)[kCount], float2 tops, float scale, float (&rescale)[2]) {
    const float shift[2] = {follow(rows_[0], tops.x * scale, rescale[0]),
                            follow(rows_[1], tops.y * scale, rescale[1])};
    float block_sum[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = core::power_of_two(fmaf(scores[i], scale, -shift[half_of(i)]));
      block_sum[half_of(i)] = i < 4 && i % 2 == 0 ? scores[i] : block_sum[half_of(i)] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half].sum = fmaf(rows_[half].sum, rescale[half], block_sum[half]);
  }

  /// Of the whole upper row in even lanes, and of the lower in odd ones. All lanes call it.
  FOVEAL_DEVICE core::SoftmaxState state() const {
    const bool is_lower = lane_index() % 2 != 0;
    core::SoftmaxState own = is_lower ? rows_[1] : rows_[0];
    own.sum += __shfl_xor_sync(kAllLanes, is_lower ? rows_[0].sum : rows_[1].sum, 1);
    own.sum += __shfl_xor_sync(kAllLanes, own.sum, 2);
    return own;
  }

 private:
  /// In powers of two. A block's largest weight is 256, which e4m3 holds exactly.
  static constexpr float kTopWeight = 8;
  /// A block so far below its row's peak adds nothing, and following it could overflow the sums.
  static constexpr float kDeepest = 40;

  /// Moves a row to a block whose largest score is `top`. Returns what to subtract from the block's scores.
  static FOVEAL_DEVICE float follow(core::SoftmaxState& row, float top, float& rescale) {
    row.peak = fmaxf(row.peak, top);
    const float max = top >= row.peak - kDeepest ? top - kTopWeight : row.max;
    const float shift = fmaxf(max, std::numeric_limits<float>::lowest());
    rescale = core::power_of_two(row.max - shift);
    row.max = max;
    return shift;
  }

  core::SoftmaxState rows_[2];  ///< Their sums cover this lane's columns alone.
};

}  // namespace foveal::cuda::tile
