#include "dlpack.h"

#include <algorithm>
#include <array>
#include <memory>

#include "api/messages.h"

namespace foveal::binding::dlpack {
namespace {

namespace nb = nanobind;
using api::fail;

constexpr int32_t kCudaHost = 3;
constexpr int32_t kCudaManaged = 13;
constexpr uint64_t kReadOnly = 1;

/// Indexed by `DType`.
constexpr std::array<DataType, api::kDTypeNames.size()> kDataTypes = {
    {{2, 32, 1}, {2, 16, 1}, {4, 16, 1}, {10, 8, 1}, {1, 8, 1}, {0, 32, 1}, {0, 64, 1}, {6, 8, 1}}};

std::optional<DType> dtype_of(const View& view) {
  const auto* const found = std::find(kDataTypes.begin(), kDataTypes.end(), view.dtype);
  if (found == kDataTypes.end()) return {};
  return static_cast<DType>(found - kDataTypes.begin());
}

std::optional<Device> device_of(const View& view) {
  if (view.device_type == kCpu || view.device_type == kCudaHost) return Device{};
  if (view.device_type == kCuda || view.device_type == kCudaManaged) {
    return Device{DeviceKind::kCuda, view.device_index};
  }
  return {};
}

/// Points into `tensor`.
View to_view(Tensor& tensor) {
  return {.data = tensor.data,
          .device_type = tensor.device.kind == DeviceKind::kCpu ? kCpu : kCuda,
          .device_index = tensor.device.index,
          .rank = tensor.rank(),
          .dtype = kDataTypes[static_cast<size_t>(tensor.dtype)],
          .shape = &tensor.shape[0],
          .strides = &tensor.strides[0],
          .byte_offset = 0};
}

struct Export {
  Managed managed;
  Tensor tensor;
  nb::object owner;
};

/// A consumer may call this from any thread.
void release_export(Managed* managed) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  delete static_cast<Export*>(managed->owner);
}

void release_unless_consumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    release_export(static_cast<Managed*>(PyCapsule_GetPointer(capsule, "dltensor")));
  }
}

}  // namespace

const ExchangeApi* exchange_api(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (table != nullptr && table->major != 1) table = table->previous;
  return table != nullptr && table->view_of_object != nullptr ? table : nullptr;
}

bool is_supported(const View& view) {
  return dtype_of(view) && device_of(view) && view.rank <= Dims::kMaxRank;
}

std::optional<std::string> unknown_type(const View& view) {
  if (dtype_of(view)) return {};
  constexpr std::array kFamilies = {"int", "uint", "float"};  // Indexed by code.
  const auto [code, bits, lanes] = view.dtype;
  if (code < kFamilies.size() && lanes == 1) return api::text(kFamilies[code], int{bits});
  return api::text("a type of ", bits * lanes, " bits with DLPack code ", int{code});
}

Tensor to_tensor(const char* name, const View& view) {
  const std::optional<Device> device = device_of(view);
  if (!device)
    fail(name, ": got a tensor on DLPack device type ", view.device_type, "; expected cpu or cuda");
  if (view.rank > Dims::kMaxRank) fail(name, ": got ", view.rank, " axes; expected at most ", Dims::kMaxRank);
  Dims shape;
  for (int axis = 0; axis < view.rank; ++axis) shape.push_back(view.shape[axis]);
  Tensor tensor(view.data != nullptr ? static_cast<char*>(view.data) + view.byte_offset : nullptr,
                dtype_of(view).value_or(kStandInType), shape, *device);
  for (int axis = 0; axis < view.rank && view.strides != nullptr; ++axis)
    tensor.strides[axis] = view.strides[axis];
  return tensor;
}

Imported read_capsule(const char* name, nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return {&static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->view, true};
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* tensor = static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (tensor->major == 1) return {&tensor->view, (tensor->flags & kReadOnly) == 0};
  }
  fail<TypeError>(name, ": got an unknown object from __dlpack__; expected an unused DLPack 0 or 1 capsule");
}

nb::object make_capsule(const Tensor& tensor, nb::object owner) {
  auto exported = std::make_unique<Export>(Export{{}, tensor, std::move(owner)});
  exported->managed = {to_view(exported->tensor), exported.get(), release_export};
  PyObject* const capsule = PyCapsule_New(&exported->managed, "dltensor", release_unless_consumed);
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(exported.release());
  return nb::steal(capsule);
}

}  // namespace foveal::binding::dlpack
