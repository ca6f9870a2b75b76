#include "cuda/backend.h"
#include "cuda/common/octets.cuh"

namespace foveal::cuda {
namespace {

FOVEAL_DEVICE Octet saturated(float (&values)[kOctet], DType type) {
#pragma unroll
  for (float& value : values) value = core::saturated(value, type);
  return {values, type};
}

FOVEAL_DEVICE Octet dequantize(const core::CacheProblem& problem, const core::PackedLayout& layout,
                               core::Place place, int head, int column) {
  const core::KvCache& cache = problem.cache;
  const uint8_t* const row = cache.row(place, head);
  const float scale = cache.is_packed() ? core::load_scale(cache.scales(place, head), column / layout.group,
                                                           layout.scale_type)
                                        : problem.scale(0, head);
  float values[kOctet];
  if (cache.is_packed() && layout.code_bits == 4) {
    const auto codes = load_bytes<uint32_t>(row + column / 2);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      values[i] = core::from_e2m1(static_cast<uint8_t>(codes >> 4 * i)) * scale;
  } else {
    const auto codes = load_bytes<uint64_t>(row + column, cache.width - column);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      values[i] = core::from_e4m3(static_cast<uint8_t>(codes >> 8 * i)) * scale;
  }
  return saturated(values, problem.rows.type);
}

FOVEAL_DEVICE Octet read_octet(const core::CacheProblem& problem, const core::PackedLayout& layout,
                               core::Place place, int head, int column) {
  const core::KvCache& cache = problem.cache;
  if (!place.exists()) return {};
  if (cache.is_packed() ? column < layout.codes : cache.is_e4m3())
    return dequantize(problem, layout, place, head, column);
  const uint8_t* const row = cache.row(place, head);
  if (!cache.is_packed())
    return Octet(row, cache.type, column, cache.width).converted(cache.type, problem.rows.type);
  float tail[kOctet];
  Octet(row + layout.tail_offset(), DType::kBFloat16, column - layout.codes, cache.width - layout.codes)
      .widen(DType::kBFloat16, tail);
  return saturated(tail, problem.rows.type);
}

__global__ __launch_bounds__(kElementwiseThreads) void read_cache_kernel(
    const __grid_constant__ core::CacheProblem problem, const __grid_constant__ core::PackedLayout layout,
    core::Divisor octets, int64_t count) {
  const int token_octets = problem.heads * octets.value();
  for_each_index(count, [&](int64_t index) {
    const auto token = static_cast<int>(index / token_octets);
    const auto within = static_cast<int>(index % token_octets);
    const int head = octets.quotient(within);
    const int column = octets.remainder(within) * kOctet;
    read_octet(problem, layout, problem.place(token), head, column)
        .store(problem.rows.row(token, head), problem.rows.type, column, problem.cache.width);
  });
}

}  // namespace

void read_cache(const core::CacheProblem& problem, const core::Target& target) {
  const int octets = core::ceil_div(problem.cache.width, kOctet);
  const int64_t count = int64_t{problem.tokens} * problem.heads * octets;
  launch<read_cache_kernel>(elementwise_shape(count, target), target, problem,
                            core::packed_layout(problem.cache.format), core::Divisor(octets), count);
}

}  // namespace foveal::cuda
