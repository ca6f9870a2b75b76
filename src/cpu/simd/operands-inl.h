// The operands of a matrix unit, in the layout of matrix_unit.h. Part of routines.cc.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

using Ranks = hn::Repartition<int16_t, Floats>;

/// Whether bf16 numbers, other than zeros, stay above some magnitude.
class Floor {
 public:
  HWY_INLINE Floor() : lowest_(hn::Set(Ranks(), rank(0))) {}

  HWY_INLINE void add(hn::Vec<Codes> codes) {
    const auto mask = hn::Set(Codes(), 0x7FFF);
    lowest_ = hn::Min(lowest_, hn::BitCast(Ranks(), hn::Add(hn::And(codes, mask), mask)));
  }

  HWY_INLINE bool reaches(float least) const {
    return hn::AllFalse(Ranks(), hn::Lt(lowest_, hn::Set(Ranks(), rank(core::to_bf16(least)))));
  }

 private:
  /// Wraps around, so that 0 ranks highest.
  static constexpr int16_t rank(uint16_t magnitude) { return static_cast<int16_t>(magnitude + 0x7FFF); }

  hn::Vec<Ranks> lowest_;
};

inline bool is_within(const void* codes, int count, float least, float most) {
  Floor floor;
  auto highest = hn::Zero(Ranks());
  for (int i = 0; i < 2 * count; i += kVectorBytes) {
    const auto vector = load_bytes(Codes(), static_cast<const uint8_t*>(codes) + i);
    floor.add(vector);
    highest = hn::Max(highest, hn::And(hn::BitCast(Ranks(), vector), hn::Set(Ranks(), 0x7FFF)));
  }
  const auto ceiling = hn::Set(Ranks(), static_cast<int16_t>(core::to_bf16(most)));
  return floor.reaches(least) && hn::AllFalse(Ranks(), hn::Gt(highest, ceiling));
}

HWY_INLINE void transpose(const MatrixTile& from, MatrixTile& to) {
  for (int row = 0; row < kMatrixRows; row += kLanes) {
    for (int column = 0; column < kMatrixRows; column += kLanes) {
      hn::Vec<Words> square[kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = hn::Load(Words(), from.pairs[row + i] + column);
      FOVEAL_UNROLL
      for (int round = 0; round < std::countr_zero(unsigned{kLanes}); ++round) {
        hn::Vec<Words> dealt[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes / 2; ++i) {
          dealt[i] = hn::ConcatEven(Words(), square[2 * i + 1], square[2 * i]);
          dealt[i + kLanes / 2] = hn::ConcatOdd(Words(), square[2 * i + 1], square[2 * i]);
        }
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = dealt[i];
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) hn::Store(square[i], Words(), to.pairs[column + i] + row);
    }
  }
}

HWY_INLINE void copy_tile_row(const uint8_t* from, uint32_t* to) {
  FOVEAL_UNROLL
  for (int i = 0; i < kMatrixRows; i += kLanes) hn::Store(load_bytes(Words(), from + 4 * i), Words(), to + i);
}

inline void pack_queries(const Bf16Rows& rows, int steps, MatrixTile* tiles) {
  for (int step = 0; step < steps; ++step) {
    MatrixTile plain;
    for (int row = 0; row < kMatrixRows; ++row)
      copy_tile_row(rows[row] + 2 * step * kMatrixDepth, plain.pairs[row]);
    transpose(plain, tiles[step]);
  }
}

inline void pack_keys(const Bf16Rows& rows, int steps, MatrixTile* tiles, Prefetcher& prefetcher) {
  const int lines = prefetcher.share(kPackingCost * kMatrixRows * kMatrixDepth);
  for (int step = 0; step < steps; ++step) {
    prefetcher.fetch(lines);
    FOVEAL_UNROLL
    for (int row = 0; row < kMatrixRows; ++row)
      copy_tile_row(rows[row] + 2 * step * kMatrixDepth, tiles[step].pairs[row]);
  }
}

inline bool pack_values(const Bf16Rows& rows, int width, float least, MatrixTile* tiles, int64_t stride,
                        int first_pair, Prefetcher& prefetcher) {
  // Interleaving works within 128 bits, so each such part first gets 64 from either half of the vector.
  uint32_t order[kLanes];
  for (int i = 0; i < kLanes; ++i) order[i] = i / 4 * 2 + i % 2 + i / 2 % 2 * (kLanes / 2);
  const auto spread = hn::IndicesFromVec(Words(), hn::LoadU(Words(), order));
  const int lines = prefetcher.share(kPackingCost * kMatrixRows * 2 * kLanes);
  Floor floor;
  for (int column = 0; column < width; column += 2 * kLanes) {
    prefetcher.fetch(lines);
    const int next = column + kLanes;
    uint32_t* const lower = tiles[column / kMatrixRows * stride].pairs[first_pair] + column % kMatrixRows;
    uint32_t* const upper = tiles[next / kMatrixRows * stride].pairs[first_pair] + next % kMatrixRows;
    FOVEAL_UNROLL
    for (int pair = 0; pair < kMatrixRows / 2; ++pair) {
      hn::Vec<Codes> keys[2];
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i) {
        keys[i] = hn::BitCast(
            Codes(), hn::TableLookupLanes(load_bytes(Words(), rows[2 * pair + i] + 2 * column), spread));
        floor.add(keys[i]);
      }
      hn::Store(hn::BitCast(Words(), hn::InterleaveLower(Codes(), keys[0], keys[1])), Words(),
                lower + pair * kMatrixRows);
      hn::Store(hn::BitCast(Words(), hn::InterleaveUpper(Codes(), keys[0], keys[1])), Words(),
                upper + pair * kMatrixRows);
    }
  }
  return floor.reaches(least);
}

