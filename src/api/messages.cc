#include "api/messages.h"

#include <cstdio>

namespace foveal::api {
namespace {

template <class Enum, size_t kCount>
std::string_view name_of(Enum value, const std::array<std::string_view, kCount>& names) {
  const auto index = static_cast<size_t>(value);
  return index < kCount ? names[index] : "an unknown value";
}

}  // namespace

std::string list_of(std::span<const std::string_view> names) {
  std::string list;
  for (size_t index = 0; index < names.size(); ++index) {
    if (index > 0) list += index + 1 == names.size() ? " or " : ", ";
    list += names[index];
  }
  return list;
}

void append(std::string& message, std::string_view words) { message += words; }

void append(std::string& message, double number) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", number);
  message += digits.data();
}

void append(std::string& message, const Dims& dims) {
  message += '[';
  for (int axis = 0; axis < dims.rank(); ++axis) message += text(axis > 0 ? ", " : "", dims[axis]);
  message += ']';
}

void append(std::string& message, Device device) {
  message += device.kind == DeviceKind::kCpu ? "cpu" : text("cuda:", device.index);
}

void append(std::string& message, DType dtype) { message += name_of(dtype, kDTypeNames); }
void append(std::string& message, KvFormat format) { message += name_of(format, kFormatNames); }
void append(std::string& message, Schedule schedule) { message += name_of(schedule, kScheduleNames); }

}  // namespace foveal::api
