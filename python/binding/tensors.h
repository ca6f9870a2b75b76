// Python's tensors as views, and new ones of the same kind. What each kind needs is written in
// foveal/_kinds.py; PyTorch's tensors take a short cut here, since a GPU call has only microseconds.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::binding {

namespace nb = nanobind;

struct Kind;

bool is_tensor(nb::handle object);
std::string class_name(nb::handle object);

/// Python names a device by its index, the CPU being -1.
Device device_from_index(int index);
/// Reads a `foveal._kinds.View`.
Tensor read_description(const char* name, nb::handle description);

/// The tensors of one call. Results are of the kind of the first that was viewed.
class Tensors {
 public:
  enum class Access : uint8_t { kRead, kWrite };

  /// The view is valid while both the object and these tensors live.
  Tensor view(const char* name, nb::handle object, Access access = Access::kRead);
  void keep_alive(nb::object object) { kept_.push_back(std::move(object)); }
  /// Makes the refusal of a `dlpack::kStandInType` name the type that was given.
  std::string with_true_type(std::string message) const;

  /// Gives memory to a contiguous view, and returns the object that holds it.
  nb::object allocate(Tensor& tensor);
  /// What the caller gets for an allocated tensor, once its kernels are queued.
  nb::object hand_over(nb::object allocated) const;

  /// From the framework's allocator, which knows of its streams and graphs. Lives as long as these tensors.
  Workspace scratch(size_t bytes, Device device);

  /// Tells the libraries of the tensors that were viewed for writing.
  void mark_written() const;

  /// Returns the first tensor's stream, after making it wait for the streams of the other tensors' libraries.
  void* enter_stream(Device device) const;
  /// Makes those libraries wait for the call in turn.
  void leave_stream(Device device, void* stream) const;

 private:
  struct StandIn {
    const char* name;
    std::string type;
  };

  Tensor view_slowly(const Kind& kind, const char* name, nb::handle object, Access access);

  nb::handle first_;
  const Kind* kind_ = nullptr;
  bool takes_short_cut_ = false;
  bool is_device_current_ = false;
  std::vector<const Kind*> other_kinds_;
  std::vector<nb::handle> written_;
  std::vector<nb::object> kept_;
  std::vector<StandIn> stand_ins_;
};

}  // namespace foveal::binding
