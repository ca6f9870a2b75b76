// Cuts query rows into panels and fills them.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/routines.h"
#include "cpu/rows.h"

namespace foveal::cpu {

/// More rows than this fill vectors, and repay converting keys to fp32 first.
inline constexpr int kMaxNarrowRows = 8;

class PanelCutter {
 public:
  /// A matrix unit's panels are wide, by its tiles, and `MatrixBlock` fills them.
  PanelCutter(int rows, int depth, bool for_matrix_unit = false)
      : rows_(rows),
        depth_(depth),
        lanes_(for_matrix_unit ? kMatrixRows : routines().lanes),
        is_wide_(for_matrix_unit || rows > kMaxNarrowRows) {}

  bool is_wide() const { return is_wide_; }
  int count() const { return core::ceil_div(rows_, full_pitch()); }
  core::Range rows(int panel) const {
    return {panel * full_pitch(), std::min((panel + 1) * full_pitch(), rows_)};
  }
  int pitch(int panel) const {
    const int size = rows(panel).size();
    return is_wide() ? core::round_up(size, lanes_) : static_cast<int>(std::bit_ceil<unsigned>(size));
  }
  /// The rows of all panels, with their padding.
  int padded_rows() const { return rows_ == 0 ? 0 : rows(count() - 1).begin + pitch(count() - 1); }

  /// A panel of zeros at `memory`, which moves past it.
  QueryPanel start(int panel, float*& memory) const {
    const QueryPanel started{memory, is_wide() ? depth_ : core::round_up(depth_, lanes_), pitch(panel),
                             is_wide()};
    memory = std::fill_n(memory, started.pitch * started.depth, 0.0F);
    return started;
  }

  /// Sets a panel's row to `source * scale`.
  void set_row(const QueryPanel& panel, int row, const uint8_t* source, DType type, float scale) const {
    float values[kMaxRowWidth];
    load_row(source, type, depth_, values);
    if (panel.is_wide) {
      for (int d = 0; d < depth_; ++d) panel.data[d * panel.pitch + row] = values[d] * scale;
    } else {
      for (int d = 0; d < depth_; ++d) panel.data[row * panel.depth + d] = values[d] * scale;
    }
  }

 private:
  int full_pitch() const { return is_wide() ? 2 * lanes_ : kNarrowPitch; }

  int rows_;
  int depth_;
  int lanes_;
  bool is_wide_;
};

}  // namespace foveal::cpu
