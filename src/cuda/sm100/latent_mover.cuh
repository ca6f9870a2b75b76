// The latent kernel's eight warps that fill its buffers, eight rows each.
#pragma once

#include <algorithm>

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/sm100/latent_pipeline.cuh"
#include "cuda/sm100/latent_reading.cuh"

namespace foveal::cuda::sm100::latent {

/// Where gather4 can't serve, four lanes share a row. Each takes two chunks of every panel, and of the tail.
template <DType kType, int kBlocks>
class Mover {
 public:
  FOVEAL_DEVICE Mover(const core::AttentionProblem& problem, const pipeline::Gathers& gathers,
                      const Readings& readings)
      : problem_(problem),
        gathers_(gathers),
        readings_(readings),
        first_row_((warp_index() - kSoftmaxWarps) * kWarpRows) {}

  FOVEAL_DEVICE void run() {
    for_each_step<kBlocks>([&](const Step& step, Content content, const auto& release) {
      const pipeline::ListedTile& tile = shared<kBlocks>().tiles[step.tile];
      if (content == Content::kQueries) {
        const uint8_t* const source = pipeline::query_source(problem_, tile, own_row()).row_of(lane_index());
        const uint8_t* const tail =
            pipeline::query_source(problem_, tile, own_row(), true).row_of(lane_index());
        release();
        return copy_queries(source, tail);
      }
      const int list = warp_uniform<int>(step.list);
      const Reading& reading = readings_.of_list[list];
      if (reading.gathers) {
        const int4 upper = reinterpret_cast<const int4*>(step.rows + first_row_)[0];
        const int4 lower = reinterpret_cast<const int4*>(step.rows + first_row_)[1];
        release();
        return gather_keys(reading, upper, lower);
      }
      const core::KvCache& cache = gathers_.of_list[list].cache;
      const core::Place place = cache.place_of_slot(step.rows[own_row()]);
      const int head = tile.kv_head;
      release();
      expand_keys(reading, place.exists() ? cache.row(place, head) : nullptr, cache.scales(place, head));
    });
  }

 private:
  static constexpr int kWarpRows = kKeys / kMoverWarps;
  static constexpr int kRowLanes = kWarpSize / kWarpRows;
  static constexpr int kSlots = Shared<kBlocks>::kSlots;
  /// Here the tail counts as one more slot.
  static constexpr int kTail = kSlots;

  /// A lane's 16 codes of a slot, and the word that holds their scale.
  struct Held {
    uint4 codes;
    uint32_t scales;
  };

  FOVEAL_DEVICE int own_row() const { return first_row_ + lane_index() / kRowLanes; }
  static FOVEAL_DEVICE int lane_in_row() { return lane_index() % kRowLanes; }
  FOVEAL_DEVICE bool has_tail() const { return problem_.key_dim > kValueDim; }

  FOVEAL_DEVICE Share share_of_keys() const {
    return kBlocks == 1 ? Share::of_whole_rows(has_tail())
                        : Share::of_half(ptx::rank_in_cluster(), has_tail());
  }

  static FOVEAL_DEVICE int column_of(const Share& share, int slot) {
    return slot == kTail ? kValueDim : share.column(slot);
  }

  static FOVEAL_DEVICE bool holds(const Share& share, int slot, int chunk) {
    return slot != kTail || (share.tail_halves >> chunk / 4 & 1) != 0;
  }

  FOVEAL_DEVICE SharedAddress chunk_of(Buffer buffer, const Share& share, int slot, int chunk) const {
    if (slot != kTail) return buffer.panel(slot).chunk(own_row(), chunk);
    return buffer.tail().chunk(own_row() + (share.tail_halves == 3 ? chunk / 4 * kKeys : 0), chunk % 4);
  }

  FOVEAL_DEVICE Buffer free_buffer() const {
    shared<kBlocks>().keys_free.wait_for_last_lap(position_, "keys_free");
    __syncwarp();
    return shared<kBlocks>().buffer(position_);
  }

  FOVEAL_DEVICE void hand_over() {
    tile::Barrier& ready = shared<kBlocks>().keys_ready[position_];
    ptx::mbarrier_expect_copies(ready.address());
    ready.arrive_as_warp();
    position_.advance();
  }

  /// Calls `visit(its place, its byte counted from column `first`)` for the lane's chunks from there on.
  template <class Visitor>
  FOVEAL_DEVICE void for_each_chunk(Buffer buffer, const Share& share, int first,
                                    const Visitor& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * (kSlots + 1); ++i) {
      const int slot = i / 2;
      const int chunk = lane_in_row() + i % 2 * kRowLanes;
      const int column = column_of(share, slot) - first;
      if (column >= 0 && holds(share, slot, i % 2 * kRowLanes))
        visit(chunk_of(buffer, share, slot, chunk), 2 * column + chunk * tile::kChunkBytes);
    }
  }

  FOVEAL_DEVICE void copy_queries(const uint8_t* source, const uint8_t* tail) {
#pragma unroll 1
    for (int part = 0; part < kBlocks; ++part) {
      const Share share =
          kBlocks == 1 ? Share::of_whole_rows(has_tail()) : Share::of_both_halves(part, has_tail());
      for_each_chunk(free_buffer(), share, 0, [&](SharedAddress target, int byte) {
        ptx::copy_async(target, (byte < 2 * core::kTailColumn ? source : tail) + byte, source != nullptr);
      });
      hand_over();
    }
  }

