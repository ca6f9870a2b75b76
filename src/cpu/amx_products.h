// The two products in AMX's eight tile registers: 0 to 3 hold 2 x 2 sums, 4 and 5 left operands, 6 and 7
// right ones. `Tiles` gives the instructions, so that tests can run this on any CPU.
#pragma once

#include "cpu/matrix_unit.h"

namespace foveal::cpu {

template <class Tiles>
class AmxProducts {
 public:
  static constexpr MatrixUnit unit() {
    return {.instruction_set = "AMX",
            .claim = Tiles::configure,
            .release = Tiles::release,
            .dot_products = multiply<Kind::kScores>,
            .add_values = multiply<Kind::kValues>};
  }

 private:
  enum class Kind : uint8_t { kScores, kValues };

  template <Kind kKind>
  static void multiply(const MatrixProduct& product, Prefetcher& prefetcher) {
    for (int row = 0; row < product.rows; row += 2) {
      for (int column = 0; column < product.columns; column += 2) {
        const bool two_columns = column + 1 < product.columns;
        if (row + 1 < product.rows) {
          (two_columns ? square<kKind, 2, 2> : square<kKind, 2, 1>)(product, row, column, prefetcher);
        } else {
          (two_columns ? square<kKind, 1, 2> : square<kKind, 1, 1>)(product, row, column, prefetcher);
        }
      }
    }
  }

  /// The block's operand passes through once, so it is streamed, and leaves the panel's operand in L1.
  template <Kind kKind, int kRows, int kColumns>
  static void square(const MatrixProduct& product, int row, int column, Prefetcher& prefetcher) {
    constexpr bool kIsValues = kKind == Kind::kValues;
    const int64_t left_stride = kIsValues ? kWeightParts : product.steps;
    const int64_t left_step = kIsValues ? product.rows * kWeightParts : 1;
    const int64_t right_stride = product.right_stride;
    const MatrixTile* left = product.left + row * left_stride;
    const MatrixTile* right = product.right + column * right_stride;
    const int64_t stride = product.result_stride;
    float* const corner = product.result + (row * stride + column) * kMatrixRows;
    const int lines = prefetcher.share(kRows * kColumns * kMatrixRows * kMatrixRows * kMatrixDepth);

    each_sum<kRows, kColumns>(corner, stride, [&]<int kSum>(float* sums) {
      kIsValues ? Tiles::template load<kSum>(sums, stride * sizeof(float)) : Tiles::template zero<kSum>();
    });
    for (int step = product.steps; step > 0; --step, left += left_step, ++right) {
      load<4, !kIsValues>(left);
      load<6, kIsValues>(right);
      Tiles::template add_product<0, 4, 6>();
      if constexpr (kColumns == 2) {
        load<7, kIsValues>(right + right_stride);
        Tiles::template add_product<1, 4, 7>();
      }
      if constexpr (kRows == 2) add_row<1, 5, kColumns, !kIsValues>(left + left_stride);
      if constexpr (kIsValues) {
        add_row<0, kRows == 2 ? 4 : 5, kColumns, false>(left + 1);
        if constexpr (kRows == 2) add_row<1, 5, kColumns, false>(left + left_stride + 1);
      }
      prefetcher.fetch(lines);
    }
    each_sum<kRows, kColumns>(corner, stride, [&]<int kSum>(float* sums) {
      Tiles::template store<kSum>(sums, stride * sizeof(float));
    });
  }

  /// Multiplies a left operand with the right ones that are loaded.
  template <int kRow, int kLeft, int kColumns, bool kStreams>
  static void add_row(const MatrixTile* left) {
    load<kLeft, kStreams>(left);
    Tiles::template add_product<2 * kRow, kLeft, 6>();
    if constexpr (kColumns == 2) Tiles::template add_product<2 * kRow + 1, kLeft, 7>();
  }

  template <int kRegister, bool kStreams>
  static void load(const MatrixTile* tile) {
    constexpr int64_t kStride = sizeof(tile->pairs[0]);
    kStreams ? Tiles::template stream<kRegister>(tile, kStride)
             : Tiles::template load<kRegister>(tile, kStride);
  }

  template <int kRows, int kColumns, class Action>
  static void each_sum(float* corner, int64_t stride, const Action& action) {
    action.template operator()<0>(corner);
    if constexpr (kColumns == 2) action.template operator()<1>(corner + kMatrixRows);
    if constexpr (kRows == 2) action.template operator()<2>(corner + kMatrixRows * stride);
    if constexpr (kRows == 2 && kColumns == 2)
      action.template operator()<3>(corner + kMatrixRows * (stride + 1));
  }
};

}  // namespace foveal::cpu
