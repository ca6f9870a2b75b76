// Queries, keys and values as a matrix unit's operands, and the two products on them.
#pragma once

#include <cmath>

#include "cpu/key_blocks.h"
#include "cpu/matrix_unit.h"

namespace foveal::cpu {

/// The matrix unit, if there is one and bf16 holds every number of these types.
const MatrixUnit* matrix_unit_for(DType queries, DType keys);

/// From this size up, two bf16 numbers have a product whose last bit is still normal in fp32.
inline constexpr float kLeastExactFactor = 0x1p-56F;

/// The magnitudes, besides 0, that a matrix unit is trusted with.
struct Magnitudes {
  float least;
  float most;

  bool contains(float value) const {
    return value == 0 || (least <= std::abs(value) && std::abs(value) <= most);
  }
};

/// Up to 16 rows at a time, as bf16 that is padded with zeros to whole steps. Missing rows are zeros.
class Bf16Reader {
 public:
  Bf16Reader(Scratch& scratch, int most_width);

  const Bf16Rows& read(const uint8_t* const* rows, int count, DType type, int width);
  const Bf16Rows& read(const core::KvCache& cache, const core::Place* places, int count, int head);

 private:
  template <class Load>
  const Bf16Rows& convert(int count, int width, const Load& load);

  const Routines& routines_ = routines();
  uint8_t* converted_;
  Bf16Rows rows_;
};

class MatrixBlock {
 public:
  /// `value_dim` is 0 for scores alone.
  MatrixBlock(Scratch& scratch, const MatrixUnit& unit, int key_dim, int value_dim, int most_keys);

  ~MatrixBlock() {
    if (is_claimed_) unit_.release();
  }
  MatrixBlock(const MatrixBlock&) = delete;
  MatrixBlock& operator=(const MatrixBlock&) = delete;

  const MatrixUnit& unit() const { return unit_; }
  /// Must precede the products, and follow each poll: a signal handler may have used the unit.
  void claim() {
    unit_.claim();
    is_claimed_ = true;
  }

  /// Lays a panel out at `memory`, which moves past it. Bit i of `outliers` says that row i has an element
  /// outside `trusted`.
  QueryPanel pack_queries(const uint8_t* const* rows, int count, DType type, Magnitudes trusted,
                          float*& memory, uint32_t& outliers);

  void read_keys(const core::KvCache& keys, const KeyBlock& block, int head, Prefetcher& prefetcher);
  /// `values` is null if they are the start of the keys. Returns false if some are too small for the unit.
  bool read_keys_and_values(const core::KvCache& keys, const core::KvCache* values, const KeyBlock& block,
                            int head, Prefetcher& prefetcher);
  /// Whether none of these keys of the block has an element outside `trusted`.
  bool key_is_within(int key, Magnitudes trusted) const;
  bool keys_are_within(int count, Magnitudes trusted) const;

  /// Returns where in `buffer` the scores of `keys` start. Keys count from the start of the block.
  float* dot_products(const QueryPanel& panel, core::Range keys, float* buffer, Prefetcher& prefetcher) const;
  /// sums = sums * rescale + weights x values, for weights where `dot_products` left the scores.
  void add_values(float* weights, int pitch, core::Range keys, const float* rescale, PanelSums sums,
                  Prefetcher& prefetcher) const;

 private:
  const Bf16Rows& read_group(const core::KvCache& cache, const KeyBlock& block, int first, int head);
  MatrixTile* tiles_of_key(int key) const { return keys_ + int64_t{key / kMatrixRows} * key_steps_; }

  const MatrixUnit& unit_;
  const Routines& routines_ = routines();
  bool is_claimed_ = false;
  int key_dim_;
  int value_dim_;
  int key_steps_;    ///< Along a key.
  int block_steps_;  ///< Along the largest block.
  Bf16Reader reader_;
  MatrixTile* keys_;
  MatrixTile* values_;
};

}  // namespace foveal::cpu
