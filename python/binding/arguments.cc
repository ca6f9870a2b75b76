#include "arguments.h"

#include <limits>

#include "api/checks.h"
#include "core/plan_layout.h"

namespace foveal::binding {
namespace {

using api::fail;

nb::object to_index(const char* name, nb::handle value, const char* expected) {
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
  // A tensor of one element serves as a number, unless it needs a gradient.
  if (PyFloat_Check(value.ptr()) == 0 && is_tensor(value)) Tensors().view(name, value);
  const double number = PyFloat_AsDouble(value.ptr());
  if (number != -1 || PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  fail<TypeError>(name, ": got ", class_name(value), "; expected ", expected);
}

bool is_list(nb::handle value) { return PyList_Check(value.ptr()) != 0 || PyTuple_Check(value.ptr()) != 0; }

}  // namespace

nb::handle Arguments::next() {
  PyObject* const value = PyTuple_GetItem(values_.ptr(), position_++);
  if (value == nullptr) throw nb::python_error();
  return value;
}

Tensor Arguments::tensor(const char* name, Tensors::Access access) {
  return tensors_.view(name, next(), access);
}

std::optional<Tensor> Arguments::optional_tensor(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  return tensors_.view(name, value);
}

std::optional<Given> Arguments::optional_output(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  return Given{value, tensors_.view(name, value, Tensors::Access::kWrite)};
}

std::vector<Tensor> Arguments::parts(const char* name) {
  const nb::handle value = next();
  std::vector<Tensor> parts;
  if (value.is_none()) return parts;
  if (is_list(value)) {
    const nb::tuple items(value);  // Another thread may change a list during the call.
    tensors_.keep_alive(items);
    api::require_between(name, static_cast<int64_t>(items.size()), 1, core::kMaxSplits, " parts");
    for (const nb::handle item : items) parts.push_back(tensors_.view(name, item));
    return parts;
  }
  const Tensor stacked = tensors_.view(name, value);
  api::require_rank(name, stacked, 1, Dims::kMaxRank, "[S, ...] or a list");
  const int count = api::require_between(name, stacked.shape[0], 1, core::kMaxSplits, " parts");
  for (int index = 0; index < count; ++index) parts.push_back(stacked[index]);
  return parts;
}

int64_t Arguments::integer(const char* name) { return to_integer(name, next()); }

std::optional<int64_t> Arguments::optional_integer(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  return to_integer(name, value);
}

std::optional<double> Arguments::optional_real(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  return to_real(name, value);
}

bool Arguments::flag(const char* name) {
  const nb::handle value = next();
  if (PyBool_Check(value.ptr()) == 0 && (is_tensor(value) || PyNumber_Check(value.ptr()) == 0)) {
    fail<TypeError>(name, ": got ", class_name(value), "; expected True or False");
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

NumberOrTensor<int64_t> Arguments::integer_or_tensor(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  if (is_tensor(value)) return tensors_.view(name, value);
  return to_integer(name, value, "an integer or a tensor");
}

NumberOrTensor<double> Arguments::real_or_tensor(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return {};
  if (is_tensor(value)) return tensors_.view(name, value);
  return to_real(name, value, "a number or a tensor");
}

NumberOrTensor<int64_t> Arguments::seed() {
  const nb::handle value = next();
  if (is_tensor(value)) return tensors_.view("seed", value);
  return static_cast<int64_t>(
      PyLong_AsUnsignedLongLongMask(to_index("seed", value, "an integer or a tensor").ptr()));
}

Window Arguments::window() {
  const nb::handle value = next();
  if (value.is_none()) return {};
  if (!is_list(value)) fail<TypeError>("window: got ", class_name(value), "; expected (left, right)");
  if (nb::len(value) != 2) fail("window: got ", nb::len(value), " values; expected (left, right)");
  const auto side = [](const nb::object& keys) { return keys.is_none() ? -1 : to_integer("window", keys); };
  return {side(value[0]), side(value[1])};
}

std::optional<DType> Arguments::dtype() {
  const nb::handle value = next();
  if (value.is_none()) return {};
  const nb::str name(nb::module_::import_("foveal._kinds").attr("dtype_name")(value));
  const std::optional<DType> dtype = api::named<DType>(name.c_str(), api::kDTypeNames);
  if (!dtype) fail<TypeError>("dtype: got ", name.c_str(), "; expected bfloat16, float16 or float32");
  api::require_float_type("dtype", *dtype);
  return dtype;
}

KvFormat Arguments::format(const char* name) {
  const nb::handle value = next();
  if (value.is_none()) return KvFormat::kPlain;
  // The plain format, which comes first, is spelled None.
  return static_cast<KvFormat>(1 + position_among(name, value, std::span(api::kFormatNames).subspan(1)));
}

const Plan* Arguments::plan() {
  static const nb::handle attribute = PyUnicode_InternFromString("_native");
  const nb::handle value = next();
  if (value.is_none()) return nullptr;
  const nb::object native = nb::getattr(value, attribute, nb::none());
  if (!nb::isinstance<Plan>(native))
    fail<TypeError>("plan: got ", class_name(value), "; expected a foveal.Plan");
  tensors_.keep_alive(native);
  return nb::inst_ptr<Plan>(native);
}

size_t Arguments::position_among(const char* name, nb::handle value,
                                 std::span<const std::string_view> names) {
  if (PyUnicode_Check(value.ptr()) == 0) {
    fail<TypeError>(name, ": got ", class_name(value), "; expected a string: ", api::list_of(names));
  }
  const char* const given = nb::borrow<nb::str>(value).c_str();
  const std::optional<size_t> position = api::named<size_t>(given, names);
  if (!position) fail(name, ": got '", given, "'; expected ", api::list_of(names));
  return *position;
}

}  // namespace foveal::binding
