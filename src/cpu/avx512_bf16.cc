// Scores by AVX-512's bf16 dot products, which do two multiply-adds a lane. Weights come in two parts, so the
// values' product would take as many instructions as in fp32, and is left to that.
#include "cpu/matrix_unit.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace foveal::cpu {
namespace {

/// Half a tile of keys against one or two vectors of queries.
constexpr int kKeys = kMatrixRows / 2;

template <int kVectors>
[[gnu::target("avx512f,avx512bf16")]] void score_keys(const MatrixProduct& product, int first_key,
                                                      Prefetcher& prefetcher) {
  const MatrixTile* const keys = product.left + int64_t{first_key / kMatrixRows} * product.steps;
  const int lines = prefetcher.share(kKeys * kVectors * kMatrixRows * kMatrixDepth);
  __m512 dots[kKeys * kVectors] = {};
  for (int step = 0; step < product.steps; ++step) {
    prefetcher.fetch(lines);
    const auto* const rows = keys[step].pairs + first_key % kMatrixRows;
    for (int pair = 0; pair < kMatrixRows; ++pair) {
#pragma GCC unroll 16
      for (int i = 0; i < kKeys * kVectors; ++i) {
        const __m512i key = _mm512_set1_epi32(static_cast<int>(rows[i / kVectors][pair]));
        const __m512i queries =
            _mm512_load_si512(product.right[i % kVectors * product.right_stride + step].pairs[pair]);
        dots[i] =
            _mm512_dpbf16_ps(dots[i], reinterpret_cast<__m512bh>(queries), reinterpret_cast<__m512bh>(key));
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kKeys * kVectors; ++i) {
    _mm512_storeu_ps(
        product.result + (first_key + i / kVectors) * product.result_stride + i % kVectors * kMatrixRows,
        dots[i]);
  }
}

void dot_products(const MatrixProduct& product, Prefetcher& prefetcher) {
  for (int key = 0; key < product.rows * kMatrixRows; key += kKeys) {
    (product.columns == 1 ? score_keys<1> : score_keys<2>)(product, key, prefetcher);
  }
}

}  // namespace

const MatrixUnit* find_avx512_bf16() {
  static constexpr MatrixUnit kUnit = {.instruction_set = "AVX-512 BF16",

                                       .claim = [] {},
                                       .release = [] {},
                                       .dot_products = dot_products,
                                       .add_values = nullptr};
  return __builtin_cpu_supports("avx512bf16") ? &kUnit : nullptr;
}

}  // namespace foveal::cpu
#else
const foveal::cpu::MatrixUnit* foveal::cpu::find_avx512_bf16() { return nullptr; }
#endif
