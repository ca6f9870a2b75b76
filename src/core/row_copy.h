// Copying, converting or filling rows at any strides: for queries and results that no kernel takes as they
// lie, and calls without keys.
#pragma once

#include "core/arrays.h"

namespace foveal::core {

struct RowCopy {
  TokenRows to;
  TokenRows from;             ///< `data` is null to write `fill` instead.
  int64_t column_stride = 0;  ///< Of `from`, in bytes.
  uint32_t fill = 0;          ///< An element's bits.
  int tokens = 0;
  int heads = 0;
  int width = 0;
  float for_minus_infinity = -kInfinity;  ///< What that becomes. A row with another value is converted.
  bool adds = false;                      ///< To what the rows hold.

  FOVEAL_HD int64_t rows() const { return int64_t{tokens} * heads; }

  /// Writes columns `first`, `first + step`, ... of one of the `rows()`.
  FOVEAL_HD void write(int64_t row, int first, int step) const {
    const auto token = static_cast<int>(row / heads);
    const auto head = static_cast<int>(row % heads);
    if (from.data != nullptr && (from.type != to.type || for_minus_infinity != -kInfinity || adds))
      return convert(token, head, first, step);
    const int bytes = element_bytes(to.type);
    if (bytes == 4) write_as<uint32_t>(token, head, first, step);
    if (bytes == 2) write_as<uint16_t>(token, head, first, step);
    if (bytes == 1) write_as<uint8_t>(token, head, first, step);
  }

 private:
  FOVEAL_HD void convert(int token, int head, int first, int step) const {
    const uint8_t* const source = from.row(token, head);
    uint8_t* const target = to.row(token, head);
    for (int64_t column = first; column < width; column += step) {
      const float value = load_element(source + column * column_stride, 0, from.type);
      const float converted = value == -kInfinity ? for_minus_infinity : saturated(value, to.type);
      store_element(target, column, to.type,
                    adds ? load_element(target, column, to.type) + value : converted);
    }
  }

  template <class Bits>
  FOVEAL_HD void write_as(int token, int head, int first, int step) const {
    auto* const target = reinterpret_cast<Bits*>(to.row(token, head));
    const uint8_t* const source = from.data != nullptr ? from.row(token, head) : nullptr;
    for (int64_t column = first; column < width; column += step) {
      target[column] = source != nullptr ? *reinterpret_cast<const Bits*>(source + column * column_stride)
                                         : static_cast<Bits>(fill);
    }
  }
};

}  // namespace foveal::core
