// One call of an operation. Its constructor checks the inputs and says what the results look like; then the
// results get memory, a kernel is chosen, and it runs. Nothing is written before `run` has made its checks.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "api/backend.h"
#include "api/contents.h"
#include "api/device.h"
#include "api/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::api {

/// The arguments must outlive the call.
class Call {
 public:
  struct Result {
    const char* name = nullptr;
    Tensor tensor;                      ///< Contiguous and without memory, until it is set.
    std::optional<DType> other_type{};  ///< That the caller's own tensor may have.
  };

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  Device device() const { return device_; }

  /// Whoever allocates a result need only fill in its `data`.
  std::span<Result> results() { return {results_.data(), result_count_}; }
  /// Checks and takes the caller's own tensor.
  void set_result(size_t index, const Tensor& tensor);

  /// The results must be set before the first of these.
  size_t workspace_bytes();
  const char* kernel_name();
  void run(const Context& context);

  /// Checks that a tensor is sound and on the call's device, and remembers it.
  const Tensor& input(const char* name, const Tensor& tensor);

 protected:
  /// The call runs on the device of its first input.
  Call(const char* name, const Tensor& first);

  /// Chooses the kernel and reserves the workspace.
  virtual void prepare() = 0;
  /// Checks the values of lengths, offsets and tables.
  virtual void check_contents(HostCopies& /*copies*/) const {}
  virtual void launch(uint8_t* workspace) = 0;

  void add_result(const char* name, DType dtype, const Dims& shape, std::optional<DType> other_type = {});
  const Tensor& result(size_t index) const { return results_[index].tensor; }
  /// For a tensor that is written: it must not overlap itself, another input or a result.
  void require_apart(const char* name, const Tensor& tensor) const;
  void set_kernel_name(const char* name) { kernel_name_ = name; }

  /// Returns the offset of so many bytes in the workspace.
  size_t reserve(size_t bytes);

  /// Rows that every kernel takes: `q` itself, or a copy, which `fetch_queries` makes in the workspace. A
  /// `tail` is joined to it there.
  core::TokenRows place_queries(const Tensor& q, std::optional<DType> widened_to = {},
                                const QueryTail& tail = {});
  void fetch_queries(core::TokenRows& rows, uint8_t* workspace);

  /// Sets each element of the tensor, whose last axis is contiguous, to these bits.
  void fill(const Tensor& tensor, int token_axes, uint32_t bits) const;

  const core::Target& target() const { return target_; }
  const Backend& backend() const { return backend_of(device_); }

 private:
  struct Input {
    const char* name;
    const Tensor* tensor;
  };

  void require_sound(const char* name, const Tensor& tensor) const;
  void require_workspace(const Workspace& workspace);
  void prepare_once();
  bool should_check_contents() const;

  Device device_;
  std::optional<DeviceGuard> guard_;
  core::Target target_;
  std::vector<Input> inputs_;
  std::array<Result, 3> results_;
  size_t result_count_ = 0;
  size_t reserved_bytes_ = 0;
  const char* kernel_name_ = "none";
  std::vector<core::RowCopy> query_copies_;  ///< Of each part of the rows, in order.
  size_t query_offset_ = 0;
  int64_t tail_start_ = 0;
};

}  // namespace foveal::api
