// Error messages. Each reads "<argument>: got <this>; expected <that>".
#pragma once

#include <array>
#include <concepts>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/kv_format.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "foveal/types.h"

namespace foveal::api {

/// Indexed by the enumerators. Python uses the same names.
inline constexpr std::array<std::string_view, 8> kDTypeNames = {
    "float32", "float16", "bfloat16", "float8_e4m3fn", "uint8", "int32", "int64", "bool"};
inline constexpr auto kFormatNames = [] {
  std::array<std::string_view, core::kFormats.size()> names;
  for (size_t index = 0; index < names.size(); ++index) names[index] = core::kFormats[index].name;
  return names;
}();
inline constexpr std::array<std::string_view, 4> kScheduleNames = {"auto", "grid", "persistent", "per_head"};

/// The enumerator of that name.
template <class Enum>
std::optional<Enum> named(std::string_view name, std::span<const std::string_view> names) {
  for (size_t index = 0; index < names.size(); ++index) {
    if (names[index] == name) return static_cast<Enum>(index);
  }
  return {};
}

/// "a, b or c".
std::string list_of(std::span<const std::string_view> names);

void append(std::string& message, std::string_view words);
void append(std::string& message, double number);
void append(std::string& message, const Dims& dims);
void append(std::string& message, Device device);
void append(std::string& message, DType dtype);
void append(std::string& message, KvFormat format);
void append(std::string& message, Schedule schedule);

void append(std::string& message, std::integral auto number) { message += std::to_string(number); }

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  return message;
}

template <class Exception = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw Exception(text(parts...));
}

}  // namespace foveal::api
