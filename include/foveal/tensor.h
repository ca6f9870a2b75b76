#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <variant>

#include "foveal/error.h"
#include "foveal/types.h"

namespace foveal {

/// A tensor's sizes or strides.
class Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  int rank() const { return rank_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return begin() + rank_; }

  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[place(axis)]; }
  std::int64_t& operator[](int axis) { return values_[place(axis)]; }

  void push_back(std::int64_t value) {
    if (rank_ == kMaxRank) throw ValueError("shape: got more than 6 axes; expected at most 6");
    values_[place(rank_++)] = value;
  }

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::size_t place(int axis) const { return static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis); }

  int rank_ = 0;
  std::array<std::int64_t, kMaxRank> values_{};
};

/// A view of the caller's memory. Only results, and the cache of `write_cache`, are written through it.
struct Tensor {
  Tensor() = default;
  /// Contiguous, the last axis fastest.
  Tensor(const void* data, DType dtype, const Dims& shape, Device device = {});
  Tensor(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = {})
      : data(const_cast<void*>(data)), dtype(dtype), shape(shape), strides(strides), device(device) {}

  int rank() const { return shape.rank(); }
  bool empty() const;

  /// The view of one entry of the first axis.
  Tensor operator[](std::int64_t index) const;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  ///< In elements.
  Device device;
};

/// An option that is left out, a number or a tensor.
template <class Number>
using NumberOrTensor = std::variant<std::monostate, Number, Tensor>;

}  // namespace foveal
