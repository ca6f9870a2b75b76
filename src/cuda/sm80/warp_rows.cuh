// One warp's share of a tile: its query rows, their running softmax, and its columns of their output.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm80/cancellation.cuh"
#include "cuda/sm80/key_stream.cuh"
#include "cuda/tile/general_scores.cuh"
#include "cuda/tile/leg_fold.cuh"
#include "cuda/tile/mask.cuh"

namespace foveal::cuda::sm80 {

template <DType kType, int kShapeIndex>
class WarpRows {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr int kKeys = kShape.key_block;
  static constexpr int kFragments = kShape.row_fragments;
  static constexpr int kColumnWarps = kShape.column_warps;
  static constexpr int kQuerySteps = kShape.query_steps();
  static constexpr int kRegisterSteps = kShape.register_steps;
  static constexpr int kColumns = kShape.value_width / kColumnWarps;
  static constexpr int kQueryBytes = kShape.query_bytes();
  static constexpr int kExchangeBytes = kShape.exchange_bytes();
  static constexpr int kWidth = kShape.width;

  static constexpr int kKeySteps = kKeys / 16;
  static constexpr int kPanelSteps = tile::kPanelColumns / 16;
  /// Of a 16-byte vector in each lane.
  static constexpr int kVectorBytes = kWarpSize * tile::kChunkBytes;

  using Layout = tile::QuadLayoutThat<(kColumnWarps > 1)>;
  using Buffer = tile::SharedTile<kType, kKeys, kWidth>;
  using Note = pipeline::BlockHeader<kKeys>;
  using Scores = float[kFragments][kKeys / 2];

 public:
  FOVEAL_DEVICE WarpRows(const core::AttentionProblem& problem, const AttentionLayout& layout,
                         const TileFacts& facts)
      : problem_(problem), layout_(layout), facts_(facts), tile_(facts.tile) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      load_queries(f);
      tile::fill(sums_[f], 0);
    }
  }

  /// Before the tile, while registers are free.
  static FOVEAL_RARE_DEVICE void note_cancelled(const core::AttentionProblem& problem, TileFacts& facts) {
    constexpr int kRows = kFragments * tile::kWarpRows;
    static_assert(kRows <= kWarpSize);
    const int row = facts.tile.rows.begin + row_warp() * kRows + lane_index() % kRows;
    facts.cancelled[warp()] = __ballot_sync(kAllLanes, may_have_cancelled<kType>(problem, facts.tile, row));
  }

  /// A warp without rows only helps to load.
  FOVEAL_DEVICE bool has_rows() const {
    return row_warp(fresh_thread_index()) * kFragments * tile::kWarpRows < tile_.rows.size();
  }

  /// Turns a block of keys into weights. Without a note, its scores are plain and all rows see it whole.
  FOVEAL_DEVICE void weigh(Buffer keys, bool has_note, const Note& note) {
    has_keys_ = true;
    Scores scores;
    multiply_keys(keys, scores);
    if constexpr (kColumnWarps > 1) add_other_columns(scores[0]);
    if (has_note) [[unlikely]] {
      if (!is_scaled_late(problem_)) {
#pragma unroll
        for (int f = 0; f < kFragments; ++f)
          tile::modify_scores<Layout>(scores[f], problem_, tile_, first_row(f), note.facts.first_key);
      }
      mask(scores, note);
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      float rescale[2];
      if (softmax_[f].update(scores[f], facts_.scale, rescale)) tile::scale_rows(sums_[f], rescale);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step)
        tile::pack_fragment<kType>(weights_[f][step], scores[f], step);
    }
    if (problem_.dropout.enabled()) drop(note.facts.first_key);
  }

  /// Adds the values under the last weights. Columns past `value_dim` may gather anything; they are never
  /// stored.
  FOVEAL_DEVICE void accumulate(Buffer values) {
    constexpr int kSureColumns = 128;
    const SharedAddress own = values.from_panel(first_column() / tile::kPanelColumns).fragment(0, 0);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      if (16 * step == kSureColumns && kColumnWarps == 1 && problem_.value_dim <= kSureColumns) break;
#pragma unroll
      for (int key_step = 0; key_step < kKeySteps; ++key_step) {
        uint32_t right[4];
        ptx::load_matrices<true>(right, moved(own, key_step, step));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) multiply(sums_[f] + 8 * step, weights_[f][key_step], right);
      }
    }
  }

  /// `staging` has `kStoreStagingBytes` for each warp.
  FOVEAL_DEVICE void finish(const core::Partials& partials, SharedAddress staging) {
    bool needs_repair = false;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      float factors[2];
      core::SoftmaxState state = softmax_[f].state();
      const unsigned cancelled = facts_.cancelled[fresh_thread_index() / kWarpSize];
      if ((cancelled >> (f * tile::kWarpRows + tile::row_of_lane()) & 1) != 0)
        state.sum = core::not_a_number();
      tile::finish_rows<kType>(problem_, partials, tile_, first_row(f), state, facts_.scale, has_keys_,
                               factors, first_column());
      tile::scale_rows(sums_[f], factors);
      needs_repair |= tile::store_rows<kType, true>(problem_, partials, tile_, first_row(f), first_column(),
                                                    sums_[f], staging + warp() * tile::kStoreStagingBytes);
    }
