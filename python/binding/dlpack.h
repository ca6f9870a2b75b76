// The DLPack structures that Foveal reads and writes. Their layout is fixed by the standard (version 1).
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>

#include "foveal/tensor.h"

namespace foveal::binding::dlpack {

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;

  friend bool operator==(DataType, DataType) = default;
};

struct View {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;  ///< Null if contiguous.
  uint64_t byte_offset;
};

struct Managed {
  View view;
  void* owner;
  void (*release)(Managed*);
};

struct Versioned {
  uint32_t major;
  uint32_t minor;
  void* owner;
  void (*release)(Versioned*);
  uint64_t flags;
  View view;
};

/// What a tensor type's `__dlpack_c_exchange_api__` points to. Each function returns 0 if it succeeds.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const ExchangeApi* previous;
  int (*allocate)(View* prototype, Versioned** tensor, void* error,
                  void (*set_error)(void* error, const char* kind, const char* message));
  int (*from_object)(void* object, Versioned** tensor);
  int (*to_object)(Versioned* tensor, void** object);
  int (*view_of_object)(void* object, View* view);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;

/// What a tensor of an unknown type is viewed as. No argument takes it, so each says what it does expect.
inline constexpr DType kStandInType = DType::kBool;

/// Null if the capsule holds another major version, or lacks a function that Foveal needs.
const ExchangeApi* exchange_api(nanobind::handle capsule);

/// Whether Foveal knows the view's type and device, and has room for its axes.
bool is_supported(const View& view);
/// The name of the view's type, if Foveal doesn't know it.
std::optional<std::string> unknown_type(const View& view);
/// Throws, naming the argument, for an unknown device or too many axes.
Tensor to_tensor(const char* name, const View& view);

struct Imported {
  const View* view;
  bool is_writable;
};

/// Reads a capsule without consuming it: the memory lives as long as the capsule does.
Imported read_capsule(const char* name, nanobind::handle capsule);
nanobind::object make_capsule(const Tensor& tensor, nanobind::object owner);

}  // namespace foveal::binding::dlpack
