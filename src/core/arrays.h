// The callers' tensors as kernels see them: a pointer and 64-bit strides.
#pragma once

#include "core/numbers.h"
#include "core/portable.h"

namespace foveal::core {

/// An integer as it was loaded. A GPU thread stalls where it first computes with one, so loaders fetch
/// entries a step before they take their values.
struct IndexEntry {
  int32_t low = 0;
  int32_t high = 0;
};

using AliasedInt [[gnu::may_alias]] = int32_t;

/// Lengths, offsets, tables and index lists: int32 or int64, with up to three axes. An array may be absent.
struct IndexArray {
  const void* data = nullptr;
  int64_t strides[3] = {};  ///< In bytes; unused axes are last.
  bool is_int64 = false;    ///< False if it is absent.

  FOVEAL_HD bool present() const { return data != nullptr; }
  /// Only `k` may be negative.
  FOVEAL_HD const uint8_t* address(int i, int j = 0, int k = 0) const {
    return static_cast<const uint8_t*>(data) + static_cast<uint32_t>(i) * strides[0] +
           static_cast<uint32_t>(j) * strides[1] + k * strides[2];
  }
  FOVEAL_HD IndexEntry fetch(int i, int j = 0, int k = 0) const { return fetch_at(address(i, j, k)); }
  FOVEAL_HD IndexEntry fetch_at(const uint8_t* entry) const {
    const auto* const words = reinterpret_cast<const AliasedInt*>(entry);
    return {words[0], words[is_int64 ? 1 : 0]};
  }
  /// Without a branch, so that several loads are in flight together. If not `wanted`, or if the array is
  /// absent, the entry is `otherwise`, which is not negative.
  FOVEAL_HD IndexEntry fetch_or(int otherwise, bool wanted, int i, int j = 0) const {
    const auto* const words = reinterpret_cast<const AliasedInt*>(address(i, j));
    IndexEntry entry{otherwise, 0};
    if (wanted && present()) entry.low = words[0];
    if (wanted && is_int64) entry.high = words[1];
    return entry;
  }
  /// For `0 <= low <= high`.
  FOVEAL_HD int clamped(IndexEntry entry, int low, int high) const {
    const int sign = entry.low >> 31;
    const int upper = is_int64 ? entry.high : sign;
    return lesser(greater(upper == sign ? entry.low : (upper >> 31) ^ kMaxInt, low), high);
  }
  FOVEAL_HD int64_t value(IndexEntry entry) const {
    return is_int64 ? int64_t{entry.high} << 32 | static_cast<uint32_t>(entry.low) : entry.low;
  }
  FOVEAL_HD int64_t operator()(int i, int j = 0, int k = 0) const { return value(fetch(i, j, k)); }
};

/// An fp32 value for each (request, head): one number, or a tensor whose missing axis has stride 0.
struct HeadValues {
  float constant = 0;
  const float* data = nullptr;
  int64_t request_stride = 0;
  int64_t head_stride = 0;

  FOVEAL_HD bool is_tensor() const { return data != nullptr; }
  FOVEAL_HD float operator()(int request, int head) const {
    if (!is_tensor()) return constant;
    return data[static_cast<uint32_t>(request) * request_stride + static_cast<uint32_t>(head) * head_stride];
  }
};

/// A logit for each head, in fp32 or in the 16-bit type of the model's weights. Without `data` they are -inf.
struct Sinks {
  const uint8_t* data = nullptr;
  int64_t stride = 0;  ///< In bytes.
  DType type = DType::kFloat32;

  FOVEAL_HD bool present() const { return data != nullptr; }
  FOVEAL_HD float operator()(int head) const {
    if (!present()) return -kInfinity;
    const auto* const halves = reinterpret_cast<const uint16_t*>(data + static_cast<uint32_t>(head) * stride);
    const bool is_wide = type == DType::kFloat32;
    const uint32_t bits = is_wide ? *reinterpret_cast<const AliasedInt*>(halves) : halves[0];
    return type == DType::kFloat16 ? from_fp16(static_cast<uint16_t>(bits))
                                   : bit_cast<float>(is_wide ? bits : bits << 16);
  }
};

/// One contiguous row for each (token, head). Tokens are numbered through the whole call:
/// `[T, H, D]` is one batch of T tokens and `[B, S, H, D]` is B batches of S.
struct TokenRows {
  uint8_t* data = nullptr;
  int64_t batch_stride = 0;  ///< In bytes, like the other strides.
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  Divisor batch_tokens;
  DType type = DType::kBFloat16;

  FOVEAL_HD uint8_t* row(int token, int head) const {
    return data + batch_tokens.quotient(token) * batch_stride + batch_tokens.remainder(token) * token_stride +
           head * head_stride;
  }
  bool is_aligned(int bytes) const {
    return (reinterpret_cast<int64_t>(data) | batch_stride | token_stride | head_stride) % bytes == 0;
  }
};

}  // namespace foveal::core
