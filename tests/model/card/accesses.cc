// Checks every ordinary load and store of a kernel.
//
// Kernels are compiled with -fsanitize=thread, which calls a function before each access, and with
// -fsanitize=alignment. The sanitizers' libraries are not linked: their functions are defined here.
#include <atomic>

#include "card/global_memory.h"
#include "card/reports.h"
#include "card/shared_memory.h"

namespace foveal::model {
namespace {

bool is_on_stack(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - running::stack < kStackBytes;
}

/// Kernel files hold host code too.
bool is_in_kernel() { return is_on_stack(__builtin_frame_address(0)); }

[[gnu::noinline]] void check_in_memory(const void* address, size_t size, Access access) {
  if (!is_in_kernel()) return;
  const std::optional<SharedAddress> shared = find_shared(address);
  if (!shared) return check_global(address, size, access);
  const SharedPlace place =
      checked_place(this_block(), *shared, size, 1, access == Access::kRead ? "a load" : "a store");
  if (access == Access::kWrite) place.mark(size, stamp_of_store(this_warp()));
}

void check(const void* address, size_t size, Access access) {
  if (!is_on_stack(address)) check_in_memory(address, size, access);
}

/// The start of the compiler's description of an access to a type.
struct TypedAccess {
  const char* file;
  uint32_t line;
  uint32_t column;
  const void* type;
  uint8_t alignment_bits;
};

}  // namespace

void require_alignment(const void* address, size_t alignment) {
  if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) != 0)
    fault("uses the address ", address, ", which is no multiple of ", alignment);
}

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

#define FOVEAL_HOOKS(size)                                                             \
  void __tsan_read##size(const void* address) { check(address, size, Access::kRead); } \
  void __tsan_write##size(const void* address) { check(address, size, Access::kWrite); }
FOVEAL_HOOKS(1)
FOVEAL_HOOKS(2)
FOVEAL_HOOKS(4)
FOVEAL_HOOKS(8)
FOVEAL_HOOKS(16)
#undef FOVEAL_HOOKS

void __tsan_read_range(const void* address, size_t size) { check(address, size, Access::kRead); }
void __tsan_write_range(const void* address, size_t size) { check(address, size, Access::kWrite); }

void __ubsan_handle_type_mismatch_v1(const void* description, const void* address) {
  const auto& access = *static_cast<const TypedAccess*>(description);
  if (is_in_kernel()) require_alignment(address, size_t{1} << access.alignment_bits);
}

// For the host code.
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
char __tsan_atomic8_load(const std::atomic<char>* atomic, int) { return atomic->load(); }
void __tsan_atomic8_store(std::atomic<char>* atomic, char value, int) { atomic->store(value); }
int __tsan_atomic32_fetch_add(std::atomic<int>* atomic, int value, int) { return atomic->fetch_add(value); }
int __tsan_atomic32_fetch_sub(std::atomic<int>* atomic, int value, int) { return atomic->fetch_sub(value); }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace foveal::model
