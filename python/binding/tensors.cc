#include "tensors.h"

#include <array>
#include <unordered_map>

#include "api/messages.h"
#include "dlpack.h"

namespace foveal::binding {

/// A `foveal._kinds.Kind`. These live until the process ends, so they hold bare handles.
struct Kind {
  nb::handle python;
  const dlpack::ExchangeApi* exchange = nullptr;  ///< Set for PyTorch 2.10 and later, like the rest.
  nb::handle is_grad_enabled;
  std::array<nb::handle, 2> empty_strided;  ///< For the CPU and for CUDA.
  std::array<nb::handle, api::kDTypeNames.size()> dtypes;
};

namespace {

using api::fail;

nb::object checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

nb::str to_str(std::string_view words) { return nb::str(words.data(), words.size()); }

Kind find_kind(nb::handle type) {
  Kind kind;
  nb::object python = nb::module_::import_("foveal._kinds").attr("kind_of")(type);
  if (python.is_none()) return kind;
  kind.exchange = dlpack::exchange_api(nb::object(python.attr("exchange_api")));
  if (kind.exchange != nullptr) {
    const nb::object torch = nb::module_::import_("torch");
    kind.is_grad_enabled = nb::getattr(torch, "is_grad_enabled").release();
    kind.empty_strided = {nb::getattr(python, "empty_strided_cpu").release(),
                          nb::getattr(python, "empty_strided_cuda").release()};
    for (size_t index = 0; index < kind.dtypes.size(); ++index) {
      kind.dtypes[index] = nb::getattr(torch, to_str(api::kDTypeNames[index])).release();
    }
  }
  kind.python = python.release();
  return kind;
}

/// Null if the object is no tensor.
const Kind* kind_of(nb::handle object) {
  static std::unordered_map<PyObject*, Kind> kinds;
  const nb::handle type = object.type();
  auto found = kinds.find(type.ptr());
  if (found == kinds.end()) {
    const Kind kind = find_kind(type);
    found = kinds.emplace(type.inc_ref().ptr(), kind).first;
  }
  return found->second.python.is_valid() ? &found->second : nullptr;
}

bool needs_gradient(const Kind& kind, nb::handle tensor) {
  static const nb::handle name = PyUnicode_InternFromString("requires_grad");
  return nb::getattr(tensor, name).ptr() == Py_True && kind.is_grad_enabled().ptr() == Py_True;
}

/// None leaves the tensor to the Python kind, which says what is wrong with it.
std::optional<Tensor> view_quickly(const Kind& kind, const char* name, nb::handle object) {
  dlpack::View view{};
  if (kind.exchange == nullptr) return {};
  if (kind.exchange->view_of_object(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return {};
  }
  if (!dlpack::is_supported(view)) return {};
  const Tensor tensor = dlpack::to_tensor(name, view);
  const bool is_integer = tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64;
  if (!is_integer && needs_gradient(kind, object)) return {};
  return tensor;
}

Dims to_dims(const char* name, nb::handle sizes) {
  if (nb::len(sizes) > Dims::kMaxRank)
    fail(name, ": got ", nb::len(sizes), " axes; expected at most ", Dims::kMaxRank);
  Dims dims;
  for (const nb::handle size : sizes) dims.push_back(nb::cast<int64_t>(size));
  return dims;
}

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = checked(PyTuple_New(dims.rank()));
  for (int axis = 0; axis < dims.rank(); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, checked(PyLong_FromLongLong(dims[axis])).release().ptr());
  }
  return tuple;
}

/// Gives no object if the Python kind has to make it.
nb::object allocate_quickly(const Kind& kind, Tensor& tensor) {
  const nb::handle empty = kind.empty_strided[tensor.device.kind == DeviceKind::kCpu ? 0 : 1];
  if (!empty.is_valid() || empty.is_none()) return {};
  nb::object object =
      empty(to_tuple(tensor.shape), to_tuple(tensor.strides), kind.dtypes[static_cast<size_t>(tensor.dtype)]);
  dlpack::View view{};
  if (kind.exchange->view_of_object(object.ptr(), &view) != 0) throw nb::python_error();
  const Tensor made = dlpack::to_tensor("out", view);
  if (made.device != tensor.device) return {};  // It allocates on the current device.
  tensor.data = made.data;
  return object;
}

}  // namespace

