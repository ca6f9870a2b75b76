// Single-tile probes of the primitives that every card runs.
#include "cuda/backend.h"
#include "cuda/common/probe.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm80 {
namespace {

using probe::Tally;
using tile::Encoding;

constexpr int kDepth = tile::kPanelColumns;
constexpr int kRows = 8;
constexpr int kLanesPerRow = 16;

struct Operands {
  uint8_t left[tile::Swizzled<16>::kPanelBytes];
  uint8_t right[tile::Swizzled<kDepth>::kPanelBytes];
};

/// As in scores: both operands lie in shared memory with the product along their columns.
template <DType kType>
__global__ void scores_probe(Tally* tally) {
  ptx::wait_for_previous_kernel();
  const tile::Swizzled<16> queries{shared_address(dynamic_shared<Operands>().left)};
  const tile::Swizzled<16> keys{shared_address(dynamic_shared<Operands>().right)};
  probe::fill_matrix<kType>(queries, kDepth, [](int row, int k) { return probe::left(row, k); });
  probe::fill_matrix<kType>(keys, kDepth, [](int column, int k) { return probe::right(k, column); });
  __syncthreads();
  float sums[8] = {};
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t a[4];
    uint32_t b[4];
    ptx::load_matrices(a, queries.fragment(0, step));
    ptx::load_matrices(b, keys.fragment(0, step));
    ptx::mma<kType>(sums, a, b[0], b[2]);
    ptx::mma<kType>(sums + 4, a, b[1], b[3]);
  }
  probe::check_product(sums, kDepth, *tally);
}

/// As in weighing values: the left operand comes from sums, and the right one is read transposed.
template <DType kType>
__global__ void values_probe(Tally* tally) {
  ptx::wait_for_previous_kernel();
  const tile::Swizzled<kDepth> values{shared_address(dynamic_shared<Operands>().right)};
  probe::fill_matrix<kType>(values, 16, [](int k, int column) { return probe::right(k, column); });
  __syncthreads();
  float sums[8] = {};
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t a[4];
    uint32_t b[4];
    probe::left_fragment<kType>(a, step);
    ptx::load_matrices<true>(b, values.fragment(16 * step, 0));
    ptx::mma<kType>(sums, a, b[0], b[1]);
    ptx::mma<kType>(sums + 4, a, b[2], b[3]);
  }
  probe::check_product(sums, kDepth, *tally);
}

/// Loads a page against the format's definition. The last row has no source, and must become zeros.
/// nvcc can't launch a kernel whose template argument is an enumerator without a name.
template <DType kType, int kEncodingNumber, int kWidth>
__global__ void loader_probe(Tally* tally, const core::KvCache cache) {
  constexpr auto kEncoding = static_cast<Encoding>(kEncodingNumber);
  ptx::wait_for_previous_kernel();
  using Matrix = tile::SharedTile<kType, kRows, kWidth>;
  const Matrix matrix = dynamic_shared<typename Matrix::Memory>().tile();
  probe::fill_matrix<kType>(matrix, kWidth, [](int, int) { return core::not_a_number(); });
  __syncthreads();

  const core::Place place{0, static_cast<int>(threadIdx.x / kLanesPerRow)};
  const uint8_t* const source = place.row < kRows - 1 ? cache.row(place) : nullptr;
  const tile::RowLoader<Matrix, kLanesPerRow> loader(matrix, place.row);
  if constexpr (kEncoding == Encoding::k16Bit) {
    loader.copy(source);
  } else {
    loader.template copy_quantised<kEncoding>(source, cache.scales(place));
  }
  ptx::commit_copies();
  ptx::wait_for_copies();
  __syncwarp();
  if constexpr (kEncoding != Encoding::k16Bit) loader.template expand<kEncoding>();
  __syncthreads();

  const auto rounded = [&](int row, int column) {
    uint8_t bytes[4];
    core::store_element(bytes, 0, kType, row < kRows - 1 ? cache.element({0, row}, 0, column) : 0);
    return core::load_element(bytes, 0, kType);
  };
  probe::check_matrix<kType>(matrix, kWidth, rounded, *tally);
}

