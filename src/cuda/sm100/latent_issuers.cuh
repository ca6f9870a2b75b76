// The latent kernel's two warps that issue products. Being apart, neither waits for the other's operands.
//
// In a pair only the first block issues. Each of the second's two warps waits for the same things in its own
// block, and passes that on as one more arrival.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm100/latent_pipeline.cuh"

namespace foveal::cuda::sm100::latent {

template <int kBlocks>
FOVEAL_DEVICE bool issues() {
  return kBlocks == 1 || ptx::rank_in_cluster() == 0;
}

/// In the block that issues, returns once both blocks have completed this phase.
template <int kBlocks>
FOVEAL_DEVICE void await(tile::Barrier& barrier, uint32_t parity, const char* name) {
  barrier.wait(parity, name);
  __syncwarp();
  ptx::fence_async_proxy();  // For `cp.async`, whose threads don't wait for it.
  ptx::fence_after_sync();
  if (issues<kBlocks>()) return;
  ptx::fence_before_sync();
  if (ptx::elect_one()) ptx::mbarrier_arrive_in_cluster(ptx::in_block(barrier.address(), 0));
}

template <int kBlocks>
FOVEAL_DEVICE void commit(const tile::Barrier& barrier) {
  ptx::commit_tensor_work<kBlocks>(barrier.address());
}

/// Copies each tile's queries to tensor memory, and multiplies them by each block of keys.
template <DType kType, int kBlocks>
class ScoresIssuer {
 public:
  FOVEAL_DEVICE explicit ScoresIssuer(bool has_tail)
      : has_tail_(has_tail), cells_(warp_uniform(shared<kBlocks>().cells)) {}

  FOVEAL_DEVICE void run() {
    for_each_step<kBlocks>([&](const Step&, Content content, const auto& release) {
      release();
      // Then the last product has also finished with the queries.
      if (holds_scores_) await<kBlocks>(shared<kBlocks>().scores_free, ++blocks_ % 2 ^ 1, "scores_free");
      holds_scores_ = content == Content::kKeys;
      content == Content::kKeys ? score_keys() : take_queries();
    });
  }

 private:
  static constexpr auto kProduct = kFoldedProduct<kType, kBlocks, 2 * kKeys>;

  FOVEAL_DEVICE Buffer full_buffer() const {
    await<kBlocks>(shared<kBlocks>().keys_ready[position_], position_.parity(), "keys_ready");
    return shared<kBlocks>().buffer(position_);
  }

  FOVEAL_DEVICE void take_queries() {
    constexpr int kPartSteps = kHalfPanels * kPanelSteps / kBlocks;
#pragma unroll 1
    for (int part = 0; part < kBlocks; ++part, position_.advance()) {
      const Buffer queries = full_buffer();
      if (issues<kBlocks>() && ptx::elect_one()) {
#pragma unroll
        for (int step = 0; step < kPartSteps; ++step) {
          ptx::copy_to_lanes<kBlocks>(cells_ + kQueryCells + (part * kPartSteps + step) * kStepCells,
                                      queries.panel(step / kPanelSteps * 2).along_lines(step % kPanelSteps));
        }
#pragma unroll
        for (int step = 0; step < kTailSteps; ++step) {
          if (has_tail_ && part == 0)
            ptx::copy_to_lanes<kBlocks>(cells_ + kQueryTailCells + step * kStepCells,
                                        queries.tail().along_lines(step));
        }
        commit<kBlocks>(shared<kBlocks>().keys_free[position_]);
      }
      // If the tile has no keys, nothing else keeps the next tile's copies behind these.
      shared<kBlocks>().keys_free.wait(position_, "keys_free (queries)");
      __syncwarp();
    }
  }

  FOVEAL_DEVICE void score_keys() {
    const Buffer keys = full_buffer();
    if (issues<kBlocks>() && ptx::elect_one()) {
#pragma unroll
      for (int step = 0; step < kHalfPanels * kPanelSteps; ++step) {
        ptx::tensor_mma_from_lanes<kProduct>(
            cells_ + kScoreCells, cells_ + kQueryCells + step * kStepCells,
            keys.panel(step / kPanelSteps * 2 / kBlocks).along_lines(step % kPanelSteps), step > 0);
      }
#pragma unroll
      for (int step = 0; step < kTailSteps; ++step) {
        if (!has_tail_) continue;
        ptx::tensor_mma_from_lanes<kProduct>(cells_ + kScoreCells,
                                             cells_ + kQueryTailCells + step * kStepCells,
                                             keys.tail().along_lines(step), true);
      }
      commit<kBlocks>(shared<kBlocks>().scores_ready);
    }
    position_.advance();
  }

  const bool has_tail_;
  const ptx::TensorAddress cells_;
  typename Shared<kBlocks>::Position position_;
  uint32_t blocks_ = 0;        ///< Whose scores the softmax has taken.
  bool holds_scores_ = false;  ///< Of one more.
};

/// Adds each block's weights times its values to the output, and so frees its buffer.
template <DType kType, int kBlocks>
FOVEAL_DEVICE void issue_values() {
  constexpr auto kProduct = kFoldedProduct<kType, kBlocks, kProductColumns, ptx::Major::kMN>;
  auto& memory = shared<kBlocks>();
  const ptx::TensorAddress output = warp_uniform(memory.cells) + kOutputCells;
  typename Shared<kBlocks>::Position position;
  uint32_t blocks = 0;
  bool has_output = false;
  for_each_step<kBlocks>([&](const Step&, Content content, const auto& release) {
    release();
    if (content == Content::kQueries) {
      has_output = false;
      return position.advance(kBlocks);
    }
    await<kBlocks>(memory.weights_ready, blocks++ % 2, "weights_ready");
    const Buffer values = memory.buffer(position);
    if (issues<kBlocks>() && ptx::elect_one()) {
#pragma unroll
      for (int i = 0; i < 2 * kPanelSteps; ++i) {
        const int product = i / kPanelSteps;
        const int step = i % kPanelSteps;
        ptx::tensor_mma<kProduct>(output + product * kProductColumns / 2, values.weights().along_lines(step),
                                  values.panel(product * kHalfPanels / kBlocks).down_rows(step, kPanelBytes),
                                  has_output || step > 0);
      }
      commit<kBlocks>(memory.keys_free[position]);
      commit<kBlocks>(memory.values_done);
    }
    has_output = true;
    position.advance();
  });
}

}  // namespace foveal::cuda::sm100::latent
