// Devices and their memory, alike for the CPU and for builds with and without CUDA.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "core/kernel.h"
#include "foveal/types.h"

namespace foveal::api {

inline constexpr bool kWithCuda = FOVEAL_WITH_CUDA != 0;
inline constexpr size_t kScratchAlignment = 256;

/// Empty if there is one.
std::string why_no_gpu();

/// Makes a device current while it lives. Throws `DeviceError` if there is no such device.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool has_entered_ = false;
};

/// For a device that exists; the stream is left null.
core::Target target_of(Device device);

/// Memory that is aligned to `kScratchAlignment`. With a stream, it comes and goes in that stream's order.
class Buffer {
 public:
  Buffer(Device device, size_t bytes, std::optional<void*> stream);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  void* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  Device device() const { return device_; }

 private:
  Device device_;
  size_t bytes_;
  std::optional<void*> stream_;
  void* data_ = nullptr;
};

/// Between the host and `device`, in either direction, after the stream's work.
void copy_and_wait(Device device, void* to, const void* from, size_t bytes, void* stream = nullptr);
void synchronize(Device device);

/// Makes a GPU's stream `later` wait for the work so far on `earlier`. This and the next do nothing with a
/// stream that is being captured: its work runs when the graph does, and whoever replays that orders it.
void order_streams(Device device, void* earlier, void* later);
void finish_stream(Device device, void* stream);

}  // namespace foveal::api
