// The two warps that bring blocks: one the keys, and the other the values. They run the same code, since code
// past a kernel's first 64 KB starts cold.
#pragma once

#include "cuda/sm90/dense/pipeline.cuh"
#include "cuda/sm90/dense/row_copies.cuh"
#include "cuda/tile/dequantize.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType, Shape kShape>
class BlockLoader {
 public:
  /// `side` is the index of its `Source`.
  FOVEAL_DEVICE BlockLoader(const Arguments& arguments, Shared<kShape>& shared, int side)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        side_(side),
        ring_(side == 0 ? Ring(shared.keys, shared.key_barriers)
                        : Ring(shared.values, shared.value_barriers)) {}

  FOVEAL_DEVICE void run() {
    if (kShape.takes_short_boxes() && cache().width < width()) [[unlikely]]
      clear_last_panels();
    shared_.for_each_job([&](const Job& job, auto) {
      unmasked_ = {};
      int first_key = warp_uniform(job.first_key);
      core::IndexEntry entry = fetch_box(job, first_key);
#pragma unroll 1
      for (int left = warp_uniform(job.blocks); left > 0; --left, first_key += kBlock, ring_.advance()) {
        const core::Place box = find(job, first_key + box_offset(), entry);
        if (left > 1) entry = fetch_box(job, first_key + kBlock);
        load(job, first_key, box, left == 1);
      }
    });
  }

 private:
  static constexpr int kBlock = kShape.block;
  static constexpr int kMostPanels = core::greater(kShape.key_panels(), kShape.value_panels());
  static constexpr bool kExpands = kShape.element_bytes == 2;
  using Matrix = tile::Swizzled<kBlock>;

  /// A place in either ring.
  class Ring {
   public:
    template <class Buffer, int kStages>
    FOVEAL_DEVICE Ring(const Buffer (&buffers)[kStages], RingBarriers<kStages>& barriers)
        : ready_(&barriers.ready[{}]),
          free_(&barriers.free[{}]),
          buffers_(shared_address(buffers)),
          buffer_bytes_(sizeof(Buffer)),
          stages_(kStages) {}

    FOVEAL_DEVICE int stages() const { return stages_; }
    FOVEAL_DEVICE int stage() const { return place_ >> 1; }
    FOVEAL_DEVICE Matrix matrix(int stage) const { return {buffers_ + stage * buffer_bytes_}; }
    FOVEAL_DEVICE Matrix matrix() const { return matrix(stage()); }
    FOVEAL_DEVICE tile::Barrier& ready() const { return ready_[stage()]; }
    FOVEAL_DEVICE void wait_until_free() const { free_[stage()].wait(~place_ & 1, "block free"); }
    FOVEAL_DEVICE void advance() { place_ = stage() + 1 == stages_ ? ~place_ & 1 : place_ + 2; }

   private:
    tile::Barrier* ready_;
    tile::Barrier* free_;
    SharedAddress buffers_;
    int buffer_bytes_;
    int stages_;
    int place_ = 0;  ///< Twice the stage, plus the lap's parity: a second register would spill.
  };

  FOVEAL_DEVICE bool has_keys() const { return side_ == 0; }
  FOVEAL_DEVICE const Source& source() const { return arguments_.sources[side_]; }
  FOVEAL_DEVICE const core::KvCache& cache() const { return source().cache; }
  FOVEAL_DEVICE int width() const { return has_keys() ? kShape.key_width : kShape.value_width; }
  FOVEAL_DEVICE auto& note() const { return shared_.notes[ring_.stage()]; }

  static FOVEAL_DEVICE bool holds_block(core::Range keys, int first_key) {
    return (keys.begin <= first_key) & (first_key <= keys.end - kBlock);
  }

