#include "arguments.h"

#include <array>
#include <limits>
#include <utility>

#include "api/checks.h"
#include "api/messages.h"
#include "core/split_rule.h"

namespace foveal::binding {
namespace {

using api::fail;

constexpr std::array<std::string_view, 2> kBaseNames = {"e", "2"};

/// A tensor of one element serves as a number, unless it is one that no call takes.
void require_readable(const char* name, nb::handle value) {
  if (is_tensor(value)) Tensors().view(name, value);
}

nb::object to_index(const char* name, nb::handle value, const char* expected) {
  if (PyLong_Check(value.ptr()) == 0) require_readable(name, value);
  PyObject* const index = PyNumber_Index(value.ptr());
  if (index != nullptr) return nb::steal(index);
  PyErr_Clear();
  fail<TypeError>(name, ": got ", class_name(value), "; expected ", expected);
}

int64_t to_integer(const char* name, nb::handle value, const char* expected = "an integer") {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(to_index(name, value, expected).ptr(), &overflow);
  return overflow == 0 ? number : overflow * std::numeric_limits<int64_t>::max();
}

double to_real(const char* name, nb::handle value, const char* expected = "a number") {
  if (PyFloat_Check(value.ptr()) == 0) require_readable(name, value);
  const double number = PyFloat_AsDouble(value.ptr());
  if (number != -1 || PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  fail<TypeError>(name, ": got ", class_name(value), "; expected ", expected);
}

size_t position_among(const char* name, nb::handle value, std::span<const std::string_view> names) {
  if (PyUnicode_Check(value.ptr()) == 0) {
    fail<TypeError>(name, ": got ", class_name(value), "; expected a string: ", api::list_of(names));
  }
  const char* const given = nb::borrow<nb::str>(value).c_str();
  const std::optional<size_t> position = api::named<size_t>(given, names);
  if (!position) fail(name, ": got '", given, "'; expected ", api::list_of(names));
  return *position;
}

}  // namespace

Arguments::Arguments(const char* function, nb::handle positional, nb::handle keywords)
    : function_(function), positional_(positional), positional_count_(PyTuple_Size(positional.ptr())) {
  keywords_.reserve(nb::len(keywords));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t cursor = 0; PyDict_Next(keywords.ptr(), &cursor, &key, &value) != 0;) {
    Py_ssize_t size = 0;
    const char* const name = PyUnicode_AsUTF8AndSize(key, &size);
    if (name == nullptr) throw nb::python_error();
    keywords_.push_back({{name, static_cast<size_t>(size)}, value});
  }
}

nb::handle Arguments::take_next(const char* name) {
  const nb::handle by_name = take_keyword(name);
  const Py_ssize_t position = position_++;
  if (position >= positional_count_) return by_name;
  if (by_name.is_valid()) fail<TypeError>(function_, "() got multiple values for argument '", name, "'");
  return PyTuple_GetItem(positional_.ptr(), position);
}

nb::handle Arguments::take_keyword(std::string_view name) {
  for (Keyword& keyword : keywords_) {
    if (keyword.name == name) return std::exchange(keyword.value, {});
  }
  return {};
}

void Arguments::report_missing(const char* name) const {
  fail<TypeError>(function_, "() missing required argument '", name, "'");
}

bool Arguments::is_list(nb::handle value) {
  return PyList_Check(value.ptr()) != 0 || PyTuple_Check(value.ptr()) != 0;
}

nb::tuple Arguments::kept_items(nb::handle list) {
  nb::tuple items(list);
  tensors_.keep_alive(items);
  return items;
}

void Arguments::require_all_read() const {
  if (positional_count_ > position_) {
    fail<TypeError>(function_, "() takes at most ", position_, " positional arguments but ",
                    positional_count_, " were given");
  }
  for (const auto& [name, value] : keywords_) {
    if (value.is_valid()) fail<TypeError>(function_, "() got an unexpected keyword argument '", name, "'");
  }
}

void Arguments::convert(const char* name, nb::handle value, Tensor& target) {
  target = tensors_.view(name, value);
}

void Arguments::convert(const char* name, nb::handle value, Written& target) {
  target = {value, tensors_.view(name, value, Tensors::Access::kWrite)};
}

void Arguments::convert(const char* name, nb::handle value, std::vector<Tensor>& target) {
  if (value.is_none()) return;
  if (is_list(value)) {
    const nb::tuple items = kept_items(value);
    api::require_between(name, static_cast<int64_t>(items.size()), 1, core::kMaxSplits, " parts");
    for (const nb::handle item : items) target.push_back(tensors_.view(name, item));
    return;
  }
  const Tensor stacked = tensors_.view(name, value);
  api::require_rank(name, stacked, 1, Dims::kMaxRank, "[S, ...] or a list");
  const int count = api::require_between(name, stacked.shape[0], 1, core::kMaxSplits, " parts");
  for (int index = 0; index < count; ++index) target.push_back(stacked[index]);
}

void Arguments::convert(const char* name, nb::handle value, NumberOrTensor<int64_t>& target) {
  constexpr const char* kExpected = "an integer or a tensor";
  if (is_tensor(value)) {
    target = tensors_.view(name, value);
  } else if (std::string_view(name) == "seed") {  // It counts modulo 2^64, where other integers saturate.
    target = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(to_index(name, value, kExpected).ptr()));
  } else if (!value.is_none()) {
    target = to_integer(name, value, kExpected);
  }
}

