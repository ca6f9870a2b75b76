// Writing a row of a selection, as positions or as cache slots.
#pragma once

#include "cuda/common/row_team.cuh"
#include "cuda/common/selection.h"

namespace foveal::cuda {

struct RowOutput {
  const core::Selection& selection;
  const SlotMap& slots;
  int row;
  int origin;

  /// Fills `size` places from `first` on with `column_of(i)`, which is a column or -1.
  template <int kInFlight, class ColumnOf>
  FOVEAL_DEVICE void write(Crew crew, int first, unsigned size, const ColumnOf& column_of) const {
    int32_t* const out = selection.data + row * selection.row_stride + first;
#pragma unroll 1
    for (unsigned own = crew.thread(); own < size; own += kInFlight * crew.threads()) {
      int columns[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) columns[i] = column_of(min(own + i * crew.threads(), size - 1));
      if (slots.page_table.present()) {
        core::IndexEntry pages[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          pages[i] = slots.page_table.fetch_or(core::kMaxInt, columns[i] >= 0, origin,
                                               slots.page_size.quotient(columns[i]));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const bool exists = pages[i].high == 0 && static_cast<unsigned>(pages[i].low) < slots.pages;
          columns[i] =
              exists ? pages[i].low * slots.page_size.value() + slots.page_size.remainder(columns[i]) : -1;
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned place = own + i * crew.threads();
        if (place < size) out[place] = columns[i] + (columns[i] >= 0 ? origin * slots.origin_slots : 0);
      }
    }
  }

  /// For a query that sees no more keys than are wanted.
  FOVEAL_DEVICE void write_all(Crew crew, core::Range keys) const {
    write<4>(crew, 0, selection.count, [&](unsigned i) {
      return i < static_cast<unsigned>(keys.size()) ? keys.begin + static_cast<int>(i) : -1;
    });
  }
};

}  // namespace foveal::cuda
