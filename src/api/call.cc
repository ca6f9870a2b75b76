#include "api/call.h"

#include <algorithm>
#include <memory>

#include "api/checks.h"
#include "api/messages.h"
#include "api/overlap.h"
#include "api/settings.h"
#include "api/views.h"
#include "cpu/interruption.h"
#include "cuda/device.h"

namespace foveal::api {
namespace {

constexpr size_t kUsualInputs = 16;

// New memory on the CPU costs a page fault for every 4 KB, which can be most of a short call's time. So a
// thread keeps its last workspace, unless that is large, or a sanitizer is to see where each one ends.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSpareBytesPerThread = 0;
#else
constexpr size_t kSpareBytesPerThread = size_t{16} << 20;
#endif
thread_local std::unique_ptr<Buffer> spare_workspace;

/// Takes the spare one away, since a call's `poll` may make another call.
std::unique_ptr<Buffer> take_cpu_workspace(size_t bytes) {
  if (spare_workspace != nullptr && spare_workspace->bytes() >= bytes) return std::move(spare_workspace);
  spare_workspace.reset();
  return std::make_unique<Buffer>(Device{}, bytes, std::nullopt);
}

void require_memory(const char* name, const Tensor& tensor) {
  if (tensor.data == nullptr && !tensor.empty()) {
    fail(name, ": got a null data pointer; expected memory for shape ", tensor.shape);
  }
}

/// Whether every offset into the view, with room to spare, fits 64 bits.
bool is_addressable(const Tensor& tensor) {
  constexpr int64_t kFar = int64_t{1} << 56;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    int64_t reach = 0;
    if (tensor.shape[axis] > 1 && (__builtin_mul_overflow(tensor.shape[axis], tensor.strides[axis], &reach) ||
                                   reach > kFar || reach < -kFar)) {
      return tensor.empty();
    }
  }
  return true;
}

}  // namespace

Call::Call(const char* name, const Tensor& first) : device_(first.device) {
  inputs_.reserve(kUsualInputs);
  inputs_.push_back({name, &first});
  require_sound(name, first);
}

void Call::require_sound(const char* name, const Tensor& tensor) const {
  if (tensor.device != device_) {
    fail(name, ": got a tensor on device ", tensor.device, "; expected ", device_, ", like ",
         inputs_[0].name);
  }
  if (std::any_of(tensor.shape.begin(), tensor.shape.end(), [](int64_t size) { return size < 0; })) {
    fail(name, ": got shape ", tensor.shape, "; expected no negative size");
  }
  if (tensor.strides.rank() != tensor.rank() || !is_addressable(tensor)) {
    fail(name, ": got strides ", tensor.strides, "; expected one for each axis of ", tensor.shape,
         ", spanning at most 2^56 elements");
  }
  const auto bytes = static_cast<uintptr_t>(core::element_bytes(tensor.dtype));
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (bytes - 1)) != 0 && !tensor.empty()) {
    fail(name, ": got a misaligned address; expected a multiple of ", bytes, " for ", tensor.dtype);
  }
}

const Tensor& Call::input(const char* name, const Tensor& tensor) {
  require_sound(name, tensor);
  inputs_.push_back({name, &tensor});
  return tensor;
}

void Call::add_result(const char* name, DType dtype, const Dims& shape, std::optional<DType> other_type) {
  results_[result_count_++] = {name, Tensor(nullptr, dtype, shape, device_), other_type};
}

void Call::set_result(size_t index, const Tensor& tensor) {
  Result& result = results_[index];
  require_shape(result.name, tensor, result.tensor.shape);
  result.other_type ? require_type(result.name, tensor.dtype, {result.tensor.dtype, *result.other_type})
                    : require_type(result.name, tensor.dtype, {result.tensor.dtype});
  require_sound(result.name, tensor);
  result.tensor = tensor;
  require_apart(result.name, result.tensor);
  // Kernels take any outer strides for the first result, and none for the statistics.
  index == 0 ? require_contiguous_rows(result.name, tensor) : require_contiguous(result.name, tensor);
}

void Call::require_apart(const char* name, const Tensor& tensor) const {
  if (overlaps_itself(tensor)) {
    fail(name, ": got strides ", tensor.strides, " for shape ", tensor.shape,
         ", so its elements overlap; expected memory for each");
  }
  const auto require = [&](const char* other_name, const Tensor& other) {
    if (&other != &tensor && overlap(tensor, other)) {
      fail(name, ": got memory that overlaps ", other_name, "; expected memory of its own");
    }
  };
  for (const Input& input : inputs_) require(input.name, *input.tensor);
  for (size_t index = 0; index < result_count_; ++index) require(results_[index].name, result(index));
}

