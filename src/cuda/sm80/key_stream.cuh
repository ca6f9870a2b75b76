// A tile's keys and values, on their way through a ring of shared-memory buffers.
//
//   entries of the page table or index list    one a thread, fetched a window ahead
//   table of row addresses                     a window of as many keys as there are threads
//   buffers                                    K0 V0 K1 V1 ..., or K0 K1 ... if values are part of the keys
//
// Blocks start at multiples of their size, so none spans two index lists. Keys outside the tile or without a
// place are rows of zeros, and a block that has no others is skipped. Most windows are plain: all their keys
// are there, 16-bit and seen by every row. Their buffers take a short path, and have no notes.
#pragma once

#include "cuda/pipeline/key_walk.cuh"
#include "cuda/sm80/attention_layout.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm80 {

/// What a buffer holds, in one byte.
struct Contents {
  enum Bit : uint32_t { kKeys = 1, kValues = 2, kEnd = 4, kNote = 8 };
  static constexpr int kEncodingShift = 4;

  uint32_t bits;

  FOVEAL_DEVICE bool has(Bit bit) const { return (bits & bit) != 0; }
  FOVEAL_DEVICE tile::Encoding encoding() const {
    return static_cast<tile::Encoding>(bits >> kEncodingShift & 15);
  }
};

/// A tile, and what follows from it for all its blocks of keys.
struct TileFacts {
  pipeline::ListedTile tile;
  float scale;                     ///< What the softmax multiplies scores by.
  unsigned cancelled[kMostWarps];  ///< A bit for each of a warp's rows that is left to the repair.
};

template <int kKeys>
struct StreamControl {
  pipeline::BlockHeader<kKeys> notes[kMostBuffers];
  // Of the window.
  uint8_t readers[kMostWarps * kWarpSize];
  uint32_t present[kMostWarps];
  uint32_t window_start;
};

/// All threads of the block call every method.
template <DType kType, int kShapeIndex>
class KeyStream {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr int kKeys = kShape.key_block;
  static constexpr int kWidth = kShape.width;
  static constexpr int kRowLanes = 8;
  /// The rows that the largest block copies at once.
  static constexpr int kPassRows = core::lesser(kShape.most_warps * kWarpSize / kRowLanes, kKeys);
  static constexpr int kPasses = kKeys / kPassRows;

 public:
  using Buffer = tile::SharedTile<kType, kKeys, kWidth>;
  using Note = pipeline::BlockHeader<kKeys>;

  FOVEAL_DEVICE KeyStream(const core::AttentionProblem& problem, const AttentionLayout& layout,
                          const pipeline::Gathers& gathers, const pipeline::ListedTile& tile,
                          StreamControl<kKeys>& control)
      : problem_(problem),
        layout_(layout),
        gathers_(gathers),
        tile_(tile),
        control_(control),
        next_key_(tile_.keys.begin / kKeys * kKeys) {
    fetch_entry(own_key());
  }

  /// Gives up the current buffer for refilling and waits for the next. The first few hold nothing.
  FOVEAL_DEVICE Contents advance() {
    const int freed = current_;
    current_ = current_ + 1 < layout_.buffers ? current_ + 1 : 0;
    const Contents contents{history_ >> 8 * (layout_.buffers - 2)};
    static_assert(kMostBuffers == 4);
    ptx::wait_for_copies<2>();
    ptx::wait_for_copies_if<1>(layout_.buffers < 4);
    ptx::wait_for_copies_if<0>(layout_.buffers < 3);
    expand(contents.encoding(), buffer());
    __syncthreads();
    refill(freed);
    ptx::commit_copies();
    return contents;
  }

  FOVEAL_DEVICE const Note& note() const { return control_.notes[current_]; }
  FOVEAL_DEVICE Buffer buffer() const { return buffer(current_); }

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
  static FOVEAL_DEVICE auto loader(Buffer target, int row) {
    return tile::RowLoader<tile::SharedTile<kType, kKeys, kColumns>, kRowLanes>(
        target.template part<kColumns>(), row, fresh_thread_index());
  }

  static FOVEAL_DEVICE Buffer buffer(int index) { return {{memory() + index * Buffer::kBytes}}; }
  FOVEAL_DEVICE RowAddresses* table() const {
    return reinterpret_cast<RowAddresses*>(&dynamic_shared<uint8_t>() + layout_.table_offset);
  }

  /// Windows start at multiples of the number of threads, a power of two.
  static FOVEAL_DEVICE uint32_t window_position(uint32_t key) { return key & (blockDim.x - 1); }
  FOVEAL_DEVICE uint32_t own_key() const {
    return next_key_ - window_position(next_key_) + fresh_thread_index();
  }

  /// A key past 2^31 turns negative, and so lies outside the tile.
  FOVEAL_DEVICE void fetch_entry(uint32_t key) {
    if (tile_.keys.contains(static_cast<int>(key)))
      entry_ = span_of(static_cast<int>(key)).fetch_entry(problem_, 0);
  }