  FOVEAL_DEVICE void gather_keys(const Reading& reading, int4 upper, int4 lower) {
    const Share share = share_of_keys();
    const Buffer buffer = free_buffer();
    tile::Barrier& ready = shared<kBlocks>().keys_ready[position_];
    const auto gather = [&](auto panel, int row, const CUtensorMap& map, int column) {
      ptx::gather_rows(panel.line(row), map, ready.address(), column, upper);
      ptx::gather_rows(panel.line(row + 4), map, ready.address(), column, lower);
    };
    static_assert(kWarpRows == 8);
    if (ptx::elect_one()) {
      ready.arrive_expecting(kWarpRows * 2 * problem_.key_dim / kBlocks);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        gather(buffer.panel(slot), first_row_, reading.panels, share.column(slot));
#pragma unroll
      for (int place = 0; place < 2 / kBlocks; ++place) {
        const int half = kBlocks == 1 ? place : ptx::rank_in_cluster();
        if (has_tail())
          gather(buffer.tail(), place * kKeys + first_row_, reading.tails, kValueDim + 32 * half);
      }
    }
    position_.advance();
  }

  /// Of the lane's codes in a slot, in bytes from the row's first scale.
  static FOVEAL_DEVICE int scale_offset(const Reading& reading, int column) {
    return column >> reading.group_bits << (reading.layout.scale_type == core::ScaleType::kFloat32 ? 2 : 0);
  }

  static FOVEAL_DEVICE Held fetch(const Reading& reading, const uint8_t* row, const uint8_t* scales,
                                  int column) {
    Held held{};
    if (row == nullptr || column >= reading.layout.codes) return held;
    if (reading.layout.code_bits == 8) {
      held.codes = __ldg(reinterpret_cast<const uint4*>(row + column));
    } else {
      const uint2 nibbles = __ldg(reinterpret_cast<const uint2*>(row + column / 2));
      held.codes = {nibbles.x, 0, nibbles.y, 0};
    }
    if (reading.layout.scale_bytes > 0)
      held.scales = __ldg(reinterpret_cast<const uint32_t*>(scales + (scale_offset(reading, column) & ~3)));
    return held;
  }

  static FOVEAL_DEVICE float scale_of(const Reading& reading, uint32_t word, int column) {
    const core::ScaleType type = reading.layout.scale_type;
    const uint32_t code = word >> scale_offset(reading, column) % 4 * 8 & 0xFF;
    const float small = type == core::ScaleType::kE8m0
                            ? core::from_e8m0(code)
                            : ptx::unpack<DType::kFloat16>(ptx::e4m3_to_fp16<0>(code)).x;
    return reading.layout.scale_bytes == 0     ? 1
           : type == core::ScaleType::kFloat32 ? __uint_as_float(word)
                                               : small;
  }

  /// Codes are read before the buffer is free, and 16-bit columns land while the codes are converted.
  FOVEAL_DEVICE void expand_keys(const Reading& reading, const uint8_t* row, const uint8_t* scales) {
    const core::PackedLayout& layout = reading.layout;
    const Share share = share_of_keys();
    const int chunk = 2 * lane_in_row();
    Held held[kSlots + 1];
#pragma unroll
    for (int slot = 0; slot <= kSlots; ++slot)
      held[slot] = fetch(reading, row, scales, column_of(share, slot) + 8 * chunk);

    const Buffer buffer = free_buffer();
    for_each_chunk(buffer, share, layout.codes, [&](SharedAddress target, int byte) {
      ptx::copy_async(target, row + layout.tail_offset() + byte, row != nullptr);
    });
#pragma unroll
    for (int slot = 0; slot <= kSlots; ++slot) {
      if (column_of(share, slot) >= layout.codes || !holds(share, slot, chunk)) continue;
      const float scale = scale_of(reading, held[slot].scales, column_of(share, slot) + 8 * chunk);
      uint2 codes[2] = {{held[slot].codes.x, held[slot].codes.y}, {held[slot].codes.z, held[slot].codes.w}};
      if (layout.code_bits == 4) {
        codes[0] = tile::e2m1_to_e4m3(codes[0].x);
        codes[1] = tile::e2m1_to_e4m3(codes[1].x);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ptx::store_shared(chunk_of(buffer, share, slot, chunk + i), tile::dequantize<kType>(codes[i], scale));
    }
    if (kType == DType::kFloat16 && layout.scale_bytes > 0 && layout.codes < layout.width)
      convert_tail(buffer, share, layout);
    ptx::fence_async_proxy();
    hand_over();
  }

  /// A packed row ends in bf16, which is one panel: the last, or the tail.
  FOVEAL_DEVICE void convert_tail(Buffer buffer, const Share& share, const core::PackedLayout& layout) const {
    ptx::commit_copies();
    ptx::wait_for_copies();
    const int slot = has_tail() ? kTail : kSlots - 1;
#pragma unroll 1
    for (int chunk = lane_in_row(); chunk < tile::kLineChunks; chunk += kRowLanes) {
      if (column_of(share, slot) < layout.codes || !holds(share, slot, chunk)) continue;
      const SharedAddress place = chunk_of(buffer, share, slot, chunk);
      ptx::store_shared(place, tile::bf16_to_fp16(ptx::load_shared<uint4>(place)));
    }
  }

  const core::AttentionProblem& problem_;
  const pipeline::Gathers& gathers_;
  const Readings& readings_;
  const int first_row_;
  typename Shared<kBlocks>::Position position_;
};

static_assert(std::ranges::all_of(core::kFormats,
                                  [](const core::FormatRow& row) {
                                    return row.layout.width - row.layout.codes <= tile::kPanelColumns &&
                                           row.layout.codes % tile::kPanelColumns == 0 &&
                                           row.layout.group % 16 == 0 &&
                                           (row.layout.group & (row.layout.group - 1)) == 0;
                                  }),
              "a lane's codes share a scale, and at most one panel is bf16");

}  // namespace foveal::cuda::sm100::latent
