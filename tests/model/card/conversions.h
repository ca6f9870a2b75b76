// Conversions of two elements at a time. They are not inline, which keeps the kernels quick to compile.
#pragma once

#include <vector_types.h>

#include <cstdint>

namespace foveal::model {

[[gnu::const]] uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
[[gnu::const]] uint32_t pack_bf16(float first, float second);
[[gnu::const]] uint32_t pack_fp16(float first, float second);
[[gnu::const]] float2 unpack_fp16(uint32_t pair);
[[gnu::const]] uint32_t e4m3_to_fp16(uint16_t codes);

}  // namespace foveal::model
