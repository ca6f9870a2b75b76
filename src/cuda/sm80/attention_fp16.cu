#include "cuda/sm80/attention_kernel.cuh"

namespace foveal::cuda::sm80 {

template decltype(launch_attention<DType::kFloat16>) launch_attention<DType::kFloat16>;

}  // namespace foveal::cuda::sm80
