#include "api/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "api/messages.h"
#include "core/portable.h"

namespace foveal::api {

Dims leading(const Dims& shape, int axes, std::initializer_list<int64_t> more) {
  Dims dims;
  for (int axis = 0; axis < axes; ++axis) dims.push_back(shape[axis]);
  for (const int64_t size : more) dims.push_back(size);
  return dims;
}

int require_between(const char* name, int64_t value, int64_t low, int64_t high, const char* what) {
  if (value < low || value > high) fail(name, ": got ", value, what, "; expected ", low, " to ", high);
  return static_cast<int>(value);
}

int require_count(const char* name, const Dims& shape, int axes, const char* what) {
  constexpr int64_t kTooMany = int64_t{core::kMaxInt} + 1;
  int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) count = std::min(count * std::min(shape[axis], kTooMany), kTooMany);
  if (count == kTooMany) fail(name, ": got ", leading(shape, axes), " ", what, "; expected fewer than 2^31");
  return static_cast<int>(count);
}

float require_finite(const char* name, double value) {
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
    fail(name, ": got ", value, "; expected a finite number");
  }
  return static_cast<float>(value);
}

float require_positive(const char* name, double value) {
  const float rounded = require_finite(name, value);
  if (rounded <= 0) fail(name, ": got ", value, "; expected a positive number");
  return rounded;
}

void require_rank(const char* name, const Tensor& tensor, int low, int high, const char* forms) {
  if (tensor.rank() < low || tensor.rank() > high)
    fail(name, ": got shape ", tensor.shape, "; expected ", forms);
}

void require_shape(const char* name, const Tensor& tensor, const Dims& shape) {
  if (tensor.shape != shape) fail(name, ": got shape ", tensor.shape, "; expected ", shape);
}

void require_type(const char* name, DType dtype, std::initializer_list<DType> allowed) {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return;
  std::vector<std::string_view> names;
  for (const DType type : allowed) names.push_back(kDTypeNames[static_cast<size_t>(type)]);
  fail<TypeError>(name, ": got ", dtype, "; expected ", list_of(names));
}

void require_index_type(const char* name, DType dtype) {
  require_type(name, dtype, {DType::kInt32, DType::kInt64});
}

void require_float_type(const char* name, DType dtype) {
  require_type(name, dtype, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

void require_query_type(const char* name, const Tensor& tensor) {
  if (tensor.device.kind == DeviceKind::kCpu) {
    require_float_type(name, tensor.dtype);
  } else if (tensor.dtype != DType::kBFloat16 && tensor.dtype != DType::kFloat16) {
    fail<TypeError>(name, ": got ", tensor.dtype, "; expected bfloat16 or float16 on a GPU");
  }
}

bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.strides[-1] == 1 || tensor.shape[-1] == 1 || tensor.empty();
}

void require_contiguous_rows(const char* name, const Tensor& tensor) {
  if (!has_contiguous_rows(tensor)) {
    fail(name, ": got strides ", tensor.strides, "; expected a contiguous last axis (stride 1)");
  }
}

void require_contiguous(const char* name, const Tensor& tensor) {
  const Tensor contiguous(nullptr, tensor.dtype, tensor.shape);
  for (int axis = 0; axis < tensor.rank() && !tensor.empty(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != contiguous.strides[axis]) {
      fail(name, ": got strides ", tensor.strides, "; expected contiguous ones, ", contiguous.strides);
    }
  }
}

}  // namespace foveal::api
