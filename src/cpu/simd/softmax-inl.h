// From a panel's dot products to its weights. Part of routines.cc.
//
// Scores are `[key][pitch]`, so a lane always belongs to the same row, and every `max(pitch, kLanes)` floats
// the lanes repeat. Only a narrow panel's maxima ever cross lanes.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// 2 ** x = whole * (1 + excess)
struct Power {
  Vector whole;
  Vector excess;
};

/// For |x| < 126. The excess has a relative error of 1e-7, and is exactly 0 at integers.
HWY_INLINE Power split_power(Vector x) {
  // Leaves the nearest integer, with fp32's exponent bias, in the low bits of the sum.
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector shifted = hn::Add(x, shifter);
  const Vector fraction = hn::Sub(x, hn::Sub(shifted, shifter));
  // A least-squares fit of (2 ** f - 1) / f at Chebyshev nodes on [-1/2, 1/2].
  Vector series = splat(0.000153952526F);
  series = hn::MulAdd(series, fraction, splat(0.00133907003F));
  series = hn::MulAdd(series, fraction, splat(0.00961826276F));
  series = hn::MulAdd(series, fraction, splat(0.055503577F));
  series = hn::MulAdd(series, fraction, splat(0.240226492F));
  series = hn::MulAdd(series, fraction, splat(0.693147182F));
  return {hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted))), hn::Mul(series, fraction)};
}

/// For x <= 0, or NaN. Tiny weights become 0: their products would be subnormal, which is slow.
HWY_INLINE Vector power_of_two(Vector x) {
  const Power power = split_power(x);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-100)), hn::MulAdd(power.whole, power.excess, power.whole));
}

/// By way of exp(2 |x|) - 1, which stays accurate near 0.
HWY_INLINE Vector hyperbolic_tangent(Vector x) {
  const Vector saturated = splat(10);
  const Vector size = hn::IfThenElse(hn::Gt(hn::Abs(x), saturated), saturated, hn::Abs(x));
  const Power power = split_power(hn::Mul(size, splat(2 * core::kLog2E)));
  const Vector grown = hn::MulAdd(power.whole, power.excess, hn::Sub(power.whole, splat(1)));
  return hn::CopySign(hn::Div(grown, hn::Add(grown, splat(2))), x);
}

inline void modify_scores(float* scores, int keys, int pitch, float cap, const PanelLanes& slopes,
                          const PanelLanes& distances) {
  const int period = std::max(pitch, kLanes);
  const int keys_in_period = period / pitch;
  for (int lane = 0; lane < period; lane += kLanes) {
    const Vector slope = load(slopes + lane);
    const Vector first_distance = load(distances + lane);
    Vector passed = hn::Zero(Floats());
    for (int i = lane; i < keys * pitch; i += period) {
      Vector score = load(scores + i);
      if (cap != 0) score = hn::Mul(hyperbolic_tangent(score), splat(cap));
      store(hn::NegMulAdd(slope, hn::Abs(hn::Sub(first_distance, passed)), score), scores + i);
      passed = hn::Add(passed, splat(static_cast<float>(keys_in_period)));
    }
  }
}

/// Gives each lane the largest value among the lanes of its row.
HWY_INLINE Vector share_maxima(Vector maxima, int pitch) {
  for (int distance = pitch; distance < kLanes; distance *= 2) {
    const auto partners = hn::Xor(hn::Iota(Words(), 0), hn::Set(Words(), static_cast<uint32_t>(distance)));
    maxima = hn::Max(maxima, hn::TableLookupLanes(maxima, hn::IndicesFromVec(Floats(), partners)));
  }
  return maxima;
}

inline void update_softmax(float* scores, int keys, int pitch, PanelSoftmax& softmax) {
  const Vector nothing = splat(-core::kInfinity);
  const int period = std::max(pitch, kLanes);
  const int count = keys * pitch;
  if (count % kLanes != 0) store(nothing, scores + count);

  for (int lane = 0; lane < period; lane += kLanes) {
    const Vector old_max = load(softmax.max + lane);
    Vector max = old_max;
    int i = lane;
    for (; i + 3 * period < count; i += 4 * period) {  // One chain of maxima would wait for itself.
      const Vector first = hn::Max(load(scores + i), load(scores + i + period));
      max =
          hn::Max(hn::Max(first, hn::Max(load(scores + i + 2 * period), load(scores + i + 3 * period))), max);
    }
    for (; i < count; i += period) max = hn::Max(load(scores + i), max);
    max = share_maxima(max, pitch);

    const Vector shift = hn::IfThenZeroElse(hn::Eq(max, nothing), max);
    Vector sum = hn::Zero(Floats());
    for (i = lane; i < count; i += period) {
      const Vector weight = power_of_two(hn::Sub(load(scores + i), shift));
      store(weight, scores + i);
      sum = hn::Add(sum, weight);
    }
    const Vector rescale = power_of_two(hn::Sub(old_max, shift));
    store(max, softmax.max + lane);
    store(hn::MulAdd(load(softmax.sum + lane), rescale, sum), softmax.sum + lane);
    store(rescale, softmax.rescale + lane);
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
