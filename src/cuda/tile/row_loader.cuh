// Brings one cache row into a swizzled 16-bit matrix, by a group of neighbouring lanes.
//
// 16-bit rows are copied straight to their chunks. Quantised rows need no second buffer: their bytes are
// copied to the row's last lines and, once they have landed, expanded from the left.
//
//   panel      0    1    2    3    4    5    6    7    8
//   copied                    codes............... scales tail
//   expanded   elements............................... tail
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/tile/encoding.cuh"
#include "cuda/tile/swizzle.cuh"

namespace foveal::cuda::tile {

/// Whether `RowLoader` can copy from the cache: it moves 16 bytes at a time.
inline bool is_loadable(const core::KvCache& cache) {
  return cache.is_aligned(kChunkBytes) &&
         (cache.is_packed() || cache.width * core::element_bytes(cache.type) % 16 == 0);
}

/// For a `SharedTile`. Lanes [n kLanes, (n + 1) kLanes) of a warp share a row.
/// A null source gives a row of zeros. `columns` is the source's width; zeros fill the rest.
template <class Tile, int kLanes = (Tile::kPanels > 1 ? 16 : 8)>
class RowLoader {
  static constexpr DType kType = Tile::kType;
  static constexpr int kWidth = Tile::kColumns;
  static_assert(core::element_bytes(kType) == 2 && kLanes % kLineChunks == 0);

 public:
  static constexpr int kLanesPerRow = kLanes;

  FOVEAL_DEVICE RowLoader(Tile matrix, int row, unsigned thread = threadIdx.x)
      : lane_(static_cast<int>(thread % kLanes)),
        lines_(matrix.line(row, 0)),
        chunks_(matrix.chunk(row, lane_)) {}

  /// The loader of the row that many further down; a multiple of 8.
  FOVEAL_DEVICE RowLoader below(int rows) const {
    RowLoader loader = *this;
    loader.lines_ += rows * kLineBytes;
    loader.chunks_ += rows * kLineBytes;
    return loader;
  }