#pragma unroll 1
    for (int f = 0; f < kFragments; ++f)
      tile::fold_and_repair<kType, kColumns>(problem_, partials, tile_, first_row(f), first_column(),
                                             needs_repair);
  }

 private:
  static FOVEAL_DEVICE int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  static FOVEAL_DEVICE int row_warp(unsigned thread = threadIdx.x) {
    return static_cast<int>(thread / kWarpSize / kColumnWarps);
  }
  static FOVEAL_DEVICE int column_warp() { return static_cast<int>(threadIdx.x / kWarpSize % kColumnWarps); }
  static FOVEAL_DEVICE int first_column() { return column_warp() * kColumns; }

  FOVEAL_DEVICE int first_row(int fragment, unsigned thread = threadIdx.x) const {
    return tile_.rows.begin + (row_warp(thread) * kFragments + fragment) * tile::kWarpRows;
  }

  /// A thread's vector in an area that gives each warp `bytes`.
  static FOVEAL_DEVICE SharedAddress vector_of(int offset, unsigned thread, int bytes) {
    return shared_address(&dynamic_shared<uint8_t>()) + offset + thread / kWarpSize * bytes +
           thread % kWarpSize * tile::kChunkBytes;
  }

  /// Of this lane's queries that wait in shared memory. With none in registers, there is no room for this.
  FOVEAL_DEVICE SharedAddress waiting_queries() const {
    const unsigned thread = kRegisterSteps == 0 ? fresh_thread_index() : threadIdx.x;
    return vector_of(layout_.queries_offset, thread, kQueryBytes);
  }
  static constexpr __device__ int query_offset(int fragment, int step) {
    return ((step - kRegisterSteps) * kFragments + fragment) * kVectorBytes;
  }

  /// An address in a buffer, moved by steps of 16 keys and of 16 columns. The swizzle makes the latter an
  /// XOR.
  static FOVEAL_DEVICE SharedAddress moved(SharedAddress address, int key_step, int column_step) {
    return (address ^ column_step % kPanelSteps * tile::kStepBytes) +
           column_step / kPanelSteps * Buffer::kPanelBytes + key_step * 16 * tile::kLineBytes;
  }

  /// 16 x 16 times 16 x 16.
  static FOVEAL_DEVICE void multiply(float* sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
    ptx::mma<kType>(sums, left, right[0], right[1]);
    ptx::mma<kType>(sums + 4, left, right[2], right[3]);
  }

  /// Straight from global memory into the left operand's layout. Column warps take the steps in turn.
  FOVEAL_DEVICE void load_queries(int fragment) {
    const int first = 16 * column_warp() + tile::fragment_column(0);
    const SharedAddress waiting = waiting_queries();
    const uint16_t* rows[2] = {};
    int columns[2] = {};
    uint32_t last[2] = {};  // A row of odd width ends in half a pair.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row(fragment) + tile::fragment_row(half);
      if (!tile_.rows.contains(row)) continue;
      const core::QueryRow query = problem_.query_row(tile_.request, tile_.kv_head, row);
      rows[half] = reinterpret_cast<const uint16_t*>(problem_.q.row(query.token, query.head)) + first;
      columns[half] = problem_.key_dim - first;
      if (problem_.key_dim % 2 != 0) last[half] = rows[half][columns[half] - 1];
    }
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = 16 * kColumnWarps * step + 8 * (i / 2);
        pairs[i] = column + 1 == columns[i % 2] ? last[i % 2] : 0;
        if (column + 1 < columns[i % 2]) pairs[i] = *reinterpret_cast<const uint32_t*>(rows[i % 2] + column);
      }
      if (step < kRegisterSteps) {
        memcpy(queries_[fragment][step], pairs, sizeof(pairs));
      } else {
        ptx::store_shared(waiting + query_offset(fragment, step),
                          uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
      }
    }
  }

  FOVEAL_DEVICE void multiply_keys(Buffer keys, Scores& scores) const {
    // Sizes 192 and 512 end a panel early.
    constexpr int kSureColumns = kWidth > 128 ? kWidth - tile::kPanelColumns : kWidth;
    const int lane = lane_index();
    const SharedAddress waiting = waiting_queries();
    const SharedAddress own = keys.chunk(lane % 8 + lane / 16 * 8, 2 * column_warp() + lane / 8 % 2);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) tile::fill(scores[f], 0);
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) {
      if (16 * kColumnWarps * step == kSureColumns && problem_.key_dim <= kSureColumns) break;
      uint32_t left[kFragments][4];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (step < kRegisterSteps) {
          memcpy(left[f], queries_[f][step], sizeof(left[f]));
        } else {
          const auto pairs = ptx::load_shared<uint4>(waiting + query_offset(f, step));
          memcpy(left[f], &pairs, sizeof(left[f]));
        }
      }