bool is_tensor(nb::handle object) { return kind_of(object) != nullptr; }

std::string class_name(nb::handle object) { return nb::str(object.type().attr("__name__")).c_str(); }

Device device_from_index(int index) { return index < 0 ? Device{} : Device{DeviceKind::kCuda, index}; }

Tensor read_description(const char* name, nb::handle description) {
  const nb::str type(description.attr("dtype"));
  return {reinterpret_cast<void*>(nb::cast<uintptr_t>(description.attr("address"))),
          api::named<DType>(type.c_str(), api::kDTypeNames).value_or(dlpack::kStandInType),
          to_dims(name, nb::getattr(description, "shape")),
          to_dims(name, nb::getattr(description, "strides")),
          device_from_index(nb::cast<int>(description.attr("device")))};
}

Tensor Tensors::view(const char* name, nb::handle object, Access access) {
  const Kind* const kind = kind_of(object);
  if (kind == nullptr) {
    fail<TypeError>(name, ": got ", class_name(object),
                    "; expected a PyTorch tensor, a NumPy array or a DLPack tensor");
  }
  if (kind_ == nullptr) {
    kind_ = kind;
    first_ = object;
  }
  if (const std::optional<Tensor> tensor = view_quickly(*kind, name, object)) return *tensor;

  const nb::object description = kind->python.attr("describe")(name, object);
  Tensor tensor;
  bool is_writable = false;
  if (PyTuple_Check(description.ptr()) != 0) {
    tensor = read_description(name, description);
    is_writable = nb::cast<bool>(description.attr("writable"));
    if (tensor.dtype == dlpack::kStandInType) {
      stand_ins_.push_back({name, nb::str(description.attr("dtype")).c_str()});
    }
  } else {
    const dlpack::Imported imported = dlpack::read_capsule(name, description);
    tensor = dlpack::to_tensor(name, *imported.view);
    is_writable = imported.is_writable;
    if (const auto type = dlpack::unknown_type(*imported.view)) stand_ins_.push_back({name, *type});
    keep_alive(description);
  }
  if (access == Access::kWrite && !is_writable)
    fail(name, ": got a read-only tensor; expected a writable one");
  return tensor;
}

std::string Tensors::with_true_type(std::string message) const {
  for (const auto& [name, type] : stand_ins_) {
    const std::string start = api::text(name, ": got ", dlpack::kStandInType, ";");
    if (message.starts_with(start))
      return message.replace(0, start.size(), api::text(name, ": got ", type, ";"));
  }
  return message;
}

nb::object Tensors::allocate(Tensor& tensor) {
  if (nb::object object = allocate_quickly(*kind_, tensor); object.is_valid()) return object;
  const int device = tensor.device.kind == DeviceKind::kCpu ? -1 : tensor.device.index;
  nb::object object = kind_->python.attr("empty")(
      to_tuple(tensor.shape), to_str(api::kDTypeNames[static_cast<size_t>(tensor.dtype)]), device);
  tensor.data = view("out", object).data;
  return object;
}

nb::object Tensors::hand_over(nb::object allocated) const {
  return kind_->exchange != nullptr ? std::move(allocated)
                                    : kind_->python.attr("hand_over")(allocated, first_);
}

Workspace Tensors::scratch(size_t bytes, Device device) {
  if (bytes == 0) return {};
  Tensor tensor(nullptr, DType::kUInt8, {static_cast<int64_t>(bytes)}, device);
  keep_alive(allocate(tensor));
  return {tensor.data, bytes};
}

void* Tensors::stream(Device device) const {
  if (device.kind == DeviceKind::kCpu) return nullptr;
  if (kind_->exchange == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(kind_->python.attr("stream")(device.index)));
  }
  void* stream = nullptr;
  if (kind_->exchange->current_stream(dlpack::kCuda, device.index, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace foveal::binding
