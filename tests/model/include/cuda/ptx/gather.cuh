#pragma once

#include "card/blackwell_instructions.h"
#include "cuda/ptx/tma.cuh"

namespace foveal::cuda::ptx {

using model::gather_rows;

}  // namespace foveal::cuda::ptx
