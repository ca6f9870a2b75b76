// How the latent kernel's accumulators refill its ring.
#pragma once

#include "cuda/sm90/latent_walk.cuh"

namespace foveal::cuda::sm90::latent {

/// A buffer is copied in passes of 16 rows.
template <class S>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : walk_(problem, gathers) {}

  /// Copies the last pass of the buffer before `next`, and finds the rows of `next`. Under the values.
  FOVEAL_DEVICE void finish_previous(Position next) {
    const Position newest = next + -1;
    copy_any(newest, kScorersPass, loader_thread());
    if (filling<0>().content() != Content::kNothing) shared().keys_ready[newest].arrive_after_copies();
    walk_.step(next);
  }

  /// Copies the other passes, and expands those of the buffer before. This runs under the scores: under the
  /// softmax, so many copies would hold up its stores.
  FOVEAL_DEVICE void start(Position newest) const {
    copy_and_expand(newest);
    if (filling<1>().content() == Content::kNothing) return;
    shared().keys_ready[newest + -1].arrive_as_warp();
  }

 private:
  using RowLoader = tile::RowLoader<typename Shared<S>::Keys>;
  static constexpr bool kQuantised = S::kRepertoire != Repertoire::k16Bit;

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  template <int kAge>
  FOVEAL_DEVICE Filling filling() const {
    return walk_.template filling<kAge>();
  }
  FOVEAL_DEVICE int finder_of(int pass, unsigned thread) const {
    return walk_.finder_of(pass, thread / 16 % 2);
  }

  static FOVEAL_DEVICE RowLoader rows(Position position, int pass, unsigned thread) {
    return RowLoader(shared().keys(position), thread / RowLoader::kLanesPerRow, thread).below(16 * pass);
  }

  FOVEAL_DEVICE void copy_and_expand(Position newest) const {
    const unsigned own = loader_thread();
    if constexpr (kQuantised) {
      if (filling<0>().bits == filling<1>().bits && filling<0>().is_quantised()) {
        tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
            filling<0>().encoding(), [&]<tile::Encoding kEncoding>() {
              for_each_landed([&](int pass) {
                // The longer kernel has no registers to keep addresses from pass to pass, or many chunks.
                const unsigned index = S::kRepertoire == Repertoire::kAll ? loader_thread() : own;
                constexpr int kChunks =
                    S::kRepertoire == Repertoire::kAll && !Shared<S>::kHasTail ? 2 : kChunksAtOnce<kEncoding>;
                rows(newest + -1, pass, index).template expand<kEncoding, kChunks>([&] {
                  copy<kEncoding>(newest, pass, index);
                });
              });
            });
        return;
      }
      for_each_landed([&](int pass) {
        copy_any(newest, pass, own);
        if (!filling<1>().is_quantised()) return;
        tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
            filling<1>().encoding(), [&]<tile::Encoding kEncoding>() {
              rows(newest + -1, pass, loader_thread()).template expand<kEncoding, 2>();
            });
      });
    } else if (filling<0>().content() == Content::kKeys) {
#pragma unroll
      for (int pass = 0; pass < kScorersPass; ++pass)
        rows(newest, pass, own).copy(walk_.source().row_of(finder_of(pass, own)));
    } else {
#pragma unroll
      for (int pass = 0; pass < kScorersPass; ++pass) copy_any(newest, pass, own);
    }
  }

  /// Each pass is a group of copies. `step` starts the next, after the same pass of the last buffer has
  /// landed.
  template <class Step>
  static FOVEAL_DEVICE void for_each_landed(const Step& step) {
#pragma unroll 1
    for (int pass = 0; pass < kScorersPass; ++pass) {
      ptx::wait_for_copies<kScorersPass - 1>();
      __syncwarp();
      step(pass);
      ptx::commit_copies();
    }
  }

  template <tile::Encoding kEncoding>
  FOVEAL_DEVICE void copy(Position newest, int pass, unsigned own) const {
    const int finder = finder_of(pass, own);
    const uint8_t* const row = walk_.source().row_of(finder);
    rows(newest, pass, own)
        .template copy_quantised<kEncoding>(row, walk_.source().template scales_of<kEncoding>(row, finder));
  }

  FOVEAL_DEVICE void copy_any(Position newest, int pass, unsigned own) const {
    const Filling wanted = filling<0>();
    if (kQuantised && wanted.is_quantised()) {
      tile::visit_quantised<S::kKeyDim, S::kRepertoire>(
          wanted.encoding(), [&]<tile::Encoding kEncoding>() { copy<kEncoding>(newest, pass, own); });
    } else if (wanted.content() == Content::kKeys ||
               (wanted.content() == Content::kQueries && 16 * pass < kQueryRowsPerBuffer)) {
      const bool is_query = wanted.content() != Content::kKeys;
      if constexpr (kQuantised) {
        walk_.copy_row(rows(newest, pass, own), finder_of(pass, own), is_query);
      } else {
        // A prefill reads its queries once, and they should not push its keys out of L2.
        walk_.copy_row(rows(newest, pass, own), finder_of(pass, own), is_query, ptx::cache_policy(is_query));
      }
    }
  }

  Walk<S> walk_;
};

}  // namespace foveal::cuda::sm90::latent