size_t Call::reserve(size_t bytes) {
  const size_t offset = reserved_bytes_;
  reserved_bytes_ += core::round_up(bytes, kScratchAlignment);
  return offset;
}

core::TokenRows Call::place_queries(const Tensor& q, std::optional<DType> widened_to, const QueryTail& tail) {
  const core::TokenRows rows = query_layout(q, widened_to.value_or(q.dtype), tail);
  if (rows.data == q.data || (rows.type == q.dtype && tail.rows == nullptr && !needs_copy(q))) return rows;
  const int token_axes = q.rank() - 2;
  for (const Tensor* part : {&q, tail.rows}) {
    if (part == nullptr) continue;
    query_copies_.push_back(
        {.to = rows,
         .from = token_rows("q", *part, token_axes, true),
         .column_stride = part->shape[-1] > 1 ? part->strides[-1] * core::element_bytes(q.dtype) : 0,
         .tokens = require_count("q", q.shape, token_axes, "tokens"),
         .heads = static_cast<int>(q.shape[-2]),
         .width = static_cast<int>(part->shape[-1]),
         .adds = !query_copies_.empty() && tail.start < q.shape[-1]});
  }
  tail_start_ = tail.start;
  query_offset_ = reserve(static_cast<size_t>(query_copies_[0].rows() * rows.head_stride));
  return rows;
}

void Call::fetch_queries(core::TokenRows& rows, uint8_t* workspace) {
  if (query_copies_.empty()) return;
  rows.data = workspace + query_offset_;
  for (uint8_t* start = rows.data; core::RowCopy copy : query_copies_) {
    copy.to.data = start;
    backend().copy_rows(copy, target_);
    start += tail_start_ * core::element_bytes(rows.type);
  }
}

void Call::fill(const Tensor& tensor, int token_axes, uint32_t bits) const {
  if (tensor.empty()) return;
  const bool has_heads = tensor.rank() == token_axes + 2;
  backend().copy_rows({.to = token_rows("out", tensor, token_axes, has_heads),
                       .from = {},
                       .fill = bits,
                       .tokens = require_count("out", tensor.shape, token_axes, "tokens"),
                       .heads = has_heads ? static_cast<int>(tensor.shape[-2]) : 1,
                       .width = static_cast<int>(tensor.shape[-1])},
                      target_);
}

void Call::prepare_once() {
  if (guard_) return;
  guard_.emplace(device_);
  target_ = target_of(device_);
  prepare();
}

size_t Call::workspace_bytes() {
  prepare_once();
  return reserved_bytes_ > 0 ? reserved_bytes_ + kScratchAlignment : 0;
}

const char* Call::kernel_name() {
  prepare_once();
  return kernel_name_;
}

void Call::require_workspace(const Workspace& workspace) {
  const size_t needed = workspace_bytes();
  if (workspace.bytes < needed)
    fail("workspace: got ", workspace.bytes, " bytes; expected at least ", needed);
  const Tensor used(workspace.data, DType::kUInt8, {static_cast<int64_t>(needed)}, device_);
  require_memory("workspace", used);
  require_apart("workspace", used);
}

bool Call::should_check_contents() const {
  if constexpr (kWithCuda) {
    // While a graph is captured, the values don't exist yet.
    if (device_.kind == DeviceKind::kCuda) return checks_on_gpu() && !cuda::is_capturing(target_.stream);
  }
  return true;
}

void Call::run(const Context& context) {
  for (const Input& input : inputs_) require_memory(input.name, *input.tensor);
  for (const Result& result : results()) require_memory(result.name, result.tensor);
  prepare_once();
  target_.stream = context.stream;
  if (context.workspace) require_workspace(*context.workspace);
  if (should_check_contents()) {
    HostCopies copies(target_);
    check_contents(copies);
  }

  const auto launch_in = [this](void* memory) {
    uint8_t* const start = address_of(memory);
    launch(start + (-reinterpret_cast<uintptr_t>(start) & (kScratchAlignment - 1)));
  };
  std::optional<cpu::Interruption> interruption;
  if (device_.kind == DeviceKind::kCpu) interruption.emplace(context.poll);
  if (context.workspace || reserved_bytes_ == 0) {
    launch_in(context.workspace ? context.workspace->data : nullptr);
  } else if (device_.kind != DeviceKind::kCpu) {
    launch_in(Buffer(device_, reserved_bytes_, context.stream).data());
  } else {
    std::unique_ptr<Buffer> own = take_cpu_workspace(reserved_bytes_);
    launch_in(own->data());
    if (own->bytes() <= kSpareBytesPerThread * static_cast<size_t>(target_.processors + 1))
      spare_workspace = std::move(own);
  }
}

}  // namespace foveal::api
