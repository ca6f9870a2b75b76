// The dense kernel's way to find a block's maxima. Its loop is bound by the issue of instructions, and this
// takes half the comparisons: floats from zero up are ordered like integers, of which Hopper compares three
// at once.
#pragma once

#include "cuda/tile/softmax.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType>
class Softmax : public tile::Softmax<kType> {
 public:
  /// After `restart`. `rescale` is set only if it is needed.
  template <int kCount>
  FOVEAL_DEVICE bool prepare(const float (&scores)[kCount], float scale, float (&rescale)[2]) {
    const float earlier[2] = {peak_[0], peak_[1]};
    bool needs_care = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int bits = __float_as_int(earlier[half]);
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        bits = __vimax3_s32(bits, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
      peak_[half] = __int_as_float(bits);
      needs_care |= bits >= limit_[half];
    }
    bool outgrown = __any_sync(kAllLanes, needs_care);
    if (outgrown) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Negative floats are in the opposite order.
        int bits = __float_as_int(earlier[half]);
#pragma unroll
        for (int i = 2 * half; i < kCount; i += 4)
          bits = __vimin3_s32(bits, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
        if (__float_as_int(peak_[half]) < 0) peak_[half] = __int_as_float(bits);
      }
      outgrown = __any_sync(kAllLanes, this->is_outgrown(0, scale) | this->is_outgrown(1, scale));
      if (outgrown) this->raise(scale, rescale);
      set_limits(scale);
    }
    return outgrown;
  }

  /// Forgets the rows so far, and prepares the first scores of new ones.
  template <int kCount>
  FOVEAL_DEVICE void restart(const float (&scores)[kCount], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak_[half] = tile::quad_max(Base::largest(scores, half));
      max_[half] = Weights::maximum_for(peak_[half] * scale);
      sum_[half] = 0;
    }
    set_limits(scale);
  }

 private:
  using Base = tile::Softmax<kType>;
  using Weights = tile::WeightRange<kType>;
  using Base::max_;
  using Base::peak_;
  using Base::sum_;

  FOVEAL_DEVICE void set_limits(float scale) {
    constexpr float kShortOfOne = 1 - 0x1p-20F;  // More than any rounding here or in `is_outgrown`.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float limit = __fdividef(max_[half] + Weights::kCeiling, scale) * kShortOfOne;
      limit_[half] = __float_as_int(peak_[half]) >= 0 && limit > 0 ? __float_as_int(limit)
                                                                   : std::numeric_limits<int>::min();
    }
  }

  int limit_[2] = {};  ///< A peak of lower bits needs no care.
};

}  // namespace foveal::cuda::sm90::dense
