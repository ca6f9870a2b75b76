// The setting that caps the CPU's instruction set.
#pragma once

#include <cstdint>
#include <optional>

namespace foveal::cpu {

enum class Level : uint8_t { kBaseline, kAvx2, kAvx512, kAvx512Bf16, kAmx };

/// What `FOVEAL_CPU` names, if it is set. Throws `ValueError` for any other name.
std::optional<Level> level_setting();

}  // namespace foveal::cpu
