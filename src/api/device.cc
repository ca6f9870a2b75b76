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

std::string why_no_gpu() {
  if constexpr (kWithCuda) return cuda::why_no_cards();
  return "Foveal was built without CUDA";
}

DeviceGuard::DeviceGuard(Device device) {
  if (device.kind == DeviceKind::kCpu) return;
  if constexpr (kWithCuda) {
    const auto count = static_cast<int>(cuda::cards().size());
    if (count == 0) fail<DeviceError>("device: got ", device, "; expected cpu, since ", why_no_gpu());
    if (device.index < 0 || device.index >= count) {
      fail<DeviceError>("device: got ", device, "; CUDA finds ", count, " devices");
    }
    has_entered_ = cuda::enter_device(device.index);
  } else {
    fail<DeviceError>("device: got ", device, "; expected cpu, since ", why_no_gpu());
  }
}

DeviceGuard::~DeviceGuard() {
  if constexpr (kWithCuda) {
    if (has_entered_) cuda::leave_device();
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

void order_streams(Device device, void* earlier, void* later) {
  if (earlier == later) return;
  const DeviceGuard guard(device);
  if constexpr (kWithCuda) {
    // Asking about the default stream fails while another is captured.
    const auto is_captured = [](void* stream) { return stream != nullptr && cuda::is_capturing(stream); };
    if (!is_captured(earlier) && !is_captured(later)) cuda::order_streams(earlier, later);
  }
}

void finish_stream(Device device, [[maybe_unused]] void* stream) {
  const DeviceGuard guard(device);
  if constexpr (kWithCuda) {
    if (!cuda::is_capturing(stream)) cuda::synchronize(stream);
  }
}

}  // namespace foveal::api