  /// A `ptx::CachePolicy` may follow.
  template <class... Policy>
  FOVEAL_DEVICE void copy(const uint8_t* source, int columns = kWidth, Policy... policy) const {
    const uint8_t* const own = source + lane_ * kChunkBytes;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!has_chunk(step, kChunks)) continue;
      const bool present = source != nullptr && (columns == kWidth || 8 * (step * kLanes + lane_) < columns);
      ptx::copy_async(chunk(step), own + step * kLanes * kChunkBytes, present, policy...);
    }
  }

  /// The last panel comes from the row `find_tail()`, at the same place.
  template <class FindTail, class... Policy>
  FOVEAL_DEVICE void copy_with_tail(const uint8_t* source, const FindTail& find_tail,
                                    Policy... policy) const {
    static_assert(8 * (kSteps - 1) * kLanes == kWidth - kPanelColumns);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint8_t* const own = (step + 1 < kSteps ? source : find_tail()) + lane_ * kChunkBytes;
      if (has_chunk(step, kChunks))
        ptx::copy_async(chunk(step), own + step * kLanes * kChunkBytes, source != nullptr, policy...);
    }
  }

  /// `scales` is read only by formats that keep them apart from the row.
  template <Encoding kEncoding>
  FOVEAL_DEVICE void copy_quantised(const uint8_t* source, const uint8_t* scales,
                                    int columns = kWidth) const {
    constexpr core::PackedLayout kLayout = kLayoutOf<kEncoding, kWidth>;
    constexpr int kLeadingChunks = kLayout.tail_offset() / kChunkBytes;
    const bool present = source != nullptr;
    const uint8_t* const own = source + lane_ * kChunkBytes;
    const auto own_staged = [&](int byte) {
      return staged<kEncoding>(byte, 0) - lines_ + unswizzled_chunk();
    };
#pragma unroll
    for (int step = 0; step * kLanes < kLeadingChunks; ++step) {
      if (!has_chunk(step, kLeadingChunks)) continue;
      const bool inside = columns == kWidth || kChunkBytes * (step * kLanes + lane_) < columns;
      ptx::copy_async(own_staged(step * kLanes * kChunkBytes), own + step * kLanes * kChunkBytes,
                      present && inside);
    }
    if constexpr (kLayout.scales_follow_page) {
      constexpr int kBytes = core::lesser(kLayout.scale_bytes, kChunkBytes);
      const int own_byte = kLayout.scale_bytes > kBytes ? lane_ * kBytes : 0;
      if (lane_ < kLayout.scale_bytes / kBytes)
        ptx::copy_async<kBytes>(own_staged(kLayout.code_bytes()), scales + own_byte, present);
    }
    if constexpr (kLayout.codes < kWidth) {
      constexpr int kOffset = kLayout.tail_offset() - 2 * kLayout.codes + (kSteps - 1) * kLanes * kChunkBytes;
      if (has_tail_chunk<kEncoding>()) ptx::copy_async(chunk(kSteps - 1), own + kOffset, present);
    }
  }

  /// By the whole warp, after `wait_for_copies` and `__syncwarp`. It reads `kAtOnce` chunks' codes at a time.
  template <Encoding kEncoding, int kAtOnce = 8>
  FOVEAL_DEVICE void expand() const {
    expand<kEncoding, kAtOnce>([] {});
  }

  /// Copies that `meanwhile` starts pass through the load unit while the first codes are converted.
  template <Encoding kEncoding, int kAtOnce, class Work>
  FOVEAL_DEVICE void expand(const Work& meanwhile) const {
    constexpr core::PackedLayout kLayout = kLayoutOf<kEncoding, kWidth>;
    constexpr int kCodeChunks = kLayout.codes / 8;
    constexpr int kCodeSteps = core::ceil_div(kCodeChunks, kLanes);
#pragma unroll
    for (int first = 0; first < kCodeSteps; first += kAtOnce) {
      uint2 codes[kAtOnce];
      ChunkScale<kType, kEncoding> scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kCodeSteps; ++i) {
        codes[i] = load_codes<kEncoding>(first + i);
        scales[i] = load_scale<kEncoding>(first + i);
      }
      __syncwarp();
      if (first == 0) meanwhile();
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kCodeSteps; ++i) {
        const uint4 elements = scales[i].times(codes[i]);
        if (is_half_step<kEncoding>(first + i)) {
          ptx::store_shared(half_chunk(first + i), uint2{elements.x, elements.y});
        } else if (has_chunk(first + i, kCodeChunks)) {
          ptx::store_shared(chunk(first + i), elements);
        }
      }
    }
    if constexpr (kLayout.codes < kWidth && kType == DType::kFloat16) {
      const SharedAddress tail = chunk(kSteps - 1);
      if (has_tail_chunk<kEncoding>()) ptx::store_shared(tail, bf16_to_fp16(ptx::load_shared<uint4>(tail)));
    }
  }

 private:
  static constexpr int kPanelBytes = Tile::kPanelBytes;
  static constexpr int kChunks = kWidth / 8;
  static constexpr int kSteps = core::ceil_div(kChunks, kLanes);

  FOVEAL_DEVICE bool has_chunk(int step, int chunks) const {
    return (step + 1) * kLanes <= chunks || step * kLanes + lane_ < chunks;
  }

  /// The tail is one panel, so it lies within the last step.
  template <Encoding kEncoding>
  FOVEAL_DEVICE bool has_tail_chunk() const {
    return has_chunk(kSteps - 1, kChunks) && !has_chunk(kSteps - 1, kLayoutOf<kEncoding, kWidth>.codes / 8);
  }

  FOVEAL_DEVICE SharedAddress chunk(int step) const {
    return chunks_ + step * (kLanes / kLineChunks) * kPanelBytes;
  }

  /// Where 16 lanes have one panel of codes left, each takes half a chunk. In fp16 that would spill.
  template <Encoding kEncoding>
  static FOVEAL_DEVICE constexpr bool is_half_step(int step) {
    return kType == DType::kBFloat16 && kLanes == 16 &&
           8 * kLanes * step + kPanelColumns == kLayoutOf<kEncoding, kWidth>.codes;
  }

  FOVEAL_DEVICE SharedAddress half_chunk(int step) const {
    return lines_ + 2 * step * kPanelBytes + (lane_ * kChunkBytes / 2 ^ (lines_ >> 3 & 0x70));
  }

  /// The swizzle is bits 7 to 9 of an address, applied to bits 4 to 6.
  FOVEAL_DEVICE SharedAddress unswizzled_chunk() const { return chunks_ ^ (chunks_ >> 3 & 0x70); }

  /// Where byte `fixed + own` of the codes and scales waits. `own` may leave a line only if `fixed` starts
  /// one.
  template <Encoding kEncoding>
  FOVEAL_DEVICE SharedAddress staged(int fixed, int own) const {
    constexpr core::PackedLayout kLayout = kLayoutOf<kEncoding, kWidth>;
    constexpr int kFirstPanel = kLayout.codes / kPanelColumns -
                                core::ceil_div(kLayout.code_bytes() + kLayout.scale_bytes, kLineBytes);
    return lines_ + (kFirstPanel + fixed / kLineBytes + own / kLineBytes) * kPanelBytes + fixed % kLineBytes +
           own % kLineBytes;
  }

  template <Encoding kEncoding>
  FOVEAL_DEVICE uint2 load_codes(int step) const {
    constexpr int kBytes = kLayoutOf<kEncoding, kWidth>.code_bits;  // Of eight codes.
    const SharedAddress address = staged<kEncoding>(step * kLanes * kBytes, lane_ * kBytes);
    if constexpr (kBytes == 8) {
      if (is_half_step<kEncoding>(step)) return {ptx::load_shared<uint32_t>(address - lane_ * kBytes / 2), 0};
      return ptx::load_shared<uint2>(address);
    } else {
      return e2m1_to_e4m3(ptx::load_shared<uint32_t>(address));
    }
  }

  template <Encoding kEncoding>
  FOVEAL_DEVICE ChunkScale<kType, kEncoding> load_scale(int step) const {
    constexpr core::PackedLayout kLayout = kLayoutOf<kEncoding, kWidth>;
    const int group =
        8 * step * kLanes / kLayout.group + (is_half_step<kEncoding>(step) ? 0 : 8 * lane_ / kLayout.group);
    const SharedAddress scales = staged<kEncoding>(kLayout.code_bytes(), 0);
    if constexpr (kEncoding == Encoding::kE4m3) {
      return {};
    } else if constexpr (kLayout.scale_type == core::ScaleType::kFloat32) {
      return {ptx::load_shared<uint32_t>(scales + 4 * group), 0};
    } else if constexpr (kLayout.scale_type == core::ScaleType::kE8m0) {
      // Several steps share a word, and so a load.
      const int word = 8 * step * kLanes / kLayout.group / 4 * 4;
      return {ptx::load_shared<uint32_t>(scales + word), group - word};
    } else {
      return {ptx::load_shared<uint8_t>(scales + group), 0};
    }
  }

  int lane_;              ///< Among those that share the row.
  SharedAddress lines_;   ///< The row's line in panel 0.
  SharedAddress chunks_;  ///< This lane's first chunk.
};

}  // namespace foveal::cuda::tile
