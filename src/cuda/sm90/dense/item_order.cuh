// The order in which a block of the dense kernel takes its items.
#pragma once

#include "core/plan.h"
#include "cuda/sm90/dense/shapes.cuh"

namespace foveal::cuda::sm90::dense {

/// A worker's items, with the thin ones spread evenly among the others. Thin items wait for memory and the
/// others for arithmetic; each worker has its own phase, so that the card always has both to do.
class ItemOrder {
 public:
  ItemOrder() = default;

  /// By the whole warp.
  explicit FOVEAL_DEVICE ItemOrder(const core::PlanView& plan) {
    __builtin_assume(!plan.is_even());
    const core::Range list = plan.items_of(block_index());
    next_thin_ = next_wide_ = plan.items + list.begin;
    left_ = list.size();
    int thin = 0;
#pragma unroll 1
    for (int i = lane_index(); i < left_; i += kWarpSize) thin += is_thin(next_thin_[i]) ? 1 : 0;
    count_ = left_;
    was_thin_ = is_put_back_ = false;
    thin_count_ = __reduce_add_sync(kAllLanes, thin);
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    credit_ = static_cast<int>(__umulhi(blockIdx.x * kGoldenRatio, count_));
  }

  FOVEAL_DEVICE int count() const { return count_; }
  FOVEAL_DEVICE bool empty() const { return left_ == 0; }

  FOVEAL_DEVICE const core::WorkItem& next(const core::PlanView& /*plan*/) {
    --left_;
    if (is_put_back_) {
      is_put_back_ = false;
    } else {
      credit_ += thin_count_;
      was_thin_ = credit_ >= count_;
      if (was_thin_) credit_ -= count_;
    }
    const core::WorkItem*& cursor = was_thin_ ? next_thin_ : next_wide_;
    while (is_thin(*cursor) != was_thin_) ++cursor;
    return *cursor++;
  }

  /// `next` will give its last item again.
  FOVEAL_DEVICE void put_back() {
    ++left_;
    --(was_thin_ ? next_thin_ : next_wide_);
    is_put_back_ = true;
  }

 private:
  static FOVEAL_DEVICE bool is_thin(const core::WorkItem& item) {
    return (item.rows.begin == 0) & (item.rows.end <= kConsumerRows);
  }

  const core::WorkItem* next_thin_;
  const core::WorkItem* next_wide_;
  int left_;
  int count_;
  int thin_count_;
  int credit_;  ///< Below `count_`; a thin item is due whenever it gets there.
  bool was_thin_;
  bool is_put_back_;
};

}  // namespace foveal::cuda::sm90::dense
