// The latent kernel's first warpgroup: from queries and keys to weights.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/latent_pair.cuh"
#include "cuda/tile/added_tail.cuh"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/row_ending.cuh"

namespace foveal::cuda::sm90::latent {

template <class S>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const core::AttentionProblem& problem, const core::Partials& partials)
      : problem_(problem), partials_(partials) {}

  FOVEAL_DEVICE void run() {
    __builtin_assume(!problem_.scores.alibi_slopes.is_tensor());
    float final_factors[2] = {0, 0};
    Partner<S>::send(position_);
    for (int index = 0; index < warp_uniform(shared().tiles.size()); ++index) {
      const core::Tile& tile = shared().tiles[index];
      if constexpr (Shared<S>::kHasBounds) note_visible_keys(tile);
      Queries queries;
      take_queries(tile, queries, final_factors);
      tile::Softmax<S::kType> softmax;
      const float scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
      bool has_keys = score_tile(tile, queries, scale, softmax);
      if constexpr (Shared<S>::kHasBounds)
        has_keys = !shared().visible[fresh_first_row() + tile::row_of_lane()].empty();
      constexpr auto kMasking = Shared<S>::kHasBounds ? core::Masking::kNone : S::kMasking;
      tile::finish_rows<S::kType, kMasking>(problem_, partials_, tile, tile.rows.begin + fresh_first_row(),
                                            softmax.state(), scale, has_keys, final_factors);
    }
    shared().keys_ready.wait(position_, "keys_ready (end)");
    store_factors(position_, final_factors);
    release(position_);
    Partner<S>::receive(position_);
    Partner<S>::wait_for_receipt(position_);  // No block may exit before its mail has come.
    position_.advance();
  }

 private:
  static constexpr int kRegisterSteps = kValueDim / 16;
  static constexpr int kTailSteps = (S::kKeyDim - kValueDim) / 16;
  /// Longer rows would then reach the partner too late.
  static constexpr bool kSendsUnderScores = kTailSteps == 0;
  using Layout = tile::QuadLayoutThat<true>;
  static constexpr int kOwnKeys = kKeys / 4;
  using Queries = uint32_t[kRegisterSteps][4];
  using Scores = float[kKeys / 2];

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  static FOVEAL_DEVICE auto query_tail() { return shared().query_tail.tile(); }
  static FOVEAL_DEVICE void release(Position position) {
    ptx::arrive_threads(handover(position), kBlockThreads);
  }

  static FOVEAL_DEVICE int fresh_first_row() { return fresh_thread_index() / kWarpSize * tile::kWarpRows; }

  static FOVEAL_DEVICE void store_factors(Position position, const float (&factors)[2]) {
    // Thread t of an accumulator holds the same rows as thread t of the scorer.
    if (lane_index() % 4 == 0) {
      reinterpret_cast<float2*>(shared().factors[position.stage()])[threadIdx.x / 4] = {factors[0],
                                                                                        factors[1]};
    }
  }

  /// Each warp notes and reads its own rows'.
  FOVEAL_DEVICE void note_visible_keys(const core::Tile& tile) const {
    const int row = fresh_first_row() + lane_index() % tile::kWarpRows;
    const core::Range keys = tile::visible_keys<S::kMasking>(problem_, tile, tile.rows.begin + row);
    __syncwarp();
    if (lane_index() < tile::kWarpRows) shared().visible[row] = keys;
    __syncwarp();
  }

  FOVEAL_DEVICE void take_queries(const core::Tile& tile, Queries& queries, const float (&final_factors)[2]) {
    Partner<S>::pass(position_);
    Partner<S>::pass(position_ + 1);
    const bool in_second = warp_index() * tile::kWarpRows >= kQueryRowsPerBuffer;
    const auto move_to_second = [&] {
      release(position_);
      shared().keys_ready.wait(position_ + 1, "keys_ready (queries)");
    };
    const auto wait_for_own = [&] {
      shared().keys_ready.wait(position_, "keys_ready (queries)");
      if (in_second) move_to_second();
    };
    const auto source = shared().keys(position_ + in_second);
    const int first_row = warp_index() * tile::kWarpRows % kQueryRowsPerBuffer;
    if (S::kMayAddTail && problem_.adds_tail) [[unlikely]] {
      const tile::AddedTail<S::kType, tile::kWarpRows> tail(problem_, tile, fresh_first_row());
      wait_for_own();
      tail.add_to(source, first_row);
    } else {
      wait_for_own();
    }
    const SharedAddress to_tail =
        query_tail().line(warp_index() * tile::kWarpRows, 0) - source.line(first_row, kWeightsPanel);
#pragma unroll
    for (int step = 0; step < kTailSteps; ++step) {
      const SharedAddress address = source.fragment(first_row, kRegisterSteps + step);
      uint32_t fragment[4];
      ptx::load_matrices(fragment, address);
      ptx::store_matrices(address + to_tail, fragment);
    }
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step)
      ptx::load_matrices(queries[step], source.fragment(first_row, step));
    if (!in_second) move_to_second();
    store_factors(position_ + 1, final_factors);
    release(position_ + 1);
    position_.advance(2);
    if constexpr (kTailSteps > 0) {
      ptx::fence_async_proxy();
      ptx::sync_threads(kScorers, kWarpgroupSize);
    }
  }

  /// Returns whether any block had keys.
  FOVEAL_DEVICE bool score_tile(const core::Tile& tile, const Queries& queries, float scale,
                                tile::Softmax<S::kType>& softmax) {
    // Weights are held back until the next scores are issued, so that their product runs under the next
    // softmax.
    bool holds_weights = false;
    const auto release_weights = [&] {
      if (holds_weights) release(position_ + -1);
      holds_weights = false;
    };
    bool follows_keys = false;
    bool has_keys = false;
    for (bool is_last = false; !is_last;) {
      if (!__all_sync(kAllLanes, shared().keys_ready.is_complete(position_))) {
        release_weights();
        shared().keys_ready.wait(position_, "keys_ready");
      }
      // For the loaders' copies. A block that is ready in time shares the fence of the weights before it.
      ptx::fence_async_proxy();
      if (Header& header = shared().header(position_);
          __all_sync(kAllLanes, (header.some_readers(fresh_thread_index()) == 0) & !follows_keys)) {
        is_last = __any_sync(kAllLanes, header.facts.is_last);
        header.facts.mark = kNoProduct;
        release_weights();
        Partner<S>::pass(position_);
        release(position_);
        position_.advance();
        continue;
      }
      // A block that is ready in time, after one with keys, is scored before its header has been read. The
      // warps may disagree on whether it was in time, so such a block is never skipped.
      has_keys = true;
      tile::Descriptor keys = shared().keys(position_).columns();
      for (bool is_ready = true; is_ready; position_.advance()) {
        const Header& header = shared().header(position_);
        if constexpr (S::kRepertoire != Repertoire::k16Bit && !S::kIsPaired)
          expand_last_pass(header.facts.encoding);
        Partner<S>::receive(position_);
        if constexpr (!kSendsUnderScores) Partner<S>::go_on_from(position_);
        Scores scores;
        issue_scores(scores, queries, keys);
        release_weights();
        const uint32_t readers = header.some_readers(fresh_thread_index());
        const pipeline::BlockFacts facts = header.facts;
        const bool is_special = __any_sync(kAllLanes, (readers != ~0U) | facts.is_last | facts.is_on_edge);
        follows_keys = __any_sync(kAllLanes, readers != 0);
        const uint32_t seen = is_special ? keys_seen(tile, header) : 0;
        if constexpr (kSendsUnderScores) Partner<S>::go_on_from(position_);
        ptx::wgmma_wait();
        ptx::pin(scores);
        if (is_special) {
          is_last = __any_sync(kAllLanes, header.facts.is_last);
          tile::hide<Layout>(scores, 0, seen);
          tile::hide<Layout>(scores, 1, seen >> 16);
        }
        float rescale[2];
        softmax.update(scores, scale, rescale);
        store_factors(position_, rescale);
        const bool next_is_ready = shared().keys_ready.is_complete(position_ + 1);
        store_weights(scores);
        // A pair's next scores wait for the accumulators, so those must not wait for them.
        if constexpr (S::kIsPaired) release(position_);
        holds_weights = !S::kIsPaired;
        keys = shared().keys(position_ + 1).columns();
        is_ready = __all_sync(kAllLanes, next_is_ready & follows_keys & !is_last);
      }
    }
    release_weights();
    return has_keys;
  }

  FOVEAL_DEVICE void expand_last_pass(tile::Encoding encoding) const {
    using RowLoader = tile::RowLoader<typename Shared<S>::Keys>;
    constexpr int kRowsAtOnce = kWarpgroupSize / RowLoader::kLanesPerRow;
    encoding = static_cast<tile::Encoding>(warp_uniform(static_cast<int>(encoding)));
    if (encoding == tile::Encoding::k16Bit) return;
    const unsigned thread = fresh_thread_index();
    const RowLoader first(shared().keys(position_), thread / RowLoader::kLanesPerRow, thread);
    tile::visit_quantised<S::kKeyDim, S::kRepertoire>(encoding, [&]<tile::Encoding kEncoding>() {
#pragma unroll
      for (int row = 16 * kScorersPass; row < kKeys; row += kRowsAtOnce)
        first.below(row).template expand<kEncoding, kChunksAtOnce<kEncoding>>();
    });
    ptx::fence_async_proxy();  // For the accumulators' passes too.
    ptx::sync_threads(kScorers, kWarpgroupSize);
  }

  FOVEAL_DEVICE void issue_scores(Scores& scores, const Queries& queries, tile::Descriptor keys) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRegisterSteps; ++step) {
      ptx::wgmma_from_registers<S::kType>(scores, queries[step],
                                          tile::Swizzled<kKeys>::column_step(keys, step), step > 0);
    }
