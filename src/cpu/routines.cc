// Highway compiles this file once for each instruction set. It is used through its headers alone, so the
// choice among them is made here.
#include "cpu/routines.h"

#include <algorithm>
#include <bit>

#include "core/quantize.h"
#include "core/softmax.h"
#include "cpu/level.h"

// Assertions would call into Highway's library.
#define HWY_IS_DEBUG_BUILD 0
#ifdef __x86_64__
#define HWY_BASELINE_TARGETS HWY_SSSE3
#define HWY_DISABLED_TARGETS (~(HWY_SSSE3 | HWY_AVX2 | HWY_AVX3))
#define HWY_DISABLE_PCLMUL_AES
#else
// Register blocking needs vectors of a known size.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/routines.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// These have no include guards: each is read once an instruction set, in this order.
#include "cpu/simd/vectors-inl.h"
#include "cpu/simd/rows-inl.h"
#include "cpu/simd/packed-inl.h"
#include "cpu/simd/quantize-inl.h"
#include "cpu/simd/products-inl.h"
#include "cpu/simd/softmax-inl.h"
#include "cpu/simd/selection-inl.h"
#include "cpu/simd/operands-inl.h"
// clang-format on

namespace foveal::cpu::HWY_NAMESPACE {

constexpr Routines routines_named(const char* instruction_set) {
  return {.instruction_set = instruction_set,
          .lanes = kLanes,
          .load_row = load_row,
          .load_packed_row = load_packed_row,
          .store_row = store_row,
          .store_e4m3_row = store_e4m3_row,
          .store_packed_row = store_packed_row,
          .add_scaled_row = add_scaled_row,
          .is_finite = is_finite,
          .dot_products = dot_products,
          .add_values = add_values,
          .modify_scores = modify_scores,
          .update_softmax = update_softmax,
          .add_rectified = add_rectified,
          .find_at_least = find_at_least,
          .is_within = is_within,
          .load_e4m3_as_bf16 = load_e4m3_as_bf16,
          .load_packed_as_bf16 = load_packed_as_bf16,
          .pack_queries = pack_queries,
          .pack_keys = pack_keys,
          .pack_values = pack_values,
          .pack_weights = pack_weights,
          .scale_scores = scale_scores,
          .rescale_sums = rescale_sums};
}

}  // namespace foveal::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace foveal::cpu {
namespace {

Routines choose_routines() {
  [[maybe_unused]] const Level allowed = level_setting().value_or(Level::kAmx);
#if HWY_TARGETS & HWY_AVX3
  if (allowed >= Level::kAvx512 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    return N_AVX3::routines_named("AVX-512");
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (allowed >= Level::kAvx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return N_AVX2::routines_named("AVX2");
  }
#endif
  return HWY_STATIC_DISPATCH(routines_named)(HWY_ARCH_ARM ? "NEON" : hwy::TargetName(HWY_STATIC_TARGET));
}

}  // namespace

const Routines& routines() {
  static const Routines chosen = choose_routines();
  return chosen;
}

}  // namespace foveal::cpu
#endif
