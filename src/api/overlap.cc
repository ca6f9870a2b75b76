#include "api/overlap.h"

#include <cstdlib>

#include "core/numbers.h"

namespace foveal::api {
namespace {

int64_t step_of(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? std::abs(tensor.strides[axis]) * core::element_bytes(tensor.dtype) : 0;
}

/// How many bytes a view spans when addresses are taken modulo `period`.
int64_t span_within(const Tensor& tensor, int64_t period) {
  int64_t span = core::element_bytes(tensor.dtype);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    span += step_of(tensor, axis) % period * (tensor.shape[axis] - 1);
  }
  return span;
}

/// Whether, for some stride of `first`, `second` fits into the gaps that it leaves.
bool fits_between(const Tensor& first, const Tensor& second) {
  const int64_t distance = extent_of(second).begin - extent_of(first).begin;
  for (int axis = 0; axis < first.rank(); ++axis) {
    const int64_t period = step_of(first, axis);
    if (period == 0) continue;
    const int64_t start = (distance % period + period) % period;
    if (span_within(first, period) <= start && start + span_within(second, period) <= period) return true;
  }
  return false;
}

}  // namespace

Extent extent_of(const Tensor& tensor) {
  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  const int bytes = core::element_bytes(tensor.dtype);
  Extent extent{address, address + bytes};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * bytes;
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.empty()) return false;
  // Each axis must step over all that the finer axes span.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t step = step_of(tensor, axis);
    int64_t span = core::element_bytes(tensor.dtype);
    for (int other = 0; other < tensor.rank(); ++other) {
      const int64_t finer = step_of(tensor, other);
      if (other != axis && finer <= step) span += finer * (tensor.shape[other] - 1);
    }
    if (step < span) return true;
  }
  return false;
}

bool overlap(const Tensor& first, const Tensor& second) {
  if (first.data == nullptr || second.data == nullptr || first.empty() || second.empty()) return false;
  const Extent one = extent_of(first);
  const Extent other = extent_of(second);
  if (one.end <= other.begin || other.end <= one.begin) return false;
  return !fits_between(first, second) && !fits_between(second, first);
}

}  // namespace foveal::api
