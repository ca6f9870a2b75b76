// The vector steps of the indexer and of top-k. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Keeps NaN.
HWY_INLINE Vector rectify(Vector x) { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(Floats())), x); }

inline void add_rectified(const float* scores, int keys, int pitch, const float* weights, float* totals) {
  if (pitch < kLanes) {
    for (int key = 0; key < keys; ++key, scores += pitch) {
      for (int row = 0; row < pitch; ++row) totals[key] += weights[row] * std::max(scores[row], 0.0F);
    }
    return;
  }
  for (int first = 0; first < keys; first += 4) {
    Vector sums[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* const own = scores + int64_t{std::min(first + i, keys - 1)} * pitch;
      sums[i] = hn::Mul(rectify(load(own)), load(weights));
      if (pitch > kLanes) sums[i] = hn::MulAdd(rectify(load(own + kLanes)), load(weights + kLanes), sums[i]);
    }
    hn::StoreU(hn::Add(hn::LoadU(Quad(), totals + first), sum_each(sums)), Quad(), totals + first);
  }
}

inline int find_at_least(const float* scores, int count, float bound, int first, int32_t* positions) {
  constexpr int kStep = 64;
  int found = 0;
  int i = 0;
  for (; i + kStep <= count; i += kStep) {
    uint64_t hits = 0;
    FOVEAL_UNROLL
    for (int lane = 0; lane < kStep; lane += kLanes) {
      uint8_t bits[8] = {};
      hn::StoreMaskBits(Floats(), hn::Ge(load(scores + i + lane), splat(bound)), bits);
      hits |= (uint64_t{bits[0]} | uint64_t{bits[1]} << 8) << lane;
    }
    for (; hits != 0; hits &= hits - 1) positions[found++] = first + i + __builtin_ctzll(hits);
  }
  for (; i < count; ++i) {
    if (scores[i] >= bound) positions[found++] = first + i;
  }
  return found;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
