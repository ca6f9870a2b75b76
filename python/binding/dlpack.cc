#include "dlpack.h"

#include <algorithm>
#include <array>
#include <memory>

#include "api/messages.h"

namespace foveal::binding::dlpack {
namespace {

namespace nb = nanobind;
using api::fail;

/// Indexed by `DType`.
constexpr std::array<DLDataType, api::kDTypeNames.size()> kDataTypes = {{{kDLFloat, 32, 1},
                                                                         {kDLFloat, 16, 1},
                                                                         {kDLBfloat, 16, 1},
                                                                         {kDLFloat8_e4m3fn, 8, 1},
                                                                         {kDLUInt, 8, 1},
                                                                         {kDLInt, 32, 1},
                                                                         {kDLInt, 64, 1},
                                                                         {kDLBool, 8, 1}}};

std::optional<DType> dtype_of(const DLTensor& view) {
  const auto* const found = std::find_if(kDataTypes.begin(), kDataTypes.end(), [&](DLDataType type) {
    return type.code == view.dtype.code && type.bits == view.dtype.bits && type.lanes == view.dtype.lanes;
  });
  if (found == kDataTypes.end()) return {};
  return static_cast<DType>(found - kDataTypes.begin());
}

std::optional<Device> device_of(const DLTensor& view) {
  const auto [type, index] = view.device;
  if (type == kDLCPU || type == kDLCUDAHost) return Device{};
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device{DeviceKind::kCuda, index};
  return {};
}

/// Points into `tensor`.
DLTensor to_view(Tensor& tensor) {
  return {.data = tensor.data,
          .device = {tensor.device.kind == DeviceKind::kCpu ? kDLCPU : kDLCUDA, tensor.device.index},
          .ndim = tensor.rank(),
          .dtype = kDataTypes[static_cast<size_t>(tensor.dtype)],
          .shape = &tensor.shape[0],
          .strides = &tensor.strides[0],
          .byte_offset = 0};
}

struct Export {
  DLManagedTensor managed;
  Tensor tensor;
  nb::object owner;
};

/// A consumer may call this from any thread.
void release_export(DLManagedTensor* managed) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  delete static_cast<Export*>(managed->manager_ctx);
}

void release_unless_consumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    release_export(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
  }
}

}  // namespace

const DLPackExchangeAPI* exchange_api(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header =
      static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* const table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
}

bool is_supported(const DLTensor& view) {
  return dtype_of(view) && device_of(view) && view.ndim <= Dims::kMaxRank;
}

std::optional<std::string> unknown_type(const DLTensor& view) {
  if (dtype_of(view)) return {};
  constexpr std::array kFamilies = {"int", "uint", "float"};  // Indexed by code.
  const auto [code, bits, lanes] = view.dtype;
  if (code < kFamilies.size() && lanes == 1) return api::text(kFamilies[code], int{bits});
  return api::text("a type of ", bits * lanes, " bits with DLPack code ", int{code});
}

Tensor to_tensor(const char* name, const DLTensor& view) {
  const std::optional<Device> device = device_of(view);
  if (!device)
    fail(name, ": got a tensor on DLPack device type ", int{view.device.device_type},
         "; expected cpu or cuda");
  if (view.ndim > Dims::kMaxRank) fail(name, ": got ", view.ndim, " axes; expected at most ", Dims::kMaxRank);
  Dims shape;
  for (int axis = 0; axis < view.ndim; ++axis) shape.push_back(view.shape[axis]);
  Tensor tensor(view.data != nullptr ? static_cast<char*>(view.data) + view.byte_offset : nullptr,
                dtype_of(view).value_or(kStandInType), shape, *device);
  for (int axis = 0; axis < view.ndim && view.strides != nullptr; ++axis)
    tensor.strides[axis] = view.strides[axis];
  return tensor;
}

Imported read_capsule(const char* name, nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return {&static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor, true};
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* tensor =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    // What is written to a copy is lost.
    constexpr uint64_t kUnwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    if (tensor->version.major == DLPACK_MAJOR_VERSION)
      return {&tensor->dl_tensor, (tensor->flags & kUnwritable) == 0};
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