  /// A window may cross from one list to the next, so each thread walks its own key.
  FOVEAL_DEVICE pipeline::KeySpan span_of(int key) const { return {gathers_, tile_, key, 1}; }

  FOVEAL_DEVICE void open_window() {
    const auto key = static_cast<int>(own_key());
    // A contiguous cache may have skipped windows since the entry was made.
    const auto [place, readers] =
        span_of(key).find(problem_, 0, tile_.keys.contains(key) ? entry_ : pipeline::kNoEntry);
    RowAddresses addresses{};
    if (place.exists()) {
      const core::KvCache& cache = layout_.sources[source_of(key)].cache;
      addresses = {cache.row(place, tile_.kv_head), problem_.is_latent
                                                        ? cache.scales(place, tile_.kv_head)
                                                        : problem_.v.row(place, tile_.kv_head)};
    }
    const uint32_t present = __ballot_sync(kAllLanes, place.exists());
    table()[fresh_thread_index()] = addresses;
    control_.readers[fresh_thread_index()] = readers;
    if (lane_index() == 0) control_.present[fresh_thread_index() / kWarpSize] = present;
    fetch_entry(own_key() + blockDim.x);
    const bool is_plain =
        layout_.has_plain_windows & (readers == pipeline::kAllReaders) & tile_.unmasked.contains(key);
    if (fresh_thread_index() == 0) control_.window_start = key;
    if (__syncthreads_and(is_plain) == 0) return;
    // A contiguous cache keeps this table for all the plain windows that follow.
    const uint32_t plain_end = min(tile_.keys.end, tile_.unmasked.end);
    const uint32_t keys =
        layout_.is_contiguous ? plain_end - window_position(plain_end) - next_key_ : blockDim.x;
    plain_buffers_ = keys / kKeys * (problem_.is_latent ? 1 : 2);
  }

  FOVEAL_DEVICE Source::Index source_of(int key) const {
    return problem_.is_extra(tile_.request, key) ? Source::kExtra : Source::kKeys;
  }

  /// Moves past the next block that has any key, unless it opens a plain window. False if there is none.
  FOVEAL_DEVICE bool next_block() {
    for (bool has_skipped = false; next_key_ < static_cast<uint32_t>(tile_.keys.end); has_skipped = true) {
      const auto first_key = static_cast<int>(next_key_);
      const uint32_t position = window_position(next_key_);
      if (position == 0 || first_key <= tile_.keys.begin) {
        if (has_skipped) __syncthreads();  // Others may still be skipping through the last window.
        open_window();
        if (plain_buffers_ > 0) break;
      }
      const uint32_t* const words = control_.present + position / kWarpSize;
      const uint32_t present = kKeys >= kWarpSize
                                   ? words[0] | words[kKeys > kWarpSize ? 1 : 0]
                                   : words[0] >> position % kWarpSize & ~(~0U << kKeys % kWarpSize);
      next_key_ += kKeys;
      if (present != 0) return true;
    }
    return false;
  }

  FOVEAL_DEVICE void refill(int index) {
    const bool values_due = (history_ & (Contents::kKeys | Contents::kValues)) == Contents::kKeys;
    history_ = history_ << 8 | (values_due ? Contents::kValues
                                           : Contents::kKeys | (problem_.is_latent ? Contents::kValues : 0));
    // Without the votes, the compiler moves much of the long path ahead of the branch.
    if (__all_sync(kAllLanes, plain_buffers_ == 0)) {
      const bool has_block = values_due || next_block();
      if (__all_sync(kAllLanes, plain_buffers_ == 0)) return refill_with_care(index, values_due, has_block);
    }
    --plain_buffers_;
    next_key_ += values_due ? 0 : kKeys;
    copy_plain(buffer(index), values_due);
  }

  FOVEAL_DEVICE void refill_with_care(int index, bool values_due, bool has_block) {
    if (!has_block) {
      history_ = history_ >> 8 << 8 | Contents::kEnd;
      return;
    }
    const auto first_key = static_cast<int>(next_key_ - kKeys);
    const Source& source = layout_.sources[values_due ? Source::kValues : source_of(first_key)];
    load(source, buffer(index), values_due);
    history_ |= Contents::kNote | static_cast<uint32_t>(source.encoding) << Contents::kEncodingShift;
    const unsigned thread = fresh_thread_index();
    if (thread >= kKeys) return;
    Note& note = control_.notes[index];
    note.readers[thread] = control_.readers[window_position(first_key) + thread];
    const bool is_on_edge = (first_key < tile_.unmasked.begin) | (first_key > tile_.unmasked.end - kKeys);
    if (thread == 0) note.facts = pipeline::BlockFacts{first_key, false, is_on_edge};
  }

  /// Of the last block that was begun.
  FOVEAL_DEVICE const RowAddresses* block_rows() const {
    return table() + window_position(next_key_ - kKeys);
  }