void Arguments::convert(const char* name, nb::handle value, NumberOrTensor<double>& target) {
  if (is_tensor(value)) {
    target = tensors_.view(name, value);
  } else if (!value.is_none()) {
    target = to_real(name, value, "a number or a tensor");
  }
}

void Arguments::convert(const char* name, nb::handle value, const Plan*& target) {
  static const nb::handle attribute = PyUnicode_InternFromString("_native");
  if (value.is_none()) return;
  const nb::object native = nb::getattr(value, attribute, value);
  if (native.is_none()) return;  // It was made in a graph, which has not kept it.
  if (!nb::isinstance<Plan>(native))
    fail<TypeError>(name, ": got ", class_name(value), "; expected a foveal.Plan");
  target = &plan_.emplace(*nb::inst_ptr<Plan>(native));
}

void Arguments::convert(const char* name, nb::handle value, int64_t& target) {
  target = to_integer(name, value);
}

void Arguments::convert(const char* name, nb::handle value, double& target) {
  if (!value.is_none()) target = to_real(name, value);
}

void Arguments::convert(const char* name, nb::handle value, bool& target) {
  if (PyBool_Check(value.ptr()) == 0 && (is_tensor(value) || PyNumber_Check(value.ptr()) == 0)) {
    fail<TypeError>(name, ": got ", class_name(value), "; expected True or False");
  }
  target = PyObject_IsTrue(value.ptr()) == 1;
}

void Arguments::convert(const char* name, nb::handle value, Window& target) {
  if (value.is_none()) return;
  if (!is_list(value)) fail<TypeError>(name, ": got ", class_name(value), "; expected (left, right)");
  if (nb::len(value) != 2) fail(name, ": got ", nb::len(value), " values; expected (left, right)");
  const auto side = [&](const nb::object& keys) { return keys.is_none() ? -1 : to_integer(name, keys); };
  target = {side(value[0]), side(value[1])};
}

void Arguments::convert(const char* name, nb::handle value, DType& target) {
  const nb::str given(nb::module_::import_("foveal._kinds").attr("dtype_name")(value));
  const std::optional<DType> dtype = api::named<DType>(given.c_str(), api::kDTypeNames);
  if (!dtype) fail<TypeError>(name, ": got ", given.c_str(), "; expected bfloat16, float16 or float32");
  api::require_float_type(name, *dtype);
  target = *dtype;
}

void Arguments::convert(const char* name, nb::handle value, KvFormat& target) {
  if (value.is_none()) return;
  // The plain format, which comes first, is spelled None.
  target = static_cast<KvFormat>(1 + position_among(name, value, std::span(api::kFormatNames).subspan(1)));
}

void Arguments::convert(const char* name, nb::handle value, Schedule& target) {
  if (!value.is_none()) target = static_cast<Schedule>(position_among(name, value, api::kScheduleNames));
}

void Arguments::convert(const char* name, nb::handle value, LogBase& target) {
  if (!value.is_none()) target = static_cast<LogBase>(position_among(name, value, kBaseNames));
}

}  // namespace foveal::binding
