// Reads an operation's arguments, which the Python layer passes by position, in the order of its signature.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "api/messages.h"
#include "foveal/attention.h"
#include "tensors.h"

namespace foveal::binding {

/// A tensor that the caller gives for writing.
struct Given {
  nb::handle object;
  Tensor view;
};

class Arguments {
 public:
  explicit Arguments(nb::handle values) : values_(values) {}

  Tensors& tensors() { return tensors_; }

  Tensor tensor(const char* name, Tensors::Access access = Tensors::Access::kRead);
  std::optional<Tensor> optional_tensor(const char* name);
  std::optional<Given> optional_output(const char* name);
  /// A list of tensors, or one whose first axis counts them. None gives none.
  std::vector<Tensor> parts(const char* name);

  /// Integers beyond 64 bits saturate.
  int64_t integer(const char* name);
  std::optional<int64_t> optional_integer(const char* name);
  std::optional<double> optional_real(const char* name);
  bool flag(const char* name);

  NumberOrTensor<int64_t> integer_or_tensor(const char* name);
  NumberOrTensor<double> real_or_tensor(const char* name);
  /// A number counts modulo 2^64.
  NumberOrTensor<int64_t> seed();
  Window window();
  /// A type of NumPy or PyTorch, or its name.
  std::optional<DType> dtype();
  const Plan* plan();

  /// None gives no value.
  template <class Enum>
  std::optional<Enum> choice(const char* name, std::span<const std::string_view> names) {
    const nb::handle value = next();
    if (value.is_none()) return {};
    return static_cast<Enum>(position_among(name, value, names));
  }
  KvFormat format(const char* name);

 private:
  nb::handle next();
  static size_t position_among(const char* name, nb::handle value, std::span<const std::string_view> names);

  nb::handle values_;
  Py_ssize_t position_ = 0;
  Tensors tensors_;
};

}  // namespace foveal::binding
