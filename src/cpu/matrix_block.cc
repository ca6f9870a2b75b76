#include "cpu/matrix_block.h"

#include <algorithm>
#include <iterator>

namespace foveal::cpu {
namespace {

using core::Range;

alignas(kCacheLine) constexpr uint8_t kZeros[2 * kMaxRowWidth] = {};

int steps_for(int depth) { return core::ceil_div(depth, kMatrixDepth); }

/// The steps that hold any of these keys.
Range steps_of(Range keys) { return {keys.begin / kMatrixDepth, steps_for(keys.end)}; }

}  // namespace

const MatrixUnit* matrix_unit_for(DType queries, DType keys) {
  const auto fits = [](DType type) { return type == DType::kBFloat16 || type == DType::kFloat8E4m3; };
  return fits(queries) && fits(keys) ? matrix_unit() : nullptr;
}

Bf16Reader::Bf16Reader(Scratch& scratch, int most_width)
    : converted_(scratch.take<uint8_t>(int64_t{steps_for(most_width)} * sizeof(MatrixTile))) {}

template <class Load>
const Bf16Rows& Bf16Reader::convert(int count, int width, const Load& load) {
  const int padded = core::round_up(width, kMatrixDepth);
  for (int row = 0; row < count; ++row) {
    uint8_t* const converted = converted_ + int64_t{2} * row * padded;
    load(row, converted);
    if (padded > width) std::fill(converted + 2 * width, converted + 2 * padded, uint8_t{0});
    rows_[row] = converted;
  }
  std::fill(rows_ + count, std::end(rows_), kZeros);
  return rows_;
}

const Bf16Rows& Bf16Reader::read(const uint8_t* const* rows, int count, DType type, int width) {
  if (type == DType::kFloat8E4m3) {
    return convert(count, width,
                   [&](int row, uint8_t* to) { routines_.load_e4m3_as_bf16(rows[row], width, to); });
  }
  if (width % kMatrixDepth != 0) {
    return convert(count, width, [&](int row, uint8_t* to) { std::copy_n(rows[row], 2 * width, to); });
  }
  std::fill(std::copy_n(rows, count, rows_), std::end(rows_), kZeros);
  return rows_;
}

const Bf16Rows& Bf16Reader::read(const core::KvCache& cache, const core::Place* places, int count, int head) {
  if (cache.is_packed()) {
    return convert(count, cache.width, [&](int row, uint8_t* to) {
      routines_.load_packed_as_bf16(cache, places[row], head, to);
    });
  }
  Bf16Rows rows;
  for (int row = 0; row < count; ++row) rows[row] = cache.row(places[row], head);
  return read(rows, count, cache.type, cache.width);
}

MatrixBlock::MatrixBlock(Scratch& scratch, const MatrixUnit& unit, int key_dim, int value_dim, int most_keys)
    : unit_(unit),
      key_dim_(key_dim),
      value_dim_(value_dim),
      key_steps_(steps_for(key_dim)),
      block_steps_(steps_for(most_keys)),
      reader_(scratch, std::max(key_dim, value_dim)),
      keys_(scratch.take<MatrixTile>(int64_t{2} * block_steps_ * key_steps_)),
      values_(scratch.take<MatrixTile>(int64_t{2} * steps_for(value_dim) * block_steps_)) {}

QueryPanel MatrixBlock::pack_queries(const uint8_t* const* rows, int count, DType type, Magnitudes trusted,
                                     float*& memory, uint32_t& outliers) {
  const QueryPanel panel{memory, key_dim_, core::round_up(count, kMatrixRows), true};
  auto* tiles = reinterpret_cast<MatrixTile*>(memory);
  outliers = 0;
  for (int first = 0; first < count; first += kMatrixRows, tiles += key_steps_) {
    const int size = std::min(count - first, kMatrixRows);
    const Bf16Rows& group = reader_.read(rows + first, size, type, key_dim_);
    routines_.pack_queries(group, key_steps_, tiles);
    if (routines_.is_within(tiles, key_steps_ * kMatrixRows * kMatrixDepth, trusted.least, trusted.most))
      continue;
    for (int row = 0; row < size; ++row) {
      if (!routines_.is_within(group[row], key_steps_ * kMatrixDepth, trusted.least, trusted.most)) {
        outliers |= 1U << (first + row);
      }
    }
  }
  memory = reinterpret_cast<float*>(tiles);
  return panel;
}

const Bf16Rows& MatrixBlock::read_group(const core::KvCache& cache, const KeyBlock& block, int first,
                                        int head) {
  return reader_.read(cache, block.places + first, std::clamp(block.count - first, 0, kMatrixRows), head);
}

void MatrixBlock::read_keys(const core::KvCache& keys, const KeyBlock& block, int head,
                            Prefetcher& prefetcher) {
  for (int first = 0; first < core::round_up(block.count, kMatrixDepth); first += kMatrixRows) {
    routines_.pack_keys(read_group(keys, block, first, head), key_steps_, tiles_of_key(first), prefetcher);
  }
}

bool MatrixBlock::read_keys_and_values(const core::KvCache& keys, const core::KvCache* values,
                                       const KeyBlock& block, int head, Prefetcher& prefetcher) {
  bool fits = true;
  for (int first = 0; first < core::round_up(block.count, kMatrixDepth); first += kMatrixRows) {
    const Bf16Rows& key_rows = read_group(keys, block, first, head);
    routines_.pack_keys(key_rows, key_steps_, tiles_of_key(first), prefetcher);
    fits &= routines_.pack_values(values != nullptr ? read_group(*values, block, first, head) : key_rows,
                                  core::round_up(value_dim_, kMatrixDepth), kLeastExactFactor,
                                  values_ + first / kMatrixDepth, block_steps_, first % kMatrixDepth / 2,
                                  prefetcher);
  }
  return fits;
}

bool MatrixBlock::key_is_within(int key, Magnitudes trusted) const {
  return std::all_of(tiles_of_key(key), tiles_of_key(key) + key_steps_, [&](const MatrixTile& tile) {
    return routines_.is_within(tile.pairs[key % kMatrixRows], kMatrixDepth, trusted.least, trusted.most);
  });
}

bool MatrixBlock::keys_are_within(int count, Magnitudes trusted) const {
  return routines_.is_within(keys_, core::round_up(count, kMatrixRows) * key_steps_ * kMatrixDepth,
                             trusted.least, trusted.most);
}

float* MatrixBlock::dot_products(const QueryPanel& panel, Range keys, float* buffer,
                                 Prefetcher& prefetcher) const {
  const Range steps = steps_of(keys);
  unit_.dot_products({.left = tiles_of_key(steps.begin * kMatrixDepth),
                      .right = reinterpret_cast<const MatrixTile*>(panel.data),
                      .result = buffer,
                      .right_stride = key_steps_,
                      .result_stride = panel.pitch,
                      .rows = steps.size() * kMatrixDepth / kMatrixRows,
                      .columns = panel.pitch / kMatrixRows,
                      .steps = key_steps_},
                     prefetcher);
  return buffer + keys.begin % kMatrixDepth * panel.pitch;
}

void MatrixBlock::add_values(float* weights, int pitch, Range keys, const float* rescale, PanelSums sums,
                             Prefetcher& prefetcher) const {
  const Range steps = steps_of(keys);
  float* const buffer = weights - keys.begin % kMatrixDepth * pitch;
  std::fill(buffer, weights, 0.0F);
  std::fill(weights + keys.size() * pitch, buffer + steps.size() * kMatrixDepth * pitch, 0.0F);
  routines_.rescale_sums(rescale, sums);
  routines_.pack_weights(buffer, pitch, steps.size());
  unit_.add_values({.left = reinterpret_cast<const MatrixTile*>(buffer),
                    .right = values_ + steps.begin,
                    .result = sums.data,
                    .right_stride = block_steps_,
                    .result_stride = sums.stride,
                    .rows = pitch / kMatrixRows,
                    .columns = core::ceil_div(value_dim_, kMatrixRows),
                    .steps = steps.size()},
                   prefetcher);
}

}  // namespace foveal::cpu
