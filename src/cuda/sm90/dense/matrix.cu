// The dense kernels for the caller's matrix of booleans.
#include "cuda/sm90/dense/kernel.cuh"

namespace foveal::cuda::sm90::dense {

template void launch_kernel_of<Scores::kMatrix>(size_t, const Arguments&, const core::Target&);

}  // namespace foveal::cuda::sm90::dense