  FOVEAL_DEVICE void copy_plain(Buffer target, bool values_due) const {
    const auto* const starts = &block_rows()->key + (values_due ? 1 : 0);
    const int columns = values_due ? problem_.value_dim : problem_.key_dim;
    const uint32_t keys_on = ((next_key_ - kKeys) & -blockDim.x) - control_.window_start;
    const int64_t offset = keys_on * (values_due ? problem_.v.row_stride : problem_.k.row_stride);
    const unsigned thread = fresh_thread_index();
#pragma unroll 1
    for (int row = thread / kRowLanes; row < kPassRows; row += blockDim.x / kRowLanes) {
      // A read after a copy would wait for it to be issued.
      const uint8_t* sources[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) sources[pass] = starts[2 * (row + pass * kPassRows)];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint8_t* const source = sources[pass] + offset;
        __builtin_assume(source != nullptr);
        const int below = pass * kPassRows;
        const tile::RowLoader<Buffer, kRowLanes> upper(target, row + below % 8, thread);
        upper.below(below / 8 * 8).copy(source, columns);
      }
    }
  }

  FOVEAL_DEVICE void load(const Source& source, Buffer target, bool values_due) const {
    const RowAddresses* const rows = block_rows();
    const auto elements = [&](int row) { return values_due ? rows[row].value_or_scales : rows[row].key; };
    const int columns = source.cache.width;
    if (!source.is_copied) {
      for_own_rows(
          [&](int row) { convert_row(source, elements(row), rows[row].value_or_scales, target, row); });
    } else if (source.encoding != tile::Encoding::k16Bit) {
      visit_encoding(source.encoding, [&]<tile::Encoding kEncoding, int kColumns>() {
        for_own_rows([&](int row) {
          loader<kColumns>(target, row)
              .template copy_quantised<kEncoding>(elements(row), rows[row].value_or_scales,
                                                  kEncoding == tile::Encoding::kE4m3 ? columns : kColumns);
        });
      });
    } else {
      for_own_rows([&](int row) { loader<kWidth>(target, row).copy(elements(row), columns); });
    }
  }

  /// Each warp widens the quantised rows that it has copied.
  static FOVEAL_DEVICE void expand(tile::Encoding encoding, Buffer target) {
    constexpr int kAtOnce = 4;
    if (encoding == tile::Encoding::k16Bit) return;
    __syncwarp();
    visit_encoding(encoding, [&]<tile::Encoding kEncoding, int kColumns>() {
      for_own_rows([&](int row) { loader<kColumns>(target, row).template expand<kEncoding, kAtOnce>(); });
    });
  }

  /// Rows of 512 leave a wider buffer's last panel as it is; the products skip it.
  template <class Visitor>
  static FOVEAL_DEVICE void visit_encoding(tile::Encoding encoding, const Visitor& visit) {
    if constexpr (kWidth == kPackedWidth) {
      const auto visit_own_width = [&]<tile::Encoding kEncoding>() {
        visit.template operator()<kEncoding, tile::kLayoutOf<kEncoding, kWidth>.width>();
      };
      if (tile::visit_packed<576>(encoding, visit_own_width)) return;
      if (tile::visit_packed<512>(encoding, visit_own_width)) return;
    }
    visit.template operator()<tile::Encoding::kE4m3, kWidth>();
  }

  static FOVEAL_DEVICE int first_own_row() { return static_cast<int>(fresh_thread_index() / kRowLanes); }

  template <class Body>
  static FOVEAL_DEVICE void for_own_rows(const Body& body) {
#pragma unroll 1
    for (int row = first_own_row(); row < kKeys; row += blockDim.x / kRowLanes) body(row);
  }

  /// The slow path, for any format, width and alignment.
  static FOVEAL_DEVICE void convert_row(const Source& source, const uint8_t* elements, const uint8_t* scales,
                                        Buffer target, int row) {
    const int columns = elements != nullptr ? source.cache.width : 0;
#pragma unroll 1
    for (int column = fresh_thread_index() % kRowLanes; column < kWidth; column += kRowLanes) {
      float value = 0;
      if (column < columns) {
        value = source.cache.is_packed()
                    ? core::packed_element(source.cache.packing, elements, scales, column)
                    : core::load_element(elements, column, source.cache.type);
      }
      ptx::store_shared(target.chunk(row, column / 8) + 2 * (column % 8),
                        static_cast<uint16_t>(ptx::pack<kType>(core::saturated(value, kType), 0)));
    }
  }

  const core::AttentionProblem& problem_;
  const AttentionLayout& layout_;
  const pipeline::Gathers& gathers_;
  const pipeline::ListedTile& tile_;
  StreamControl<kKeys>& control_;
  int entry_ = 0;  ///< Of this thread's key in the next window.
  uint32_t next_key_;

  int current_ = 0;
  int plain_buffers_ = 0;  ///< That the window has left.
  uint32_t history_ = 0;   ///< The contents of the buffers, the last one filled lowest.
};

}  // namespace foveal::cuda::sm80
