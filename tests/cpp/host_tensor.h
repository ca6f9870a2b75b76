// Tensors that own their memory, and a check of error messages.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <vector>

#include "core/numbers.h"
#include "foveal/foveal.h"

namespace foveal::test {

inline constexpr float kInfinity = core::kInfinity;
inline const float kNan = core::not_a_number();

/// Contiguous, with just the bytes that it needs, so that a sanitizer sees any overrun. They start as 0xFF,
/// which is NaN or -1.
class HostTensor : public Tensor {
 public:
  HostTensor(DType type, const Dims& sizes)
      : Tensor(nullptr, type, sizes), bytes_(static_cast<size_t>(size() * core::element_bytes(type)), 0xFF) {
    data = bytes_.data();
  }
  /// `value(index)` gives the elements in order.
  HostTensor(DType type, const Dims& sizes, const std::function<double(int64_t)>& value)
      : HostTensor(type, sizes) {
    for (int64_t index = 0; index < size(); ++index) set(index, value(index));
  }
  HostTensor(DType type, const Dims& sizes, const std::vector<double>& values)
      : HostTensor(type, sizes, [&](int64_t index) { return values.at(static_cast<size_t>(index)); }) {}
  HostTensor(HostTensor&&) = default;

  int64_t size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  void set(int64_t index, double value) {
    if (dtype == DType::kInt32) {
      static_cast<int32_t*>(data)[index] = static_cast<int32_t>(value);
    } else if (dtype == DType::kInt64) {
      static_cast<int64_t*>(data)[index] = static_cast<int64_t>(value);
    } else {
      core::store_element(bytes_.data(), index, dtype, static_cast<float>(value));
    }
  }

  /// Of a floating-point or int32 tensor.
  std::vector<float> values() const {
    std::vector<float> all;
    for (int64_t index = 0; index < size(); ++index) {
      all.push_back(dtype == DType::kInt32 ? static_cast<float>(static_cast<const int32_t*>(data)[index])
                                           : core::load_element(bytes_.data(), index, dtype));
    }
    return all;
  }

 private:
  std::vector<uint8_t> bytes_;
};

inline HostTensor filled(DType type, const Dims& shape, double value) {
  return {type, shape, [=](int64_t) { return value; }};
}

/// Row j, counted over all axes but the last, is filled with j.
inline HostTensor counting_rows(DType type, const Dims& shape) {
  return {type, shape, [&](int64_t index) {
            const int64_t row = index / shape[-1];
            return static_cast<double>(row);
          }};
}

inline HostTensor integers(const Dims& shape, const std::vector<double>& values) {
  return {DType::kInt32, shape, values};
}

inline HostTensor floats(const Dims& shape, const std::vector<double>& values) {
  return {DType::kFloat32, shape, values};
}

/// Memory for the results of attention on `q`.
struct Outputs {
  Outputs(const Tensor& q, int64_t value_dim)
      : out(q.dtype, with_width(q.shape, value_dim)),
        lse(DType::kFloat32, without_width(q.shape)),
        max_logits(DType::kFloat32, lse.shape) {}

  AttentionResults dense() const { return {out, lse}; }
  SparseAttentionResults sparse() const { return {out, lse, max_logits}; }

  static Dims with_width(Dims shape, int64_t width) {
    shape[-1] = width;
    return shape;
  }
  static Dims without_width(const Dims& shape) {
    Dims rows;
    for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows.push_back(shape[axis]);
    return rows;
  }

  HostTensor out;
  HostTensor lse;
  HostTensor max_logits;
};

/// The elements are these values, each for an equal run of them.
inline void expect_runs(const HostTensor& tensor, const std::vector<float>& runs, float tolerance = 1e-5F) {
  const std::vector<float> values = tensor.values();
  ASSERT_TRUE(!values.empty() && values.size() % runs.size() == 0);
  for (size_t index = 0; index < values.size(); ++index) {
    ASSERT_THAT(values[index], testing::FloatNear(runs[index / (values.size() / runs.size())], tolerance))
        << "at " << index;
  }
}

template <class Exception = ValueError>
void expect_error(const std::function<void()>& call, const char* words) {
  EXPECT_THAT(call, testing::ThrowsMessage<Exception>(testing::HasSubstr(words)));
}

}  // namespace foveal::test
