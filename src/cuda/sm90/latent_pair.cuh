// Two blocks of a cluster, with 64 heads each, that fill their rings with the same packed rows. The
// accumulators of each gather and expand half of a buffer. Its scorer has the copy engine send that to the
// other, one buffer ahead.
//
// A scorer tells the other of each buffer that it has received. That half has then been read, and the next
// buffer is free for another. All of it is nothing to a block without a partner.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/latent_pipeline.cuh"

namespace foveal::cuda::sm90::latent {

template <class S>
class Partner {
 public:
  /// By one thread, before `meet`.
  static FOVEAL_DEVICE void init() {
    if constexpr (S::kIsPaired) {
      shared().half_received.init(kScorerWarps);
      shared().partner_received.init(1);
    }
  }

  /// By all threads, before each round: the partner has started, and its buffers are free.
  static FOVEAL_DEVICE void meet() {
    if constexpr (S::kIsPaired) {
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
    }
  }

  /// The scorer calls these three for each buffer in turn. The first waits for the block's own half.
  static FOVEAL_DEVICE void send(Position position) {
    if constexpr (S::kIsPaired) {
      shared().keys_ready.wait(position, "keys_ready (to send)");
      const bool has_keys =
          __any_sync(kAllLanes, shared().header(position).facts.encoding != tile::Encoding::k16Bit);
      const int warp = warp_uniform(fresh_thread_index() / kWarpSize);
      tile::Barrier& received = shared().half_received[position];
      ptx::fence_async_proxy();
      if (ptx::elect_one()) {
#pragma unroll
        for (int first = 0; first < kPanels && has_keys; first += kScorerWarps) {
          const SharedAddress own =
              shared().keys(position).line(kHalfKeys * ptx::rank_in_cluster(), first + warp);
          if (first + kScorerWarps <= kPanels || first + warp < kPanels)
            ptx::copy_to_block(in_partner(own), own, kPanelBytes, in_partner(received.address()));
        }
        received.arrive_expecting(has_keys ? kPanels * kPanelBytes / kScorerWarps : 0);
      }
      __syncwarp();
    }
  }

  static FOVEAL_DEVICE void receive(Position position) {
    if constexpr (S::kIsPaired) {
      shared().half_received.wait(position, "half_received");
      if (fresh_thread_index() == 0)
        ptx::mbarrier_arrive_in_cluster(in_partner(shared().partner_received[position].address()));
    }
  }

  /// Before the buffer is written to, and before the next is sent.
  static FOVEAL_DEVICE void wait_for_receipt(Position position) {
    if constexpr (S::kIsPaired) shared().partner_received.wait(position, "partner_received");
  }

  static FOVEAL_DEVICE void go_on_from(Position received) {
    wait_for_receipt(received);
    send(received + 1);
  }

  /// For a buffer with nothing to score, before it is handed over.
  static FOVEAL_DEVICE void pass(Position position) {
    receive(position);
    go_on_from(position);
  }

 private:
  static constexpr int kScorerWarps = kWarpgroupSize / kWarpSize;
  static constexpr int kPanels = Shared<S>::Keys::kPanels;
  static constexpr int kPanelBytes = kHalfKeys * tile::kLineBytes;  ///< Of a half.

  static FOVEAL_DEVICE Shared<S>& shared() { return dynamic_shared<Shared<S>>(); }
  static FOVEAL_DEVICE SharedAddress in_partner(SharedAddress own) {
    return ptx::in_block(own, ptx::rank_in_cluster() ^ 1);
  }
};

}  // namespace foveal::cuda::sm90::latent
