// The two products in bf16, for CPUs with instructions of their own for that, and the layout of the operands.
//
// These instructions sum in fp32, but read subnormals as 0 and flush them. matrix_block.h keeps them away.
#pragma once

#include <cstdint>

#include "cpu/prefetcher.h"

namespace foveal::cpu {

inline constexpr int kMatrixRows = 16;
/// The products that one step adds to each sum.
inline constexpr int kMatrixDepth = 32;

/// 16 x 32 elements of bf16, in words that hold two neighbours in depth, the earlier in the low half. A left
/// operand is `[row][depth / 2]`, and a right one `[depth / 2][column]`.
struct alignas(kCacheLine) MatrixTile {
  uint32_t pairs[kMatrixRows][kMatrixRows];
};

/// A weight is the sum of two bf16 numbers, which keeps 16 of its bits.
inline constexpr int kWeightParts = 2;

/// `result[row][column]` = left x right. Sizes count tiles.
struct MatrixProduct {
  const MatrixTile* left;   ///< `[rows][steps]`; weights are `[steps][rows][kWeightParts]`.
  const MatrixTile* right;  ///< `[columns][right_stride]`
  float* result;
  int64_t right_stride;
  int64_t result_stride;  ///< In floats.
  int rows;
  int columns;
  int steps;
};

struct MatrixUnit {
  const char* instruction_set;

  /// A thread calls these around its products, and `claim` again after it has run others' code.
  void (*claim)();
  void (*release)();

  /// result = keys x queries. `columns` is 1 or 2, and `rows` is even.
  void (*dot_products)(const MatrixProduct& product, Prefetcher& prefetcher);
  /// result += weights x values. Null if fp32 is as quick.
  void (*add_values)(const MatrixProduct& product, Prefetcher& prefetcher);
};

/// Each is null if the CPU or the operating system lacks it.
const MatrixUnit* find_amx();
const MatrixUnit* find_avx512_bf16();

/// The quickest that `FOVEAL_CPU` allows, or null. Tests put a model in its place.
const MatrixUnit*& matrix_unit();

}  // namespace foveal::cpu
