// The CUDA runtime as dispatch needs it. No CUDA type appears here; streams are `void*`.
#pragma once

#include <cstddef>
#include <functional>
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

/// Makes a device current, and returns the one that was.
int exchange_device(int index);
void restore_device(int index) noexcept;

/// The rest act on the current device.
void* allocate(size_t bytes);
void release(void* memory) noexcept;
void* allocate_in_order(size_t bytes, void* stream);
void release_in_order(void* memory, void* stream) noexcept;

/// In either direction, after the stream's work. Returns when the copy is done.
void copy_and_wait(void* to, const void* from, size_t bytes, void* stream);
void copy_rows(const core::RowCopy& copy, const core::Target& target);

void synchronize();
bool is_capturing(void* stream);
/// Makes later work on `stream` wait for the default stream's work so far.
void wait_for_default_stream(void* stream);
/// The seconds between two events on the default stream, recorded before and after `enqueue`.
double time_default_stream(const std::function<void()>& enqueue);

}  // namespace foveal::cuda
