#include "cpu/blocking.h"

#include "cpu/matrix_block.h"
#include "cpu/panels.h"

namespace foveal::cpu {
namespace {

/// Narrow panels go over a block several times, which must find it in L1.
constexpr int kNarrowBlockKeys = 24;
/// A block of several KV heads and the one that is being prefetched must fit in L2.
constexpr int kDecodeBlockKeys = 48;
constexpr int kMatrixDecodeBlockKeys = 64;

}  // namespace

Blocking::Blocking(const core::AttentionProblem& problem)
    : unit_(matrix_unit_for(problem.q.type, problem.k.is_packed() ? problem.q.type : problem.k.type)),
      converted_keys_(converted_block_keys(problem.key_dim + (problem.is_latent ? 0 : problem.value_dim))),
      has_several_heads_(problem.kv_heads > 1) {
  const bool has_large_heads = problem.key_dim + problem.value_dim > 512;
  const bool unit_takes_values = unit_ != nullptr && unit_->add_values != nullptr;
  tile_rows_ = has_large_heads ? 128 : 256;
  most_rows_without_unit_ = has_large_heads && unit_takes_values ? kNarrowPitch : kMaxNarrowRows;
}

int Blocking::block_keys(int rows) const {
  const bool is_decode = rows <= kDecodeRows;
  // A matrix unit's sums pass through memory once a block, so its blocks are long.
  if (uses_unit(rows)) return is_decode && has_several_heads_ ? kMatrixDecodeBlockKeys : kMaxBlockKeys;
  if (rows <= kMaxNarrowRows) return kNarrowBlockKeys;
  return is_decode ? kDecodeBlockKeys : converted_keys_;
}

}  // namespace foveal::cpu
