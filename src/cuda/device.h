// The CUDA runtime as dispatch needs it. No CUDA type appears here; streams are `void*`.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "core/kernel.h"
#include "core/row_copy.h"
#include "foveal/system.h"

namespace foveal::cuda {

struct Card {
  DeviceInfo info;
  int architecture;
};

/// Read once. Empty without a driver.
const std::vector<Card>& cards();
/// CUDA's reason, and the driver that is needed if that is it. Empty if there are cards.
const std::string& why_no_cards();

/// Keeps the thread's context if it is on that device. Else it makes the device's primary context current and
/// returns true, and `leave_device` brings back the context that was, or none.
bool enter_device(int index);
void leave_device() noexcept;

/// The rest act on the current device.
void* allocate(size_t bytes);
void release(void* memory) noexcept;
void* allocate_in_order(size_t bytes, void* stream);
void release_in_order(void* memory, void* stream) noexcept;

/// In either direction, after the stream's work. Returns when the copy is done.
void copy_and_wait(void* to, const void* from, size_t bytes, void* stream);
void copy_rows(const core::RowCopy& copy, const core::Target& target);

void synchronize();
void synchronize(void* stream);
bool is_capturing(void* stream);
/// Makes `later` wait for the work so far on `earlier`.
void order_streams(void* earlier, void* later);
/// The seconds between two events on the default stream, recorded before and after `enqueue`.
double time_default_stream(const std::function<void()>& enqueue);

}  // namespace foveal::cuda
