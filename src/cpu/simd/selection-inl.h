// The vector steps of the indexer and of top-k. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Twice the ReLU. Unlike a maximum, it doesn't hide NaN or a product that overflowed to -inf.
HWY_INLINE Vector rectify(Vector x) { return hn::Add(x, hn::Abs(x)); }

/// A padding row is left out, not weighted by 0: against an infinite key it scores NaN.
template <int kVectors, bool kIsPadded>
void add_rectified_vectors(const float* scores, int keys, int rows, int pitch, const float* weights,
                           float* totals) {
  const auto last_rows = hn::FirstN(Floats(), rows - (kVectors - 1) * kLanes);
  for (int first = 0; first < keys; first += 4) {
    Vector sums[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* const own = scores + int64_t{std::min(first + i, keys - 1)} * pitch;
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Vector score = rectify(load(own + v * kLanes));
        if (kIsPadded && v == kVectors - 1) score = hn::IfThenElseZero(last_rows, score);
        const Vector weight = load(weights + v * kLanes);
        sums[i] = v == 0 ? hn::Mul(score, weight) : hn::MulAdd(score, weight, sums[i]);
      }
    }
    hn::StoreU(hn::Add(hn::LoadU(Quad(), totals + first), sum_each(sums)), Quad(), totals + first);
  }
}

inline void add_rectified(const float* scores, int keys, int rows, int pitch, const float* weights,
                          float* totals) {
  if (pitch < kLanes) {
    for (int key = 0; key < keys; ++key, scores += pitch) {
      for (int row = 0; row < rows; ++row)
        totals[key] += weights[row] * (scores[row] + std::abs(scores[row]));
    }
    return;
  }
  for (int row = 0; row < rows; row += 2 * kLanes) {
    const int left = rows - row;
    const auto add = left >= 2 * kLanes ? add_rectified_vectors<2, false>
                     : left > kLanes    ? add_rectified_vectors<2, true>
                                        : add_rectified_vectors<1, true>;
    add(scores + row, keys, left, pitch, weights + row, totals);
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
