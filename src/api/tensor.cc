#include "foveal/tensor.h"

#include <algorithm>

#include "api/messages.h"
#include "core/numbers.h"

namespace foveal {

Tensor::Tensor(const void* data, DType dtype, const Dims& shape, Device device)
    : Tensor(data, dtype, shape, shape, device) {
  std::uint64_t stride = 1;  // Unsigned, since the shape has not been checked yet.
  for (int axis = rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(shape[axis]);
  }
}

bool Tensor::empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

Tensor Tensor::operator[](std::int64_t index) const {
  if (rank() == 0 || index < 0 || index >= shape[0]) {
    api::fail("index: got ", index, "; expected an entry of the first axis of ", shape);
  }
  Tensor entry(data, dtype, {}, {}, device);
  if (data != nullptr)
    entry.data = static_cast<char*>(data) + index * strides[0] * core::element_bytes(dtype);
  for (int axis = 1; axis < rank(); ++axis) {
    entry.shape.push_back(shape[axis]);
    entry.strides.push_back(strides[axis]);
  }
  return entry;
}

}  // namespace foveal
