// What this CPU runs, and how much of it the user allows.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "cpu/backend.h"
#include "cpu/level.h"
#include "cpu/matrix_unit.h"
#include "cpu/parallel_for.h"
#include "cpu/routines.h"
#include "foveal/error.h"

namespace foveal::cpu {
namespace {

/// Intel's cores issue a bf16 dot product at most half as often as a multiply-add in fp32.
bool has_quick_dot_products() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const MatrixUnit* choose_matrix_unit() {
  const std::optional<Level> setting = level_setting();
  const Level allowed = setting.value_or(Level::kAmx);
  // Narrower vectors could not pack the operands quickly enough.
  if (allowed < Level::kAvx512Bf16 || routines().lanes < kMatrixRows) return nullptr;
  if (const MatrixUnit* const amx = allowed == Level::kAmx ? find_amx() : nullptr) return amx;
  return has_quick_dot_products() || setting == Level::kAvx512Bf16 ? find_avx512_bf16() : nullptr;
}

}  // namespace

std::optional<Level> level_setting() {
  constexpr std::array kNames = {"baseline", "avx2", "avx512", "avx512bf16", "amx"};
  const char* const setting = std::getenv("FOVEAL_CPU");
  const std::string name = setting != nullptr ? setting : "";
  if (name.empty()) return {};
  const auto* const found = std::find(kNames.begin(), kNames.end(), name);
  if (found != kNames.end()) return static_cast<Level>(found - kNames.begin());
  throw ValueError("FOVEAL_CPU: got \"" + name + "\"; expected baseline, avx2, avx512, avx512bf16 or amx");
}

const MatrixUnit*& matrix_unit() {
  static const MatrixUnit* chosen = choose_matrix_unit();
  return chosen;
}

core::Target target() {
  // A bad FOVEAL_CPU raises here, on the caller's thread and before anything is written.
  routines();
  matrix_unit();
  return {.device = {DeviceKind::kCpu, 0}, .processors = available_threads()};
}

const char* instruction_set() {
  return matrix_unit() != nullptr ? matrix_unit()->instruction_set : routines().instruction_set;
}

}  // namespace foveal::cpu