#pragma unroll
      for (int key_step = 0; key_step < kKeySteps; ++key_step) {
        uint32_t right[4];
        ptx::load_matrices(right, moved(own, key_step, kColumnWarps * step));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) multiply(scores[f] + 8 * key_step, left[f], right);
      }
    }
  }

  /// The sums form the same tree in every column warp, so all get the same bits and the same softmax.
  FOVEAL_DEVICE void add_other_columns(float (&scores)[kKeys / 2]) const {
    static_assert(kFragments == 1 && kColumnWarps <= 4);
    const auto vector = [&](int partner, int i) {
      return vector_of(layout_.exchange_offset, threadIdx.x ^ partner * kWarpSize, kExchangeBytes) +
             i / 4 * kVectorBytes;
    };
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    const auto own = [&](int i) { return float4{scores[i], scores[i + 1], scores[i + 2], scores[i + 3]}; };
    const auto other = [&](int partner, int i) { return ptx::load_shared<float4>(vector(partner, i)); };
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) ptx::store_shared(vector(0, i), own(i));
    ptx::sync_threads(1 + row_warp(), kColumnWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
      float4 sum = add(own(i), other(1, i));
      if constexpr (kColumnWarps == 4) sum = add(sum, add(other(2, i), other(3, i)));
      memcpy(scores + i, &sum, sizeof(sum));
    }
  }

  FOVEAL_DEVICE void mask(Scores& scores, const Note& note) const {
    if (kShape.takes_biases() && note.facts.is_on_edge && problem_.mask.has_biases()) [[unlikely]] {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) add_biases(scores[f], f, note.facts.first_key);
    }
    if (__all_sync(kAllLanes, (note.some_readers(fresh_thread_index()) == ~0U) & !note.facts.is_on_edge))
        [[likely]]
      return;
    constexpr int kOwnKeys = kKeys / 4;
    static_assert(2 * kFragments * kOwnKeys <= 64);
    std::conditional_t<(2 * kFragments * kOwnKeys > 32), uint64_t, uint32_t> seen = 0;
#pragma unroll 1
    for (int own = 2 * kFragments - 1; own >= 0; --own) {
      const int row = first_row(0, fresh_thread_index()) + 8 * own + Layout::row(0);
      uint32_t keys = note.template listed_by<Layout, kOwnKeys>(problem_.group.quotient(row));
      if (note.facts.is_on_edge)
        keys &= tile::keys_seen<Layout, kOwnKeys, core::Masking::kAll>(problem_, tile_, row,
                                                                       note.facts.first_key);
      seen = seen << kOwnKeys | keys;
    }
#pragma unroll
    for (int own = 0; own < 2 * kFragments; ++own)
      tile::hide<Layout>(scores[own / 2], own % 2, static_cast<uint32_t>(seen >> kOwnKeys * own));
  }

  FOVEAL_DEVICE void add_biases(float (&scores)[kKeys / 2], int fragment, int first_key) const {
    tile::for_each_own_row<Layout>(scores, [&](int own_row, float(&own)[kKeys / 4]) {
      const core::QueryRow row =
          tile::nearest_row(problem_, tile_, first_row(fragment, fresh_thread_index()) + own_row);
      tile::add_biases<Layout, (kColumns < 256 ? 4 : 1)>(
          own, problem_.mask.matrix_row(tile_.request, row.query, row.head), first_key,
          core::kLog2E * core::reciprocal(facts_.scale));
    });
  }

  /// On the packed weights, which take half the registers.
  FOVEAL_DEVICE void drop(int first_key) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const uint32_t kept = tile::kept_weights(problem_, tile_, first_row(f), first_key, kKeys / 2);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if ((kept >> i & 1) == 0) weights_[f][i / 8][i / 2 % 4] &= i % 2 == 0 ? 0xFFFF0000 : 0x0000FFFF;
      }
    }
  }

  const core::AttentionProblem& problem_;
  const AttentionLayout& layout_;
  const TileFacts& facts_;
  const core::Tile& tile_;
  uint32_t queries_[kFragments][core::greater(kRegisterSteps, 1)][4];
  uint32_t weights_[kFragments][kKeySteps][4] = {};
  float sums_[kFragments][kColumns / 2];
  tile::Softmax<kType> softmax_[kFragments];
  bool has_keys_ = false;
};

}  // namespace foveal::cuda::sm80
