// The dense kernels for soft caps.
#include "cuda/sm90/dense/kernel.cuh"

namespace foveal::cuda::sm90::dense {

template void launch_kernel_of<Scores::kCapped>(size_t, const Arguments&, const core::Target&);

}  // namespace foveal::cuda::sm90::dense