  /// No box writes the columns past a row's end, and the products read them.
  FOVEAL_DEVICE void clear_last_panels() const {
#pragma unroll 1
    for (int stage = 0; stage < ring_.stages(); ++stage) {
#pragma unroll 1
      for (int byte = lane_index() * tile::kChunkBytes; byte < Matrix::kPanelBytes;
           byte += kWarpSize * tile::kChunkBytes)
        ptx::store_shared(ring_.matrix(stage).line(0, kMostPanels - 1) + byte, uint4{});
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

  /// Starts reading a key's page number. Neither this nor `find` has a branch: each costs some thirty cycles,
  /// and a block's loads have to be under way within a step.
  FOVEAL_DEVICE core::IndexEntry fetch(const Job& job, int key, bool wanted) const {
    const core::IndexArray& table = problem_.batch.page_table;
    const int only_page = problem_.batch.cu_seqlens_k.present() ? 0 : job.tile.request.index;
    const uint8_t* const address = job.pages + problem_.k.page_size.quotient(key) * table.strides[1];
    core::IndexEntry entry{wanted ? only_page : -1, 0};
    ptx::load_global_if(wanted & table.present(), entry.low, address);
    ptx::load_global_if(wanted & table.is_int64, entry.high, address + sizeof(entry.low));
    return entry;
  }

  FOVEAL_DEVICE core::Place find(const Job& job, int key, core::IndexEntry entry) const {
    const bool exists =
        (static_cast<unsigned>(entry.low) < static_cast<unsigned>(problem_.k.pages)) & (entry.high == 0);
    const int position = key + job.tile.request.first_key;
    return {exists ? entry.low : -1,
            problem_.batch.page_table.present() ? problem_.k.page_size.remainder(position) : position};
  }

  /// Of this lane's box in a block.
  FOVEAL_DEVICE int box_offset() const {
    return core::lesser(lane_index() * arguments_.box_rows, kBlock - arguments_.box_rows);
  }

  /// A block has no boxes if the copy engine could bring what is not a number.
  FOVEAL_DEVICE core::IndexEntry fetch_box(const Job& job, int first_key) const {
    return fetch(job, first_key + box_offset(),
                 (arguments_.box_rows > 0) & holds_block(job.readable, first_key));
  }

  FOVEAL_DEVICE void load(const Job& job, int first_key, core::Place box, bool ends_job) {
    const bool is_staged = kExpands && warp_uniform(holds_block(job.staged.keys, first_key));
    const bool has_boxes = is_staged | __all_sync(kAllLanes, box.exists());
    const bool has_codes = !kExpands || (source().has_codes & !is_staged);
    // The tensor cores see threads' writes only after a fence. A loader has to wait for its copies before it
    // can fence, so it leaves that to the consumers where they would expect such a block.
    const bool waits = (kExpands & has_codes) | !(has_boxes | ends_job | arguments_.fences_every_step);
    tile::Barrier& landed = waits ? shared_.landed[side_] : ring_.ready();

    int box_bytes = 0;
    bool has_holes = false;
    if (has_boxes) {
      if (is_staged) box = {0, job.staged.origin + first_key};
      box_bytes = copy_boxes(job.tile, is_staged ? source().staged : source().boxes, box, has_codes, landed);
    } else {
      has_holes = copy_rows(job, first_key, has_codes);
      ptx::mbarrier_expect_copies(landed.address());
    }
    if (has_keys()) write_note(job, first_key, has_holes);
    __syncwarp();
    if (ptx::elect_one()) landed.arrive_expecting(box_bytes);
    if (!waits) return;

    landed.wait(waited_++ % 2, "block landed");
    if constexpr (kExpands) {
      if (has_codes) expand_codes(ring_.matrix(), width());
    }
    ptx::fence_async_proxy();
    ring_.ready().arrive_as_warp();
  }

  /// Lane i has the place of box i. Returns how many bytes will land.
  FOVEAL_DEVICE int copy_boxes(const core::Tile& tile, const Boxes& boxes, core::Place box, bool has_codes,
                               tile::Barrier& landed) const {
    const int head = warp_uniform(tile.kv_head);
    const bool only_tile = tile.request.queries * problem_.group.value() <= kShape.rows();
    const ptx::CachePolicy policy = ptx::cache_policy(warp_uniform(only_tile));
    const auto copy = [&]<int kWidth, int kElementBytes>() {
      constexpr int kBoxColumns = tile::kLineBytes / kElementBytes;
      constexpr int kPanels = core::ceil_div(kWidth, kBoxColumns);
      const auto place_of = [&](int lane) {
        return core::Place{__shfl_sync(kAllLanes, box.page, lane), __shfl_sync(kAllLanes, box.row, lane)};
      };
      const int row_bytes = kShape.takes_short_boxes() ? boxes.row_bytes : kWidth * kElementBytes;
      const CUtensorMap& last = row_bytes % tile::kLineBytes != 0 ? boxes.tail : boxes.map;
      core::Place next = place_of(0);
      ring_.wait_until_free();
#pragma unroll 1
      for (int row = 0, lane = 1; row < kBlock; row += boxes.rows, ++lane) {
        const core::Place place = next;
        next = place_of(lane);
        if (!ptx::elect_one()) continue;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          ptx::copy_box(ring_.matrix().line(row, panel), panel + 1 == kPanels ? last : boxes.map,
                        landed.address(), first_column<kShape>() + panel * kBoxColumns, place.row, head,
                        place.page, policy);
        }
      }
      return kBlock * row_bytes;
    };
    if (kShape.key_width == kShape.value_width || has_keys()) {
      return has_codes ? copy.template operator()<kShape.key_width, 1>()
                       : copy.template operator()<kShape.key_width, 2>();
    }
    return has_codes ? copy.template operator()<kShape.value_width, 1>()
                     : copy.template operator()<kShape.value_width, 2>();
  }

  /// Any layout, with zeros outside the tile's keys. Returns whether a page number was out of range.
  FOVEAL_DEVICE bool copy_rows(const Job& job, int first_key, bool has_codes) const {
    const core::Range wanted =
        core::Range{0, kBlock}.intersect({job.tile.keys.begin - first_key, job.tile.keys.end - first_key});
    const int element_bytes = has_codes ? 1 : 2;
    core::IndexEntry entry = fetch(job, first_key + lane_index(), wanted.contains(lane_index()));
    bool has_holes = false;
    ring_.wait_until_free();
#pragma unroll 1
    for (int first = 0; first < kBlock; first += kWarpSize) {
      const int row = first + lane_index();
      const core::Place place = find(job, first_key + row, entry);
      entry = fetch(job, first_key + row + kWarpSize, wanted.contains(row + kWarpSize));
      const bool is_hole = wanted.contains(row) & !place.exists();
      if (has_keys() & (row < kBlock)) note().readers[row] = is_hole ? 0 : pipeline::kAllReaders;
      has_holes |= is_hole;
      const uint8_t* const own =
          cache().row(place, job.tile.kv_head) + first_column<kShape>() * element_bytes;
      copy_32_rows<kMostPanels>(ring_.matrix(), first, place.exists() ? own : nullptr,
                                (cache().width - first_column<kShape>()) * element_bytes,
                                core::ceil_div(width() * element_bytes, tile::kLineBytes));
    }
    return __any_sync(kAllLanes, has_holes);
  }

  /// A job's first block also finds the keys that all rows see. Blocks among those need no more work.
  FOVEAL_DEVICE void write_note(const Job& job, int first_key, bool has_holes) {
    const core::Tile& tile = job.tile;
    if (has_holes || !holds_block(unmasked_, first_key)) {
      const auto column = [&](int key) {
        return static_cast<uint8_t>(core::lesser(core::greater(key - first_key, 0), kBlock));
      };
      core::Range common = problem_.mask.before_matrix(tile.request);
      const core::Range queries = problem_.queries_of(tile.rows);
#pragma unroll 1
      for (int left = warp_uniform(queries.size()); left > 0; left -= kWarpSize) {
        const int query = queries.end - core::greater(left - lane_index(), 1);
        const core::Range keys = problem_.mask.keys_by(job.mask, tile.request, query).intersect(tile.keys);
        note().windows[query % note().kWindows] = {column(keys.begin), column(keys.end)};
        if (kShape.notes_seen_keys()) job.sees_keys[query % sizeof(job.sees_keys)] = !keys.empty();
        common = {core::greater(common.begin, keys.begin), core::lesser(common.end, keys.end)};
      }
      unmasked_ = {__reduce_max_sync(kAllLanes, common.begin), __reduce_min_sync(kAllLanes, common.end)};
    }
    if (lane_index() != 0) return;
    note().facts = {.first_key = first_key,
                    .is_on_edge = has_holes || !holds_block(unmasked_, first_key),
                    .mark = has_holes};
  }

  /// In place. A lane takes whole rows, from right to left, so that it overwrites only codes that it has
  /// read.
  static FOVEAL_RARE_DEVICE void expand_codes(Matrix block, int width) {
#pragma unroll 1
    for (int row = lane_index(); row < kBlock; row += kWarpSize) {
      int chunk = width / tile::kChunkBytes - 1;
      auto next = ptx::load_shared<uint4>(block.chunk(row, chunk));
#pragma unroll 2
      for (; chunk >= 0; --chunk) {
        const uint4 codes = next;
        next = ptx::load_shared<uint4>(block.chunk(row, core::greater(chunk - 1, 0)));
        const SharedAddress target = block.chunk(row, 2 * chunk);
        ptx::store_shared(target, tile::widen_e4m3<kType>({codes.x, codes.y}));
        ptx::store_shared(target ^ tile::kChunkBytes, tile::widen_e4m3<kType>({codes.z, codes.w}));
      }
    }
  }

  const Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kShape>& shared_;
  const int side_;
  Ring ring_;
  uint32_t waited_ = 0;  ///< For so many blocks.
  core::Range unmasked_;
};

}  // namespace foveal::cuda::sm90::dense
