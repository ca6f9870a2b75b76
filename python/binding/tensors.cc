#include "tensors.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "api/device.h"
#include "api/messages.h"
#include "core/numbers.h"
#include "dlpack.h"

namespace foveal::binding {

/// A `foveal._kinds.Kind`. These live until the process ends, so they hold bare handles.
struct Kind {
  nb::handle python;
  nb::handle mark_written;
  bool hides_streams = false;
  const DLPackExchangeAPI* exchange = nullptr;  ///< Set for PyTorch 2.10 and later, like the rest.
  nb::handle is_grad_enabled;
  nb::handle is_neg;
  nb::handle forward_ad;
  nb::handle current_device;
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
  kind.mark_written = nb::getattr(python, "mark_written").release();
  kind.hides_streams = nb::cast<bool>(python.attr("hides_streams"));
  kind.exchange = dlpack::exchange_api(nb::object(python.attr("exchange_api")));
  if (kind.exchange != nullptr) {
    const nb::object torch = nb::module_::import_("torch");
    kind.is_grad_enabled = nb::getattr(torch, "is_grad_enabled").release();
    kind.is_neg = nb::getattr(torch.attr("Tensor"), "is_neg").release();
    kind.forward_ad = nb::getattr(torch.attr("autograd"), "forward_ad").release();
    kind.current_device = nb::getattr(python, "current_device").release();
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

bool may_have_tangents(const Kind& kind) {
  static const nb::handle name = PyUnicode_InternFromString("_current_level");
  return nb::cast<int>(nb::getattr(kind.forward_ad, name)) >= 0;
}

/// The address of a tensor without memory is its offset, which is far below most true addresses.
bool lacks_memory(const Tensor& tensor, nb::handle object) {
  constexpr uintptr_t kBeyondOffsets = uintptr_t{1} << 44;
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  return address < kBeyondOffsets && !tensor.empty() &&
         address == nb::cast<uintptr_t>(object.attr("storage_offset")()) * core::element_bytes(tensor.dtype);
}

/// None leaves the tensor to the Python kind, which says what is wrong with it.
std::optional<Tensor> view_quickly(const Kind& kind, const char* name, nb::handle object) {
  DLTensor view{};
  if (kind.exchange->dltensor_from_py_object_no_sync(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return {};
  }
  if (!dlpack::is_supported(view)) return {};
  const Tensor tensor = dlpack::to_tensor(name, view);
  const bool is_integer = tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64;
  if (!is_integer && needs_gradient(kind, object)) return {};
  if (kind.is_neg(object).ptr() == Py_True || lacks_memory(tensor, object)) return {};
  return tensor;
}

void* stream_of(const Kind& kind, Device device) {
  if (kind.exchange == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(kind.python.attr("stream")(device.index)));
  }
  void* stream = nullptr;
  if (kind.exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
  return stream;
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
  if (empty.is_none()) return {};
  nb::object object =
      empty(to_tuple(tensor.shape), to_tuple(tensor.strides), kind.dtypes[static_cast<size_t>(tensor.dtype)]);
  DLTensor view{};
  if (kind.exchange->dltensor_from_py_object_no_sync(object.ptr(), &view) != 0) throw nb::python_error();
  tensor.data = dlpack::to_tensor("out", view).data;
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
    takes_short_cut_ = kind->exchange != nullptr && !may_have_tangents(*kind);
  } else if (kind != kind_ &&
             std::find(other_kinds_.begin(), other_kinds_.end(), kind) == other_kinds_.end()) {
    other_kinds_.push_back(kind);
  }
  if (access == Access::kWrite && !kind->mark_written.is_none()) written_.push_back(object);
  if (takes_short_cut_ && kind->exchange != nullptr) {
    if (const std::optional<Tensor> tensor = view_quickly(*kind, name, object)) return *tensor;
  }
  return view_slowly(*kind, name, object, access);
}

Tensor Tensors::view_slowly(const Kind& kind, const char* name, nb::handle object, Access access) {
  const nb::object description = kind.python.attr("describe")(name, object, kind_->python);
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
    is_writable = imported.is_writable && !nb::cast<bool>(kind.python.attr("is_immutable"));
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
  // The short cut allocates on the current device, where it would also make a context.
  if (!is_device_current_) {
    is_device_current_ =
        kind_->exchange != nullptr && (tensor.device.kind == DeviceKind::kCpu ||
                                       nb::cast<int>(kind_->current_device()) == tensor.device.index);
  }
  if (is_device_current_) {
    if (nb::object object = allocate_quickly(*kind_, tensor); object.is_valid()) return object;
  }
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

void Tensors::mark_written() const {
  for (const nb::handle object : written_) kind_of(object)->mark_written(object);
}

void* Tensors::enter_stream(Device device) const {
  void* const stream = stream_of(*kind_, device);
  for (const Kind* kind : other_kinds_) api::order_streams(device, stream_of(*kind, device), stream);
  return stream;
}

void Tensors::leave_stream(Device device, void* stream) const {
  bool must_wait = kind_->hides_streams;
  for (const Kind* kind : other_kinds_) {
    api::order_streams(device, stream, stream_of(*kind, device));
    must_wait |= kind->hides_streams;
  }
  if (must_wait) {
    const nb::gil_scoped_release release;
    api::finish_stream(device, stream);
  }
}

}  // namespace foveal::binding
