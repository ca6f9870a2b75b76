// The two matrix products of attention, in tiles that fill the registers. Part of routines.cc.
//
//                     a vector runs     tile with 16 registers     with 32
//   wide scores       across rows       2 vectors x 6 keys         2 x 8
//   narrow scores     along a row       4 rows x 3 keys            4 x 4
//   values            along a row       4 rows x 3 vectors         4 x 4
//
// No product needs keys or values transposed.

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Wide products are summed in runs of at most this length. A run's queries stay in L1, and rounding errors
/// stay small.
constexpr int kDepthRun = 144;

template <int kCount>
HWY_INLINE void set_to_zero(Vector (&vectors)[kCount]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) vectors[i] = hn::Zero(Floats());
}

/// Keeps the compiler from loading a vector again for each use, which would make loads the bottleneck.
HWY_INLINE Vector in_register(Vector vector) {
#if HWY_ARCH_X86
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

template <int kVectors, int kKeys>
HWY_INLINE void wide_tile(const float* queries, const uint8_t* const* keys, core::Range run, float* scores) {
  Vector dots[kKeys * kVectors];
  set_to_zero(dots);
#pragma GCC unroll 2
  for (int64_t d = run.begin; d < run.end; ++d) {
    Vector rows[kVectors];
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) rows[v] = load(queries + (d * kVectors + v) * kLanes);
    FOVEAL_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      const Vector element = splat(reinterpret_cast<const float*>(keys[key])[d]);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        dots[key * kVectors + v] = hn::MulAdd(element, rows[v], dots[key * kVectors + v]);
      }
    }
  }
  FOVEAL_UNROLL
  for (int64_t i = 0; i < int64_t{kKeys} * kVectors; ++i) {
    store(run.begin == 0 ? dots[i] : hn::Add(dots[i], load(scores + i * kLanes)), scores + i * kLanes);
  }
}

template <int kVectors>
void wide_products(const QueryPanel& panel, BlockRows keys, float* scores, Prefetcher& prefetcher) {
  constexpr int kKeys = kHas32Registers || kVectors == 1 ? 8 : 6;
  constexpr int64_t kPitch = int64_t{kVectors} * kLanes;
  const int length = core::ceil_div(panel.depth, core::ceil_div(panel.depth, kDepthRun));
  const int lines = prefetcher.share(kKeys * panel.pitch * length);
  for (int begin = 0; begin < panel.depth; begin += length) {
    const core::Range run{begin, std::min(begin + length, panel.depth)};
    int key = 0;
    for (; key + kKeys <= keys.count; key += kKeys) {
      prefetcher.fetch(lines);
      wide_tile<kVectors, kKeys>(panel.data, keys.starts + key, run, scores + key * kPitch);
    }
    for (; key + 4 <= keys.count; key += 4) {
      wide_tile<kVectors, 4>(panel.data, keys.starts + key, run, scores + key * kPitch);
    }
    for (; key < keys.count; ++key) {
      wide_tile<kVectors, 1>(panel.data, keys.starts + key, run, scores + key * kPitch);
    }
  }
}

template <DType kType, int kRows>
void narrow_products(const QueryPanel& panel, BlockRows keys, float* scores, Prefetcher& prefetcher) {
  constexpr int kKeys = kRows < kNarrowPitch ? 8 / kRows : (kHas32Registers ? 4 : 3);
  const int64_t depth = panel.depth;
  const int lines = prefetcher.share(kKeys * kRows * panel.depth);
  for (int first = 0; first < keys.count; first += kKeys) {
    Trickle trickle = prefetcher.fetch_during(lines, panel.depth / kLanes);
    const uint8_t* rows[kKeys];  // The last tile repeats its last key.
    FOVEAL_UNROLL
    for (int key = 0; key < kKeys; ++key) rows[key] = keys[std::min(first + key, keys.count - 1)];
    Vector dots[kKeys * kRows];
    set_to_zero(dots);
    for (int64_t d = 0; d < depth; d += kLanes) {
      trickle.fetch();
      Vector elements[kKeys];
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; ++key) elements[key] = load_as<kType>(rows[key], d);
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector query = in_register(load(panel.data + row * depth + d));
        FOVEAL_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          dots[key * kRows + row] = hn::MulAdd(elements[key], query, dots[key * kRows + row]);
        }
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kKeys * kRows; i += 4, scores += 4) hn::StoreU(sum_each(dots + i), Quad(), scores);
  }
}