HWY_INLINE Vector upper_half(Vector vector) {
  return hn::And(vector, hn::BitCast(Floats(), hn::Set(Words(), 0xFFFF0000U)));
}

HWY_INLINE hn::Vec<Words> pair_of(Vector earlier, Vector later) {
  return hn::Or(hn::ShiftRight<16>(hn::BitCast(Words(), earlier)), hn::BitCast(Words(), upper_half(later)));
}

template <int kGroups>
void pack_weights_of(float* weights, int steps) {
  constexpr int kPitch = kGroups * kMatrixRows;
  for (int step = 0; step < steps; ++step, weights += kMatrixDepth * kPitch) {
    MatrixTile parts[kGroups][kWeightParts];
    for (int pair = 0; pair < kMatrixRows; ++pair) {
      FOVEAL_UNROLL
      for (int row = 0; row < kPitch; row += kLanes) {
        const Vector earlier = load(weights + 2 * pair * kPitch + row);
        const Vector later = load(weights + (2 * pair + 1) * kPitch + row);
        MatrixTile* const own = parts[row / kMatrixRows];
        hn::Store(pair_of(earlier, later), Words(), own[0].pairs[pair] + row % kMatrixRows);
        hn::Store(pair_of(hn::Sub(earlier, upper_half(earlier)), hn::Sub(later, upper_half(later))), Words(),
                  own[1].pairs[pair] + row % kMatrixRows);
      }
    }
    for (int i = 0; i < kGroups * kWeightParts; ++i) {
      transpose(parts[i / kWeightParts][i % kWeightParts], reinterpret_cast<MatrixTile*>(weights)[i]);
    }
  }
}

inline void pack_weights(float* weights, int pitch, int steps) {
  (pitch == kMatrixRows ? pack_weights_of<1> : pack_weights_of<2>)(weights, steps);
}

inline void scale_scores(float* scores, int keys, int pitch, const float* scales) {
  for (int lane = 0; lane < pitch; lane += kLanes) {
    const Vector scale = load(scales + lane);
#pragma GCC unroll 4
    for (int i = lane; i < keys * pitch; i += pitch) store(hn::Mul(load(scores + i), scale), scores + i);
  }
}

inline void rescale_sums(const float* rescale, PanelSums sums) {
  for (int first = 0; first < sums.rows; first += kLanes) {
    uint8_t bits[8] = {};
    hn::StoreMaskBits(Floats(), hn::Not(hn::Eq(load(rescale + first), splat(1))), bits);
    for (unsigned changed = bits[0] | bits[1] << 8; changed != 0; changed &= changed - 1) {
      const int row = first + std::countr_zero(changed);
      const Vector factor = splat(rescale[row]);
      float* const values = sums.data + int64_t{row} * sums.stride;
      for (int i = 0; i < sums.columns; i += kLanes) store(hn::Mul(load(values + i), factor), values + i);
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
