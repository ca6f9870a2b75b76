// Reads an operation's arguments by name, as the caller gave them. A target's type says how.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <vector>

#include "foveal/attention.h"
#include "tensors.h"

namespace foveal::binding {

/// A tensor that the caller gives for writing.
struct Written {
  nb::handle object;
  Tensor view;
};

/// One value, or a list of them.
template <class Value>
struct OneOrMore {
  std::vector<Value> values;
  bool is_list = false;
};

class Arguments {
 public:
  Arguments(const char* function, nb::handle positional, nb::handle keywords);

  Tensors& tensors() { return tensors_; }

  /// The next argument that may come by position.
  template <class Value>
  Value required(const char* name) {
    const nb::handle value = take_next(name);
    if (!value.is_valid()) report_missing(name);
    return converted<Value>(name, value);
  }
  template <class Value>
  std::optional<Value> optional(const char* name) {
    const nb::handle value = take_next(name);
    return value.is_valid() ? converted<std::optional<Value>>(name, value) : std::nullopt;
  }

  /// Leaves the target as it is if the caller left the keyword out.
  template <class Value>
  void read(const char* name, Value& target) {
    if (const nb::handle value = take_keyword(name); value.is_valid()) convert(name, value, target);
  }
  template <class Value>
  Value keyword(const char* name) {
    Value target{};
    read(name, target);
    return target;
  }

  /// Throws for an argument that nothing has read.
  void require_all_read() const;

 private:
  struct Keyword {
    std::string_view name;
    nb::handle value;  ///< Null once it is read.
  };

  nb::handle take_next(const char* name);
  nb::handle take_keyword(std::string_view name);
  [[noreturn]] void report_missing(const char* name) const;
  static bool is_list(nb::handle value);
  /// Another thread may change a list during the call.
  nb::tuple kept_items(nb::handle list);

  template <class Value>
  Value converted(const char* name, nb::handle value) {
    Value target{};
    convert(name, value, target);
    return target;
  }

  template <class Value>
  void convert(const char* name, nb::handle value, std::optional<Value>& target) {
    if (!value.is_none()) target = converted<Value>(name, value);
  }
  template <class Value>
  void convert(const char* name, nb::handle value, OneOrMore<Value>& target) {
    target.is_list = is_list(value);
    if (!target.is_list) return target.values.push_back(converted<Value>(name, value));
    for (const nb::handle item : kept_items(value)) target.values.push_back(converted<Value>(name, item));
  }
  void convert(const char* name, nb::handle value, Tensor& target);
  void convert(const char* name, nb::handle value, Written& target);
  /// A list of tensors, or one whose first axis counts them.
  void convert(const char* name, nb::handle value, std::vector<Tensor>& target);
  void convert(const char* name, nb::handle value, NumberOrTensor<int64_t>& target);
  void convert(const char* name, nb::handle value, NumberOrTensor<double>& target);
  void convert(const char* name, nb::handle value, const Plan*& target);
  /// Integers beyond 64 bits saturate.
  static void convert(const char* name, nb::handle value, int64_t& target);
  static void convert(const char* name, nb::handle value, double& target);
  static void convert(const char* name, nb::handle value, bool& target);
  static void convert(const char* name, nb::handle value, Window& target);
  /// A type of NumPy or PyTorch, or its name.
  static void convert(const char* name, nb::handle value, DType& target);
  static void convert(const char* name, nb::handle value, KvFormat& target);
  static void convert(const char* name, nb::handle value, Schedule& target);
  static void convert(const char* name, nb::handle value, LogBase& target);

  const char* function_;
  nb::handle positional_;
  Py_ssize_t positional_count_;
  Py_ssize_t position_ = 0;
  std::vector<Keyword> keywords_;
  Tensors tensors_;
  std::optional<Plan> plan_;  ///< A copy, since another thread may plan again during the call.
};

}  // namespace foveal::binding
