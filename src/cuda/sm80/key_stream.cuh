// A tile's keys and values, on their way through a ring of shared-memory buffers.
//
//   entries of the page table or index list    one a thread, fetched a window ahead
//   table of row addresses                     a window of as many keys as there are threads
//   buffers                                    K0 V0 K1 V1 ..., or K0 K1 ... if values are part of the keys
//
// Blocks start at multiples of their size, so none spans two index lists. Keys outside the tile or without a
// place are rows of zeros, and a block that has no others is skipped.
#pragma once

#include "core/plan.h"
#include "cuda/sm80/attention_layout.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm80 {

/// What a buffer holds.
struct alignas(16) BufferNote {
  uint64_t present;  ///< Bit i: whether key `first_key + i` is there.
  int first_key;
  uint32_t has_keys : 1;
  uint32_t has_values : 1;
  uint32_t is_end : 1;
  uint32_t encoding : 29;
};

struct StreamControl {
  BufferNote notes[kMostWarps][kMostBuffers];  ///< A warp reads its own before the block's barrier.
  uint32_t present[kMostWarps];                ///< Of the window.
};

/// All threads of the block call every method.
template <DType kType, int kShapeIndex>
class KeyStream {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr int kKeys = kShape.key_block;
  static constexpr int kWidth = kShape.width;
  static constexpr int kBufferBytes = kShape.buffer_bytes();
  static constexpr int kRowLanes = 8;
  /// The rows that the largest block copies at once.
  static constexpr int kPassRows = core::lesser(kShape.most_warps * kWarpSize / kRowLanes, kKeys);
  static constexpr int kPasses = kKeys / kPassRows;

 public:
  static constexpr uint64_t kAllPresent = ~uint64_t{0} >> (64 - kKeys);

  FOVEAL_DEVICE KeyStream(const core::AttentionProblem& problem, const AttentionLayout& layout,
                          const core::Tile& tile, StreamControl& control)
      : problem_(problem),
        layout_(layout),
        tile_(tile),
        control_(control),
        next_key_(tile.keys.begin / kKeys * kKeys) {
    fetch_entry(own_key());
    if (lane_index() < kMostBuffers) note(lane_index()) = {};
  }

  /// Gives up the current buffer for refilling and waits for the next. The first few hold nothing.
  FOVEAL_DEVICE void advance() {
    const int freed = current_;
    current_ = current_ + 1 < layout_.buffers ? current_ + 1 : 0;
    wait_for_oldest();
    expand(static_cast<tile::Encoding>(note().encoding), buffer());
    __syncthreads();
    refill(freed);
    ptx::commit_copies();
  }

  FOVEAL_DEVICE const BufferNote& note() const { return note(current_); }
  FOVEAL_DEVICE tile::Swizzled<kKeys> buffer() const { return buffer(current_); }

  /// Once the stream has ended, the buffers are free for other uses.
  static FOVEAL_DEVICE SharedAddress memory() {
    return shared_address(&dynamic_shared<uint8_t>()) + kControlBytes;
  }

 private:
  /// Null if the key isn't there.
  struct alignas(kTableEntryBytes) RowAddresses {
    const uint8_t* key;
    const uint8_t* value_or_scales;
  };

  template <int kColumns>
  using Loader = tile::RowLoader<kType, kKeys, kColumns, kRowLanes>;

  static FOVEAL_DEVICE tile::Swizzled<kKeys> buffer(int index) { return {memory() + index * kBufferBytes}; }
  FOVEAL_DEVICE BufferNote& note(int index) const { return control_.notes[threadIdx.x / kWarpSize][index]; }
  FOVEAL_DEVICE RowAddresses* table() const {
    return reinterpret_cast<RowAddresses*>(&dynamic_shared<uint8_t>() + layout_.table_offset);
  }

  FOVEAL_DEVICE void wait_for_oldest() const {
    static_assert(kMostBuffers == 4);
    ptx::wait_for_copies<2>();
    if (layout_.buffers < 4) ptx::wait_for_copies<1>();
    if (layout_.buffers < 3) ptx::wait_for_copies<0>();
    __syncwarp();
  }

  /// Windows start at multiples of the number of threads, a power of two.
  static FOVEAL_DEVICE uint32_t window_position(uint32_t key) { return key & (blockDim.x - 1); }
  FOVEAL_DEVICE uint32_t own_key() const { return next_key_ - window_position(next_key_) + threadIdx.x; }

  /// A key past 2^31 turns negative, and so lies outside the tile.
  FOVEAL_DEVICE void fetch_entry(uint32_t key) {
    if (tile_.keys.contains(static_cast<int>(key)))
      entry_ = problem_.fetch_entry(tile_.request, static_cast<int>(key));
  }

  FOVEAL_DEVICE void open_window() {
    const auto key = static_cast<int>(own_key());
    const core::Place place =
        tile_.keys.contains(key) ? problem_.place(tile_.request, key, entry_) : core::Place{};
    RowAddresses addresses{};
    if (place.exists()) {
      const core::KvCache& cache = layout_.sources[source_of(key)].cache;
      addresses = {cache.row(place, tile_.kv_head), problem_.is_latent
                                                        ? cache.scales(place, tile_.kv_head)
                                                        : problem_.v.row(place, tile_.kv_head)};
    }
    const uint32_t present = __ballot_sync(kAllLanes, place.exists());
    __syncthreads();  // Others may still be skipping through the last window.
    table()[threadIdx.x] = addresses;
    if (lane_index() == 0) control_.present[threadIdx.x / kWarpSize] = present;
    fetch_entry(own_key() + blockDim.x);
    __syncthreads();
  }

