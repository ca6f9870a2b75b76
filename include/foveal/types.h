#pragma once

#include <cstdint>

namespace foveal {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4m3,
  kUInt8,
  kInt32,
  kInt64,
  kBool,
};

/// How a cache stores its rows. docs/cache-formats.md has the byte layouts.
enum class KvFormat : std::uint8_t {
  kPlain,  ///< Elements of the tensor's own type.
  kV32Fp8,
  kV4Fp8,
  kV41Fp8,
  kV41Fp4,
  kIndexFp8,
  kV32Fp8Nope,
  kV41Fp8Split,
  kV41Fp4Split,
};

/// How a plan deals its work items to workers.
enum class Schedule : std::uint8_t {
  kAuto,
  kGrid,        ///< One worker an item.
  kPersistent,  ///< A balanced list for each multiprocessor, or a few for each CPU thread.
  kPerHead,     ///< Balanced lists, repeated for each KV head.
};

enum class DeviceKind : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  friend bool operator==(Device, Device) = default;
};

}  // namespace foveal
