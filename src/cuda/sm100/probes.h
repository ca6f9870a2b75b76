// Probes of what the Blackwell kernels assume about the card. No CUDA type appears here.
#pragma once

#include <span>
#include <string>

#include "core/kernel.h"

namespace foveal::cuda::sm100 {

struct Finding {
  bool passed;
  std::string seen;  ///< What the card did, in lines that are worth reading without it.
};

/// A wrong assumption can hang the card, so they run one by one.
struct NativeProbe {
  const char* name;
  Finding (*run)(const core::Target&);
};

std::span<const NativeProbe> probes();

}  // namespace foveal::cuda::sm100
