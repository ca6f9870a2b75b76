#pragma once

#include <cstddef>
#include <functional>
#include <optional>

namespace foveal {

/// Scratch memory on the call's device, at any alignment and with any contents.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where a call runs. Its device is that of its tensors.
struct Context {
  void* stream = nullptr;                ///< A `cudaStream_t`. A call on the CPU returns when it is done.
  std::optional<Workspace> workspace{};  ///< Without one, the call allocates its own, in stream order.
  /// A long call on the CPU calls this about five times a second, on the caller's thread. If it throws, the
  /// call stops and throws the same; its results may then hold anything.
  std::function<void()> poll{};
};

}  // namespace foveal
