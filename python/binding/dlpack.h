// DLPack's tensors as Foveal's, and back.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "foveal/tensor.h"

namespace foveal::binding::dlpack {

/// What a tensor of an unknown type is viewed as. It is no enumerator, so each argument refuses it and says
/// what it does expect.
inline constexpr auto kStandInType = static_cast<DType>(0xFF);

/// Null if the capsule holds another major version, or lacks a function that Foveal needs.
const DLPackExchangeAPI* exchange_api(nanobind::handle capsule);

/// Whether Foveal knows the view's type and device, and has room for its axes.
bool is_supported(const DLTensor& view);
/// The name of the view's type, if Foveal doesn't know it.
std::optional<std::string> unknown_type(const DLTensor& view);
/// Throws, naming the argument, for an unknown device or too many axes.
Tensor to_tensor(const char* name, const DLTensor& view);

struct Imported {
  const DLTensor* view;
  bool is_writable;
};

/// Reads a capsule without consuming it: the memory lives as long as the capsule does.
Imported read_capsule(const char* name, nanobind::handle capsule);
nanobind::object make_capsule(const Tensor& tensor, nanobind::object owner);

}  // namespace foveal::binding::dlpack
