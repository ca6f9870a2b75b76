// The descriptors' encoders have no twin: the model decodes the card's own bits.
#pragma once

#include "cuda/ptx/tcgen05_descriptors.cuh"
#include "cuda/ptx/tensor_memory.cuh"

namespace foveal::cuda::ptx {

inline void issue(const TensorProduct& product, bool from_lanes, TensorAddress sums, uint64_t a, uint64_t b,
                  bool accumulate) {
  model::issue_tensor_mma({product.form == ProductForm::kPair ? 2 : 1, product.form == ProductForm::kFolded,
                           product.type == DType::kFloat8E4m3, from_lanes, sums, a, b, product.descriptor(),
                           accumulate});
}

template <TensorProduct kProduct>
void tensor_mma(TensorAddress sums, uint64_t a, uint64_t b, bool accumulate) {
  issue(kProduct, false, sums, a, b, accumulate);
}

template <TensorProduct kProduct>
void tensor_mma_from_lanes(TensorAddress sums, TensorAddress a, uint64_t b, bool accumulate) {
  issue(kProduct, true, sums, a, b, accumulate);
}

template <int kBlocks>
void copy_to_lanes(TensorAddress target, uint64_t source) {
  model::issue_tensor_copy(kBlocks, target, source);
}

template <int kBlocks>
void commit_tensor_work(SharedAddress barrier) {
  model::commit_tensor_work(kBlocks, barrier, kBlocks == 1 ? 0 : 0b11);
}

}  // namespace foveal::cuda::ptx