/// Gives a row of random codes moderate scales, and moderate 16-bit elements.
void tame_row(const core::KvCache& cache, int row) {
  const auto moderate = [&](int index) {
    return static_cast<float>(probe::scramble(row << 10 | index) % 999 + 9) / 250;
  };
  const auto store_all = [&](uint8_t* elements, int count, DType type) {
    for (int index = 0; index < count; ++index) core::store_element(elements, index, type, moderate(index));
  };
  if (!cache.is_packed()) {
    if (!cache.is_e4m3()) store_all(cache.row({0, row}), cache.width, cache.type);
    return;
  }
  const core::PackedLayout layout = core::packed_layout(cache.format);
  const int groups = layout.codes / layout.group;
  uint8_t* const scales = cache.scales({0, row});
  store_all(cache.row({0, row}) + layout.tail_offset(), layout.width - layout.codes, DType::kBFloat16);
  if (layout.scale_type == core::ScaleType::kE8m0) {
    for (int group = 0; group < groups; ++group)
      scales[group] = static_cast<uint8_t>(124 + scales[group] % 7);
  } else {
    store_all(scales, groups,
              layout.scale_type == core::ScaleType::kE4m3 ? DType::kFloat8E4m3 : DType::kFloat32);
  }
}

template <DType kType, Encoding kEncoding, int kWidth>
bool loads_rows(const core::Target& target) {
  core::KvCache cache{.page_size = core::Divisor(kRows), .pages = 1, .width = kWidth};
  cache.type = kEncoding == Encoding::k16Bit ? kType : DType::kFloat8E4m3;
  cache.row_stride = kWidth * core::element_bytes(cache.type);
  if (kEncoding != Encoding::k16Bit && kEncoding != Encoding::kE4m3) {
    cache.row_stride = core::packed_layout(static_cast<KvFormat>(kEncoding)).token_bytes();
    cache.set_packed_format(static_cast<KvFormat>(kEncoding));
  }

  constexpr int kMatrixBytes = kRows * kWidth * 2;
  std::vector<uint8_t> bytes(kMatrixBytes);
  for (int index = 0; index < kMatrixBytes; ++index) {
    const auto code = static_cast<uint8_t>(probe::scramble(index));
    bytes[index] = core::is_nan(core::from_e4m3(code)) ? 0 : code;
  }
  cache.data = bytes.data();
  for (int row = 0; row < kRows; ++row) tame_row(cache, row);
  const probe::DeviceCopy<uint8_t> on_device(bytes);
  cache.data = on_device.data();
  return probe::passes<loader_probe<kType, static_cast<int>(kEncoding), kWidth>>(kRows * kLanesPerRow,
                                                                                 kMatrixBytes, target, cache);
}

template <auto kKernel>
bool multiplies(const core::Target& target) {
  return probe::passes<kKernel>(kWarpSize, sizeof(Operands), target);
}

}  // namespace

std::vector<Probe> run_probes(const core::Target& target) {
  constexpr DType kBf16 = DType::kBFloat16;
  constexpr DType kFp16 = DType::kFloat16;
  return {
      {"ldmatrix and mma.sync, bf16", multiplies<scores_probe<kBf16>>(target)},
      {"sums as an operand, transposed ldmatrix, fp16", multiplies<values_probe<kFp16>>(target)},
      {"loading 16-bit rows", loads_rows<kBf16, Encoding::k16Bit, 576>(target)},
      {"loading e4m3 rows", loads_rows<kFp16, Encoding::kE4m3, 128>(target)},
      {"loading v32_fp8 rows", loads_rows<kBf16, tile::kEncodingOf<KvFormat::kV32Fp8>, 576>(target)},
      {"loading v4_fp8 rows", loads_rows<kFp16, tile::kEncodingOf<KvFormat::kV4Fp8>, 512>(target)},
      {"loading v41_fp8 rows", loads_rows<kBf16, tile::kEncodingOf<KvFormat::kV41Fp8>, 512>(target)},
      {"loading v41_fp4 rows", loads_rows<kBf16, tile::kEncodingOf<KvFormat::kV41Fp4>, 512>(target)},
  };
}

}  // namespace foveal::cuda::sm80
