// Checks on one argument, which they name when they throw.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "foveal/tensor.h"

namespace foveal::api {

inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 1024;

/// The first `axes` sizes, then `more`.
Dims leading(const Dims& shape, int axes, std::initializer_list<std::int64_t> more = {});

/// Returns the value. `what` says what it counts, such as " heads".
int require_between(const char* name, std::int64_t value, std::int64_t low, std::int64_t high,
                    const char* what = "");

/// The product of the first `axes` sizes, which must be below 2^31.
int require_count(const char* name, const Dims& shape, int axes, const char* what);

/// Returns the value as fp32, in which it must be finite.
float require_finite(const char* name, double value);
float require_positive(const char* name, double value);

/// `forms` names the shapes that are expected.
void require_rank(const char* name, const Tensor& tensor, int low, int high, const char* forms);
void require_shape(const char* name, const Tensor& tensor, const Dims& shape);

void require_type(const char* name, DType dtype, std::initializer_list<DType> allowed);
void require_index_type(const char* name, DType dtype);
void require_float_type(const char* name, DType dtype);
/// A type that the device computes attention in.
void require_query_type(const char* name, const Tensor& tensor);

bool has_contiguous_rows(const Tensor& tensor);
void require_contiguous_rows(const char* name, const Tensor& tensor);
void require_contiguous(const char* name, const Tensor& tensor);

}  // namespace foveal::api
