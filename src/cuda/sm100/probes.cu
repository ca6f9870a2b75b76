#include <algorithm>
#include <functional>

#include "cuda/common/probe.cuh"
#include "cuda/sm100/gather_map.cuh"
#include "cuda/sm100/probe_kernels.cuh"
#include "cuda/sm100/probes.h"

namespace foveal::cuda::sm100 {
namespace probing {
namespace {

using ptx::Major;
using ptx::TensorProduct;
using std::to_string;

constexpr DType kBf16 = DType::kBFloat16;

/// An element of an operand: from a row of M or a column of N, and a place along K.
using Elements = std::function<float(int index, int depth)>;

struct Setup {
  Elements left;
  Elements right;
  /// Then each of a block's 128 lanes has its own row of `left`, copied there from lines of `line_bytes`.
  bool copies_left = false;
  int line_bytes = 128;
};

/// A product as the host sees it.
struct Shape {
  TensorProduct product;
  int blocks;
  void (*launch)(const Image*, const Recipe&, Registers*, const core::Target&);

  int rows() const { return product.rows / blocks; }
  int lane_columns() const { return product.columns * rows() / kLanes; }
  int depth() const { return kSteps * 32 / core::element_bytes(product.type); }
  bool is_mn_major() const { return product.b_major == Major::kMN; }

  /// What the kernels take a lane to hold.
  int row_of(int block, int lane) const { return block * rows() + lane % rows(); }
  int column_of(int lane, int cell) const { return lane / rows() * lane_columns() + cell; }
};

template <TensorProduct kProduct>
constexpr Shape kShape{
    kProduct, kBlocksOf<kProduct>,
    [](const Image* images, const Recipe& recipe, Registers* read, const core::Target& target) {
      constexpr unsigned kBlocks = kBlocksOf<kProduct>;
      launch<product_probe<kProduct.form, kProduct.type, kProduct.rows, kProduct.columns, kProduct.b_major>>(
          {kBlocks, kLanes, sizeof(Shared), kBlocks}, target, images, recipe, read);
    }};

template <int kLineBytes>
void put(Image& image, Panel<kLineBytes> panel, int row, int column, DType type, float value) {
  const int byte = column * core::element_bytes(type);
  core::store_element(&image.bytes[panel.chunk(row, byte / 16) + byte % 16], 0, type, value);
}

template <int kLineBytes>
Recipe lay_out(const Shape& shape, const Setup& setup, std::vector<Image>& images) {
  const Panel<kLineBytes> left{Image::kLeft};
  const Panel<kLineBytes> right{Image::kRight};
  const DType type = shape.product.type;
  const int rows = setup.copies_left ? kLanes : shape.rows();
  const int columns = shape.product.columns / shape.blocks;
  for (int block = 0; block < shape.blocks; ++block) {
    for (int k = 0; k < shape.depth(); ++k) {
      for (int i = 0; i < rows; ++i) put(images[block], left, i, k, type, setup.left(block * rows + i, k));
      for (int j = 0; j < columns; ++j) {
        put(images[block], right, shape.is_mn_major() ? j / 64 * shape.depth() + k : j,
            shape.is_mn_major() ? j % 64 : k, type, setup.right(block * columns + j, k));
      }
    }
  }
  Recipe recipe{{}, {}, setup.copies_left, shape.is_mn_major()};
  for (int step = 0; step < kSteps; ++step) {
    recipe.left[step] = left.along_lines(step);
    recipe.right[step] =
        shape.is_mn_major() ? right.down_rows(step, shape.depth() * kLineBytes) : right.along_lines(step);
  }
  return recipe;
}

std::vector<Registers> multiply(const Shape& shape, const Setup& setup, const core::Target& target) {
  std::vector<Image> images(shape.blocks);
  const Recipe recipe = (setup.line_bytes == 128 ? lay_out<128> : lay_out<64>)(shape, setup, images);
  std::vector<Registers> read(shape.blocks);
  const probe::DeviceCopy<Registers> on_device(read);
  const probe::DeviceCopy<Image> operands(images);
  shape.launch(operands.data(), recipe, on_device.data(), target);
  copy_and_wait(read.data(), on_device.data(), read.size() * sizeof(Registers), target.stream);
  return read;
}

/// Such as "0-15 -1 -1 32-45".
std::string runs_of(const std::vector<float>& numbers) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[first] >= 0 && numbers[last + 1] == numbers[last] + 1) ++last;
    const auto name = [&](size_t i) { return numbers[i] >= 0 ? to_string(lroundf(numbers[i])) : "none"; };
    text += " " + name(first) + (last > first ? "-" + name(last) : "");
  }
  return text;
}

/// One product makes each sum its row's number, and another its column's. e4m3 holds both their digits.
template <TensorProduct kProduct>
Finding find_layout(const core::Target& target) {
  const Shape& shape = kShape<kProduct>;
  const Elements digits = [](int index, int k) { return k == 0 ? index / 16 : k == 1 ? index % 16 : 0; };
  const Elements places = [](int, int k) { return k == 0 ? 16 : k == 1 ? 1 : 0; };
  const std::vector<Registers> rows = multiply(shape, {digits, places}, target);
  const std::vector<Registers> columns = multiply(shape, {places, digits}, target);
  Finding finding{true, {}};
  for (int block = 0; block < shape.blocks; ++block) {
    std::vector<float> warps_rows;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* const own_rows = rows[block].of_thread[lane];
      const float* const own_columns = columns[block].of_thread[lane];
      for (int cell = 0; cell < shape.lane_columns(); ++cell)
        finding.passed &=
            own_rows[cell] == shape.row_of(block, lane) && own_columns[cell] == shape.column_of(lane, cell);
      warps_rows.push_back(own_rows[0]);
      if (warps_rows.size() < kWarpSize) continue;
      finding.seen += "block " + to_string(block) + ", warp " + to_string(lane / kWarpSize) +
                      ": lanes 0-31 read rows" + runs_of(warps_rows) + ", columns" +
                      runs_of({own_columns, own_columns + shape.lane_columns()}) + "\n";
      warps_rows.clear();
    }
  }
  return finding;
}

