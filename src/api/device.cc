#include "api/device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "api/messages.h"
#include "api/settings.h"
#include "cpu/backend.h"
#include "cuda/device.h"

namespace foveal::api {

DeviceGuard::DeviceGuard(Device device) {
  if (device.kind == DeviceKind::kCpu) return;
  if constexpr (kWithCuda) {
    const auto count = static_cast<int>(cuda::cards().size());
    if (device.index < 0 || device.index >= count) {
      fail<DeviceError>("device: got ", device, "; CUDA finds ", count, " devices",
                        count == 0 ? " (the NVIDIA driver may be missing or too old)" : "");
    }
    if (const int previous = cuda::exchange_device(device.index); previous != device.index)
      previous_ = previous;
  } else {
    fail<DeviceError>("device: got ", device, "; expected cpu, since Foveal was built without CUDA");
  }
}

DeviceGuard::~DeviceGuard() {
  if constexpr (kWithCuda) {
    if (previous_) cuda::restore_device(*previous_);
  }
}

core::Target target_of(Device device) {
  if constexpr (kWithCuda) {
    if (device.kind == DeviceKind::kCuda) {
      const cuda::Card& card = cuda::cards()[static_cast<size_t>(device.index)];
      return {device, card.architecture, card.info.processors,
              std::min(card.info.shared_bytes, shared_bytes_limit())};
    }
  }
  return cpu::target();
}

Buffer::Buffer(Device device, size_t bytes, std::optional<void*> stream)
    : device_(device), bytes_(bytes), stream_(stream) {
  const DeviceGuard guard(device);
  if (bytes == 0) return;
  if (device.kind == DeviceKind::kCpu) {
    data_ = operator new (bytes, std::align_val_t{kScratchAlignment});
  } else if constexpr (kWithCuda) {
    data_ = stream ? cuda::allocate_in_order(bytes, *stream) : cuda::allocate(bytes);
  }
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  if (device_.kind == DeviceKind::kCpu) {
    operator delete (data_, std::align_val_t{kScratchAlignment});
  } else if constexpr (kWithCuda) {
    try {
      const DeviceGuard guard(device_);
      stream_ ? cuda::release_in_order(data_, *stream_) : cuda::release(data_);
    } catch (const DeviceError&) {
      // The runtime has shut down, and the memory has gone with it.
    }
  }
}

void copy_and_wait(Device device, void* to, const void* from, size_t bytes, [[maybe_unused]] void* stream) {
  const DeviceGuard guard(device);
  if (bytes == 0) return;
  if (device.kind == DeviceKind::kCpu) {
    std::memcpy(to, from, bytes);
  } else if constexpr (kWithCuda) {
    cuda::copy_and_wait(to, from, bytes, stream);
  }
}

void synchronize(Device device) {
  const DeviceGuard guard(device);
  if constexpr (kWithCuda) {
    if (device.kind == DeviceKind::kCuda) cuda::synchronize();
  }
}

}  // namespace foveal::api
