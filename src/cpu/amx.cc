// AMX's instructions, and whether this process may use them.
#include "cpu/amx_products.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace foveal::cpu {
namespace {

/// In assembly, since the compilers' intrinsics take no template argument as a register, and GCC's don't say
/// that they read memory. Strides are in bytes.
struct Instructions {
  /// Every register becomes 16 rows of 64 bytes.
  static void configure() {
    struct alignas(64) Configuration {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }

  /// Spares the kernel from saving 8 KB at each switch of threads.
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static void load(const void* address, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(address), "r"(stride), "i"(kTile) : "memory");
  }

  /// A load of data that need not stay in L1.
  template <int kTile>
  static void stream(const void* address, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(address), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  static void store(void* address, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(address), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kSums, int kLeft, int kRight>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

bool cpu_has_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBf16AndTiles) == kBf16AndTiles;
}

/// Linux grants this from 5.16, to all threads and to forked children, unless a thread's signal stack is too
/// small for the tiles.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

const MatrixUnit* find_amx() {
  static constexpr MatrixUnit kUnit = AmxProducts<Instructions>::unit();
  return cpu_has_amx() && may_use_tiles() ? &kUnit : nullptr;
}

}  // namespace foveal::cpu
#else
const foveal::cpu::MatrixUnit* foveal::cpu::find_amx() { return nullptr; }
#endif
