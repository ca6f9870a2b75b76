// Checks every ordinary load and store of a kernel.
//
// Kernels are compiled with -fsanitize=thread, which calls a function before each access. The sanitizer's
// library is not linked: those functions are defined here.
#include <atomic>

#include "card/global_memory.h"
#include "card/reports.h"
#include "card/shared_memory.h"

namespace foveal::model {
namespace {

[[gnu::noinline]] void check_in_memory(const void* address, size_t size, size_t alignment, Access access) {
  // Kernel files hold host code too.
  if (reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - running::stack >= kStackBytes) return;
  if (const std::optional<SharedAddress> shared = find_shared(address)) {
    const SharedPlace place =
        checked_place(this_block(), *shared, size, alignment, access == Access::kRead ? "a load" : "a store");
    if (access == Access::kWrite) place.mark(size, stamp_of_store(this_warp()));
  } else {
    check_global(address, size, access);
    require_alignment(address, alignment);
  }
}

inline void check(const void* address, size_t size, size_t alignment, Access access) {
  if (reinterpret_cast<uintptr_t>(address) - running::stack >= kStackBytes)
    check_in_memory(address, size, alignment, access);
}

}  // namespace

void require_alignment(const void* address, size_t alignment) {
  if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) != 0)
    fault("uses the address ", address, ", which is no multiple of ", alignment);
}

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

#define FOVEAL_HOOKS(size)                                                                   \
  void __tsan_read##size(const void* address) { check(address, size, size, Access::kRead); } \
  void __tsan_write##size(const void* address) { check(address, size, size, Access::kWrite); }
FOVEAL_HOOKS(1)
FOVEAL_HOOKS(2)
FOVEAL_HOOKS(4)
FOVEAL_HOOKS(8)
#undef FOVEAL_HOOKS

// The compiler calls these for any 16 bytes that are aligned to 8.
void __tsan_read16(const void* address) { check(address, 16, 8, Access::kRead); }
void __tsan_write16(const void* address) { check(address, 16, 8, Access::kWrite); }

void __tsan_read_range(const void* address, size_t size) { check(address, size, 1, Access::kRead); }
void __tsan_write_range(const void* address, size_t size) { check(address, size, 1, Access::kWrite); }

// For the host code.
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
char __tsan_atomic8_load(const std::atomic<char>* atomic, int) { return atomic->load(); }
void __tsan_atomic8_store(std::atomic<char>* atomic, char value, int) { atomic->store(value); }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace foveal::model