  FOVEAL_DEVICE Source::Index source_of(int key) const {
    return problem_.is_extra(tile_.request, key) ? Source::kExtra : Source::kKeys;
  }

  /// Moves past the next block that has any key.
  FOVEAL_DEVICE BufferNote next_block() {
    while (next_key_ < static_cast<uint32_t>(tile_.keys.end)) {
      const auto first_key = static_cast<int>(next_key_);
      const uint32_t position = window_position(next_key_);
      if (position == 0 || first_key <= tile_.keys.begin) open_window();
      const uint32_t* const words = control_.present + position / kWarpSize;
      const uint64_t present = kKeys > kWarpSize
                                   ? uint64_t{words[1]} << kWarpSize | words[0]
                                   : words[0] >> (kKeys < kWarpSize ? position % kWarpSize : 0) & kAllPresent;
      next_key_ += kKeys;
      if (present != 0) return {present, first_key, true, problem_.is_latent};
    }
    return {.is_end = true};
  }

  FOVEAL_DEVICE void refill(int index) {
    BufferNote next = values_due_ ? BufferNote{.has_values = true} : next_block();
    const Source& source = layout_.sources[values_due_ ? Source::kValues : source_of(next.first_key)];
    if (!next.is_end) {
      load(source, buffer(index));
      next.encoding = static_cast<uint32_t>(source.encoding);
      values_due_ = !next.has_values;
    }
    if (lane_index() == 0) note(index) = next;
  }

  /// The keys or values of the last block that `next_block` gave.
  FOVEAL_DEVICE void load(const Source& source, tile::Swizzled<kKeys> target) const {
    const RowAddresses* const rows = table() + window_position(next_key_ - kKeys);
    const auto elements = [&](int row) { return values_due_ ? rows[row].value_or_scales : rows[row].key; };
    const int columns = source.cache.width;
    if (!source.is_copied) {
      for_own_rows(
          [&](int row) { convert_row(source, elements(row), rows[row].value_or_scales, target, row); });
    } else if (source.encoding != tile::Encoding::k16Bit) {
      visit_encoding(source.encoding, [&]<tile::Encoding kEncoding, int kColumns>() {
        for_own_rows([&](int row) {
          Loader<kColumns>(target, row)
              .template copy_quantised<kEncoding>(elements(row), rows[row].value_or_scales,
                                                  kEncoding == tile::Encoding::kE4m3 ? columns : kColumns);
        });
      });
    } else if (columns != kWidth) {
      for_own_rows([&](int row) { Loader<kWidth>(target, row).copy(elements(row), columns); });
    } else {
#pragma unroll 1
      for (int row = first_own_row(); row < kPassRows; row += blockDim.x / kRowLanes) {
        // A read after a copy would wait for it to be issued.
        const uint8_t* starts[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) starts[pass] = elements(row + pass * kPassRows);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
          Loader<kWidth>(target, row + pass * kPassRows).copy(starts[pass]);
      }
    }
  }

  /// Each warp widens the quantised rows that it has copied.
  static FOVEAL_DEVICE void expand(tile::Encoding encoding, tile::Swizzled<kKeys> target) {
    constexpr int kBatch = 4;
    if (encoding == tile::Encoding::k16Bit) return;
    visit_encoding(encoding, [&]<tile::Encoding kEncoding, int kColumns>() {
      for_own_rows([&](int row) { Loader<kColumns>(target, row).template expand<kEncoding, kBatch>(); });
    });
  }

  /// Rows of 512 leave a wider buffer's last panel as it is; the products skip it.
  template <class Visitor>
  static FOVEAL_DEVICE void visit_encoding(tile::Encoding encoding, const Visitor& visit) {
    using enum tile::Encoding;
    if constexpr (kWidth == kPackedWidth) {
      if (encoding == kV32Fp8) return visit.template operator()<kV32Fp8, 576>();
      if (encoding == kV4Fp8) return visit.template operator()<kV4Fp8, 512>();
      if (encoding == kV41Fp8) return visit.template operator()<kV41Fp8, 512>();
      if (encoding == kV41Fp4) return visit.template operator()<kV41Fp4, 512>();
    }
    visit.template operator()<kE4m3, kWidth>();
  }

  static FOVEAL_DEVICE int first_own_row() { return static_cast<int>(threadIdx.x / kRowLanes); }

  template <class Body>
  static FOVEAL_DEVICE void for_own_rows(const Body& body) {
#pragma unroll 1
    for (int row = first_own_row(); row < kKeys; row += blockDim.x / kRowLanes) body(row);
  }

  /// The slow path, for any format, width and alignment.
  static FOVEAL_DEVICE void convert_row(const Source& source, const uint8_t* elements, const uint8_t* scales,
                                        tile::Swizzled<kKeys> target, int row) {
    const int columns = elements != nullptr ? source.cache.width : 0;
#pragma unroll 1
    for (int column = threadIdx.x % kRowLanes; column < kWidth; column += kRowLanes) {
      float value = 0;
      if (column < columns) {
        value = source.cache.is_packed() ? core::packed_element(source.packing, elements, scales, column)
                                         : core::load_element(elements, column, source.cache.type);
      }
      ptx::store_shared(target.chunk(row, column / 8) + 2 * (column % 8),
                        static_cast<uint16_t>(ptx::pack<kType>(value, 0)));
    }
  }

  const core::AttentionProblem& problem_;
  const AttentionLayout& layout_;
  const core::Tile& tile_;
  StreamControl& control_;
  core::IndexEntry entry_;  ///< Of this thread's key in the next window.
  uint32_t next_key_;

  int current_ = 0;
  bool values_due_ = false;
};

}  // namespace foveal::cuda::sm80