#pragma unroll
    for (int step = 0; step < kTailSteps; ++step) {
      ptx::wgmma<S::kType>(scores, query_tail().column_step(step),
                           tile::Swizzled<kKeys>::column_step(keys, kRegisterSteps + step));
    }
    ptx::wgmma_commit();
  }

  /// The upper row's bits, and from bit 16 on the lower one's. A tile of shared lists starts at row 0.
  FOVEAL_DEVICE uint32_t keys_seen(const core::Tile& tile, const Header& header) const {
    const int row = fresh_first_row() + Layout::row(0);
    uint32_t seen = header.listed_by<Layout, kOwnKeys>(problem_.group.quotient(row)) |
                    header.listed_by<Layout, kOwnKeys>(problem_.group.quotient(row + 8)) << 16;
    if (S::kMasking != core::Masking::kNone && __any_sync(kAllLanes, header.facts.is_on_edge)) [[unlikely]] {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int own_row = tile.rows.begin + row + 8 * half;
        const core::Range visible = Shared<S>::kHasBounds
                                        ? shared().visible[row + 8 * half]
                                        : tile::visible_keys<S::kMasking>(problem_, tile, own_row);
        const uint32_t own = tile::keys_seen_among<Layout, kOwnKeys, S::kMasking, 1>(
            visible, problem_, tile, own_row, header.facts.first_key);
        seen = seen >> 16 | (seen & own) << 16;
      }
    }
    return seen;
  }

  FOVEAL_DEVICE void store_weights(const Scores& weights) const {
    if constexpr (kTailSteps > 0)
      ptx::sync_threads(kScorers, kWarpgroupSize);  // All have read the keys' tail.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t fragment[4];
      tile::pack_fragment<S::kType>(fragment, weights, step);
      ptx::store_matrices(shared().weights(position_).fragment(first_row_of_warp(), step), fragment);
    }
    ptx::fence_async_proxy();
  }

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  Position position_;
};

}  // namespace foveal::cuda::sm90::latent
