// The arithmetic of mma.sync, wgmma and tcgen05.mma: 16 rows at a time, in fp32.
#pragma once

#include <array>

#include "card/machine.h"

namespace foveal::model {

inline constexpr int kWarpRows = 16;
/// Each instruction takes 32 bytes along K.
inline constexpr int kDepthBytes = 32;
inline constexpr int kMostColumns = 256;

/// The left operand as 32-bit words: eight along K, for each row.
using LeftWords = std::array<std::array<uint32_t, kWarpRows>, kDepthBytes / 4>;

/// A lane's four registers of the left operand go to their places.
inline void place_fragment(LeftWords& left, int lane, const uint32_t* fragment) {
  for (int i = 0; i < 4; ++i) left[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = fragment[i];
}

void widen_all(DType type, const void* codes, int count, float* values);

/// `right` holds K elements for each column. A column's 16 sums lie `stride` floats after those before.
void add_widened_product(DType type, const LeftWords& left, const float* right, int columns, float* sums,
                         int stride);

/// The sums of a warp, out of its lanes' registers while products are added.
class Sums {
 public:
  using Registers = std::array<float*, kLanes>;

  void load(const Registers& registers, int columns);
  void clear(int columns);
  void store(const Registers& registers) const;

  /// `right` holds K elements for each column, or if `is_mn_major` all columns for each K.
  void add_product(DType type, const LeftWords& left, const void* right, bool is_mn_major);

 private:
  int columns_ = 0;
  alignas(64) float sums_[kMostColumns][kWarpRows];
};

}  // namespace foveal::model