/// Integers from -4 to 4, so every sum is exact. MN-major products are read as fragments, like the output.
template <TensorProduct kProduct, bool kCopiesLeft, int kLineBytes = 128>
Finding check_sums(const core::Target& target) {
  const Shape& shape = kShape<kProduct>;
  const Elements left = [](int i, int k) { return static_cast<int>(probe::scramble(i << 10 | k) % 9) - 4; };
  const Elements right = [&](int j, int k) { return left(j + 1024, k); };
  const std::vector<Registers> read = multiply(shape, {left, right, kCopiesLeft, kLineBytes}, target);
  for (int index = 0; index < shape.blocks * kLanes; ++index) {
    const int block = index / kLanes;
    const int thread = index % kLanes;
    for (int i = 0; i < shape.lane_columns(); ++i) {
      const int fragment_lane = thread / 32 * 32 + i / 32 % 2 * 16 + i / 2 % 2 * 8 + thread % 32 / 4;
      const int fragment_cell = i / 64 * 64 + i % 32 / 4 * 8 + thread % 4 * 2 + i % 2;
      const int lane = shape.is_mn_major() ? fragment_lane : thread;
      const int row = kCopiesLeft ? block * kLanes + lane : shape.row_of(block, lane);
      const int column = shape.column_of(lane, shape.is_mn_major() ? fragment_cell : i);
      float expected = 0;
      for (int k = 0; k < shape.depth(); ++k) expected += left(row, k) * right(column, k);
      const float got = read[block].of_thread[thread][i];
      if (got == expected) continue;
      return {false, "block " + to_string(block) + ", thread " + to_string(thread) + ", register " +
                         to_string(i) + " holds " + to_string(got) + ", not " + to_string(expected) + "\n"};
    }
  }
  return {true, {}};
}

/// The source's codes count from 1.
template <int kLineBytes>
Finding check_gathers(const core::Target& target) {
  constexpr int kRows = 20;
  constexpr int kWidth = 128;
  constexpr int kWanted[Gathers::kRows] = {7, -1, 19, 0, 3, 3, kRows, 12};
  constexpr Gathers kGathers{
      {{kWanted[0], kWanted[1], kWanted[2], kWanted[3]}, {kWanted[4], kWanted[5], kWanted[6], kWanted[7]}},
      64,
      kLineBytes};
  std::vector<uint16_t> codes(kRows * kWidth);
  std::ranges::generate(codes, [code = uint16_t{0}]() mutable { return ++code; });
  const probe::DeviceCopy<uint16_t> source(codes);
  const auto map = map_for_gathers(source.data(), kWidth, kRows, 2 * kWidth, kLineBytes);
  if (!map) return {false, "the driver refuses the tensor map\n"};
  std::vector<uint16_t> gathered(8 * kGatheredChunks);
  const probe::DeviceCopy<uint16_t> on_device(gathered);
  launch<gather_probe>({1, kWarpSize, sizeof(Shared)}, target, *map, kGathers,
                       reinterpret_cast<uint4*>(on_device.data()));
  copy_and_wait(gathered.data(), on_device.data(), 2 * gathered.size(), target.stream);
  for (int line = 0; line < Gathers::kRows; ++line) {
    for (int column = 0; column < kLineBytes / 2; ++column) {
      const int row = kWanted[line];
      const int expected = row >= 0 && row < kRows ? codes[row * kWidth + kGathers.column + column] : 0;
      const int got = gathered[Panel<kLineBytes>{0}.chunk(line, column / 8) / 2 + column % 8];
      if (got == expected) continue;
      return {false, "line " + to_string(line) + " (row " + to_string(row) + "), column " +
                         to_string(column) + " holds " + to_string(got) + ", not " + to_string(expected) +
                         "\n"};
    }
  }
  return {true, {}};
}

template <int kBlocks>
constexpr TensorProduct kScores = kFoldedProduct<kBf16, kBlocks, 128>;
template <int kBlocks>
constexpr TensorProduct kValues = kFoldedProduct<DType::kFloat16, kBlocks, 256, Major::kMN>;

constexpr NativeProbe kProbes[] = {
    {"where the sums of 128 rows lie", find_layout<kIndexProduct>},
    {"128 rows, e4m3", check_sums<kIndexProduct, false>},
    {"where the sums of 64 rows lie", find_layout<kScores<1>>},
    {"64 rows from tensor memory, bf16", check_sums<kScores<1>, true>},
    {"64 rows from tensor memory, 64-byte swizzle", check_sums<kScores<1>, true, 64>},
    {"64 rows by MN-major, read as fragments, fp16", check_sums<kValues<1>, false>},
    {"where the sums of a pair's 128 rows lie", find_layout<kScores<2>>},
    {"a pair's rows from tensor memory, bf16", check_sums<kScores<2>, true>},
    {"a pair's rows from tensor memory, 64-byte swizzle", check_sums<kScores<2>, true, 64>},
    {"a pair's rows by MN-major, read as fragments, fp16", check_sums<kValues<2>, false>},
    {"gather4's swizzle and its zeros", check_gathers<128>},
    {"gather4, 64-byte swizzle", check_gathers<64>},
};

}  // namespace
}  // namespace probing

std::span<const NativeProbe> probes() { return probing::kProbes; }

}  // namespace foveal::cuda::sm100
