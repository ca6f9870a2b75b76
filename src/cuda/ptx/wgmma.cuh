// Hopper's warpgroup matrix product: sums[64, N] += a[64, K] * b[K, N], for N a multiple of 16.
// K is 32 bytes: 16 elements of a 16-bit type, or 32 of e4m3. N follows from the size of `sums`.
#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

/// Which axis of an operand is contiguous in shared memory. e4m3 operands must be K-major.
enum class Major { kK = 0, kMN = 1 };

/// Between touching registers and the first wgmma that uses them.
FOVEAL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FOVEAL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending = 0>
FOVEAL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of `sums` across a fence or a wait. It emits nothing.
template <int kCount>
FOVEAL_DEVICE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kRegisters>
FOVEAL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FOVEAL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Inline assembly has no operand packs, so the lists are built eight registers at a time.
// clang-format off
#define FOVEAL_SUMS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FOVEAL_SUMS_16 FOVEAL_SUMS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FOVEAL_SUMS_24 FOVEAL_SUMS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FOVEAL_SUMS_32 FOVEAL_SUMS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FOVEAL_SUMS_40 FOVEAL_SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FOVEAL_SUMS_48 FOVEAL_SUMS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FOVEAL_SUMS_56 FOVEAL_SUMS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FOVEAL_SUMS_64 FOVEAL_SUMS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FOVEAL_SUMS_72 FOVEAL_SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FOVEAL_SUMS_80 FOVEAL_SUMS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FOVEAL_SUMS_88 FOVEAL_SUMS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FOVEAL_SUMS_96 FOVEAL_SUMS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FOVEAL_SUMS_104 FOVEAL_SUMS_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FOVEAL_SUMS_112 FOVEAL_SUMS_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FOVEAL_SUMS_120 FOVEAL_SUMS_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FOVEAL_SUMS_128 FOVEAL_SUMS_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define FOVEAL_BIND(i)                                                          \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]),       \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define FOVEAL_BIND_8 FOVEAL_BIND(0)
#define FOVEAL_BIND_16 FOVEAL_BIND_8, FOVEAL_BIND(8)
#define FOVEAL_BIND_24 FOVEAL_BIND_16, FOVEAL_BIND(16)
#define FOVEAL_BIND_32 FOVEAL_BIND_24, FOVEAL_BIND(24)
#define FOVEAL_BIND_40 FOVEAL_BIND_32, FOVEAL_BIND(32)
#define FOVEAL_BIND_48 FOVEAL_BIND_40, FOVEAL_BIND(40)
#define FOVEAL_BIND_56 FOVEAL_BIND_48, FOVEAL_BIND(48)
#define FOVEAL_BIND_64 FOVEAL_BIND_56, FOVEAL_BIND(56)
#define FOVEAL_BIND_72 FOVEAL_BIND_64, FOVEAL_BIND(64)
#define FOVEAL_BIND_80 FOVEAL_BIND_72, FOVEAL_BIND(72)
#define FOVEAL_BIND_88 FOVEAL_BIND_80, FOVEAL_BIND(80)
#define FOVEAL_BIND_96 FOVEAL_BIND_88, FOVEAL_BIND(88)
#define FOVEAL_BIND_104 FOVEAL_BIND_96, FOVEAL_BIND(96)
#define FOVEAL_BIND_112 FOVEAL_BIND_104, FOVEAL_BIND(104)
#define FOVEAL_BIND_120 FOVEAL_BIND_112, FOVEAL_BIND(112)
#define FOVEAL_BIND_128 FOVEAL_BIND_120, FOVEAL_BIND(120)

#define FOVEAL_WGMMA(n, types, count, operands, accumulate, transposes, ...)                        \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #accumulate ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" FOVEAL_SUMS_##count "}, " operands \
               ", keep, 1, 1" transposes "; }"                                                      \
               : FOVEAL_BIND_##count : __VA_ARGS__)

#define FOVEAL_WGMMA_OF_TYPE(n, count, operands, accumulate, transposes, ...)                       \
  if constexpr (kType == DType::kBFloat16) {                                                        \
    FOVEAL_WGMMA(n, "k16.f32.bf16.bf16", count, operands, accumulate, transposes, __VA_ARGS__);     \
  } else if constexpr (kType == DType::kFloat16) {                                                  \
    FOVEAL_WGMMA(n, "k16.f32.f16.f16", count, operands, accumulate, transposes, __VA_ARGS__);       \
  } else {                                                                                          \
    FOVEAL_WGMMA(n, "k32.f32.e4m3.e4m3", count, operands, accumulate, "", __VA_ARGS__);             \
  }

// `wgmma` takes both operands by descriptor, and `wgmma_from_registers` takes `a` as a fragment.
// i0 is the number of sums, and so the number of the first input operand.
#define FOVEAL_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                          \
  template <DType kType, Major kA = Major::kK, Major kB = Major::kK>                                \
  FOVEAL_DEVICE void wgmma(float (&sums)[i0], uint64_t a, uint64_t b, bool accumulate = true) {     \
    FOVEAL_WGMMA_OF_TYPE(n, i0, "%" #i0 ", %" #i1, i2, ", %" #i3 ", %" #i4,                         \
                         "l"(a), "l"(b), "r"(int{accumulate}), "n"(int(kA)), "n"(int(kB)))          \
  }                                                                                                 \
  template <DType kType, Major kB = Major::kK>                                                      \
  FOVEAL_DEVICE void wgmma_from_registers(float (&sums)[i0], const uint32_t (&a)[4], uint64_t b,    \
                                          bool accumulate = true) {                                 \
    FOVEAL_WGMMA_OF_TYPE(n, i0, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4, i5, ", %" #i6,   \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}),  \
                         "n"(int(kB)))                                                              \
  }

FOVEAL_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FOVEAL_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEAL_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEAL_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEAL_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEAL_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEAL_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FOVEAL_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEAL_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FOVEAL_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEAL_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEAL_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEAL_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FOVEAL_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FOVEAL_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FOVEAL_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace foveal::cuda::ptx