template <DType kType>
void narrow_products_of(const QueryPanel& panel, BlockRows keys, float* scores, Prefetcher& prefetcher) {
  if (panel.pitch == 1) return narrow_products<kType, 1>(panel, keys, scores, prefetcher);
  if (panel.pitch == 2) return narrow_products<kType, 2>(panel, keys, scores, prefetcher);
  narrow_products<kType, kNarrowPitch>(panel, keys, scores, prefetcher);
}

inline void dot_products(const QueryPanel& panel, BlockRows keys, float* scores, Prefetcher& prefetcher) {
  if (panel.is_wide) {
    return (panel.pitch == kLanes ? wide_products<1> : wide_products<2>)(panel, keys, scores, prefetcher);
  }
  switch (keys.type) {
    case DType::kBFloat16:
      return narrow_products_of<DType::kBFloat16>(panel, keys, scores, prefetcher);
    case DType::kFloat16:
      return narrow_products_of<DType::kFloat16>(panel, keys, scores, prefetcher);
    default:
      return narrow_products_of<DType::kFloat32>(panel, keys, scores, prefetcher);
  }
}

/// The arguments of `add_values`.
struct ValueProduct {
  const float* weights;
  int64_t pitch;
  BlockRows values;
  const float* rescale;
  PanelSums sums;
  Prefetcher& prefetcher;

  /// A block is summed on its own and then added, which keeps long sums accurate.
  template <DType kType, int kRows, int kVectors>
  HWY_INLINE void tile(int first_row, int64_t column, Trickle trickle) const {
    Vector block[kRows * kVectors];
    set_to_zero(block);
    const float* key_weights = weights + first_row;
#pragma GCC unroll 2
    for (int key = 0; key < values.count; ++key, key_weights += pitch) {
      trickle.fetch();
      Vector elements[kVectors];
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        elements[v] = load_as<kType>(values[key], column + int64_t{v} * kLanes);
      }
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector weight = splat(key_weights[row]);
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          block[row * kVectors + v] = hn::MulAdd(weight, elements[v], block[row * kVectors + v]);
        }
      }
    }
    const int64_t stride = sums.stride;
    float* const corner = sums.data + first_row * stride + column;
    const float* const factors = rescale + first_row;
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vector factor = splat(factors[row]);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const sum = corner + row * stride + int64_t{v} * kLanes;
        store(hn::MulAdd(load(sum), factor, block[row * kVectors + v]), sum);
      }
    }
  }

  /// A strip of the values stays in L1 for all rows. Returns the next column.
  template <DType kType, int kRows, int kVectors>
  HWY_NOINLINE int strip(int column) const {
    const int lines = prefetcher.share(kRows * kVectors * kLanes * values.count);
    for (int row = 0; row < sums.rows; row += kRows) {
      tile<kType, kRows, kVectors>(row, column, prefetcher.fetch_during(lines, values.count));
    }
    return column + kVectors * kLanes;
  }

  template <DType kType, int kRows>
  void strips() const {
    constexpr int kVectors = kHas32Registers || kRows < kNarrowPitch ? 4 : 3;
    for (int column = 0; column < sums.columns;) {
      const int left = (sums.columns - column) / kLanes;
      // A single vector has too few sums to hide the latency, so leave two where possible.
      if (left >= kVectors && (kVectors != 3 || left != 4)) {
        column = strip<kType, kRows, kVectors>(column);
      } else {
        column = left >= 2 ? strip<kType, kRows, 2>(column) : strip<kType, kRows, 1>(column);
      }
    }
  }

  template <DType kType>
  void run() const {
    if (sums.rows == 1) return strips<kType, 1>();
    if (sums.rows == 2) return strips<kType, 2>();
    strips<kType, kNarrowPitch>();
  }
};

inline void add_values(const float* weights, int pitch, BlockRows values, const float* rescale,
                       PanelSums sums, Prefetcher& prefetcher) {
  const ValueProduct product{weights, pitch, values, rescale, sums, prefetcher};
  switch (values.type) {
    case DType::kBFloat16:
      return product.run<DType::kBFloat16>();
    case DType::kFloat16:
      return product.run<DType::kFloat16>();
    default:
      return product.run<DType::kFloat32>();
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
