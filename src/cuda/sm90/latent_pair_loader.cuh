// How the accumulators of a pair's block refill its ring: they gather and expand its half of each buffer.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/latent_walk.cuh"

namespace foveal::cuda::sm90::latent {

/// In place of `Loader`. A warp takes two of its rows with 16 lanes each, and then the third with all 32.
template <class S>
class PairLoader {
 public:
  FOVEAL_DEVICE PairLoader(const core::AttentionProblem& problem, const pipeline::Gathers& gathers)
      : walk_(problem, gathers) {}

  FOVEAL_DEVICE void finish_previous(Position next) {
    if (content<0>() != Content::kNothing) shared().keys_ready[next + -1].arrive_after_copies();
    walk_.step(next);
  }

  FOVEAL_DEVICE void start(Position newest) const {
    const Position landed = newest + -1;
    const unsigned thread = loader_thread();
    if (content<1>() == Content::kKeys) {
      expand<16>(landed, newest, thread);
      expand<kWarpSize>(landed, newest, thread);
    } else {
      copy<16>(newest, thread);
      copy<kWarpSize>(newest, thread);
    }
    if (content<1>() != Content::kNothing) shared().keys_ready[landed].arrive_as_warp();
  }

 private:
  using Keys = typename Shared<S>::Keys;
  static constexpr tile::Encoding kEncoding = tile::usual_encoding(S::kKeyDim);

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }

  template <int kAge>
  FOVEAL_DEVICE Content content() const {
    return walk_.template filling<kAge>().content();
  }

  template <int kLanes>
  static FOVEAL_DEVICE int own_row(unsigned thread) {
    return kLanes == kWarpSize ? 2 : thread / 16 % 2;
  }

  template <int kLanes>
  static FOVEAL_DEVICE tile::RowLoader<Keys, kLanes> rows(Position position, unsigned thread) {
    return {shared().keys(position),
            row_of_half(ptx::rank_in_cluster(), thread / kWarpSize, own_row<kLanes>(thread)), thread};
  }

  /// As one group of copies. Queries come in the same two passes as for a block alone.
  template <int kLanes>
  FOVEAL_DEVICE void copy(Position newest, unsigned thread) const {
    if (content<0>() == Content::kKeys) {
      const int finder = walk_.finder_of_half(ptx::rank_in_cluster(), own_row<kLanes>(thread));
      const uint8_t* const row = walk_.source().row_of(finder);
      rows<kLanes>(newest, thread)
          .template copy_quantised<kEncoding>(row, walk_.source().template scales_of<kEncoding>(row, finder));
    } else if (content<0>() == Content::kQueries) {
      constexpr int kPass = kLanes == kWarpSize ? 1 : 0;
      walk_.copy_row(tile::RowLoader<Keys>(shared().keys(newest), thread / 16 + 16 * kPass, thread),
                     walk_.finder_of(kPass, thread / 16 % 2), true);
    }
    ptx::commit_copies();
  }

  template <int kLanes>
  FOVEAL_DEVICE void expand(Position landed, Position newest, unsigned thread) const {
    ptx::wait_for_copies<1>();
    __syncwarp();
    rows<kLanes>(landed, thread).template expand<kEncoding, kChunksAtOnce<kEncoding>>([&] {
      copy<kLanes>(newest, thread);
    });
  }

  Walk<S> walk_;
};

}  // namespace foveal::cuda::sm90::latent
