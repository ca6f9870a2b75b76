#include "api/settings.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "api/messages.h"
#include "core/portable.h"

namespace foveal::api {
namespace {

std::string_view setting(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_on(const char* name, std::string_view off, std::string_view on) {
  const std::string_view value = setting(name);
  if (!value.empty() && value != off && value != on)
    fail(name, ": got '", value, "'; expected ", on, " or ", off);
  return value == on;
}

}  // namespace

bool checks_on_gpu() { return is_on("FOVEAL_CHECK", "0", "1"); }

KernelChoice kernel_choice() {
  const std::string_view value = setting("FOVEAL_KERNELS");
  if (value.empty() || value == "auto") return KernelChoice::kAuto;
  if (value == "portable") return KernelChoice::kPortable;
  if (value == "native") return KernelChoice::kNative;
  fail("FOVEAL_KERNELS: got '", value, "'; expected auto, portable or native");
}

KernelChoice least_choice_for(const core::KernelInfo& kernel) {
  constexpr int kNewestTriedArchitecture = 90;
  if (kernel.last_architecture == core::kMaxInt) return KernelChoice::kPortable;
  return kernel.first_architecture <= kNewestTriedArchitecture ? KernelChoice::kAuto : KernelChoice::kNative;
}

int shared_bytes_limit() {
  const std::string_view value = setting("FOVEAL_MAX_SHARED_KB");
  if (value.empty()) return core::kMaxInt;
  int kilobytes = 0;
  const char* const end = value.data() + value.size();
  if (std::from_chars(value.data(), end, kilobytes).ptr != end || kilobytes <= 0) {
    fail("FOVEAL_MAX_SHARED_KB: got '", value, "'; expected a positive whole number");
  }
  return core::clamp_to_int(int64_t{kilobytes} * 1024, 0, core::kMaxInt);
}

}  // namespace foveal::api
