// Foveal: attention kernels for language-model inference. docs/cpp.md is the guide to this API.
#pragma once

#include "foveal/attention.h"
#include "foveal/cache.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/plan.h"
#include "foveal/selection.h"
#include "foveal/system.h"
#include "foveal/tensor.h"
#include "foveal/types.h"
