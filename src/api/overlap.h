// Whether views share memory. Both tests may take a rare, finely interleaved layout for an overlap.
#pragma once

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::api {

/// The bytes from a view's lowest element to the end of its highest.
struct Extent {
  std::intptr_t begin;
  std::intptr_t end;
};

/// For a view that is not empty.
Extent extent_of(const Tensor& tensor);

bool overlaps_itself(const Tensor& tensor);

/// Slices of one buffer that take different parts of each row, token or page don't overlap.
bool overlap(const Tensor& first, const Tensor& second);

}  // namespace foveal::api
