// The dense kernels for all other scores.
#include "cuda/sm90/dense/kernel.cuh"

namespace foveal::cuda::sm90::dense {

template void launch_kernel_of<Scores::kGeneral>(size_t, const Arguments&, const core::Target&);

}  // namespace foveal::cuda::sm90::dense
