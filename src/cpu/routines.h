// The vector code of the CPU back end, as a table of routines that exists once for each instruction set.
// A routine handles a whole row or a block of keys, so the code that calls it is ordinary C++.
#pragma once

#include "core/kv_cache.h"
#include "core/portable.h"
#include "cpu/matrix_unit.h"
#include "cpu/prefetcher.h"

namespace foveal::cpu {

/// Floats in the widest vector. Rows in scratch memory are padded to a multiple of this.
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPitch = 2 * kMaxLanes;
/// The most rows in a narrow panel, and the rows that `add_values` takes at once.
inline constexpr int kNarrowPitch = 4;

/// Query rows, in fp32, that meet a block of keys together. Their scores are laid out `[key][pitch]`.
struct QueryPanel {
  float* data;   ///< `[depth][pitch]` if wide, else `[pitch][depth]`. The padding is zero.
  int depth;     ///< Of a narrow panel, a multiple of the lanes.
  int pitch;     ///< One or two vectors if wide, else 1, 2 or 4.
  bool is_wide;  ///< Whether a vector runs across the rows, rather than along one.
};

/// Keys or values, where they lie: bf16, fp16 or fp32, at any alignment. Wide panels take fp32 keys only.
struct BlockRows {
  const uint8_t* const* starts;
  int64_t offset;  ///< From a start to the row, in bytes: all KV heads share one list.
  int count;
  DType type;

  const uint8_t* operator[](int key) const { return starts[key] + offset; }
  BlockRows part(core::Range range) const { return {starts + range.begin, offset, range.size(), type}; }
};

/// A number for each lane of a panel's scores: entry i belongs to row i % pitch, and in a narrow panel to
/// the key that is i / pitch after the vector's first.
using PanelLanes = float[kMaxPitch];

/// The running softmax of a panel. A row's sum is the total over its lanes.
struct PanelSoftmax {
  PanelLanes max;
  PanelLanes sum;
  PanelLanes rescale;  ///< What the last block multiplied earlier sums by.
};

/// The weighted sums of a panel's values: `rows` rows of `columns`, which is a multiple of the lanes.
struct PanelSums {
  float* data;
  int rows;  ///< 1, 2 or a multiple of 4.
  int columns;
  int stride;
};

/// The `half_reach` with which every finite number saturates.
inline constexpr float kHalfOfAllFinite = core::largest_of(DType::kFloat32) / 2;

/// A tile's worth of rows of bf16, at any alignment.
using Bf16Rows = const uint8_t* [kMatrixRows];

/// Packing an element takes about as long as multiplying it with so many rows. It paces the prefetcher.
inline constexpr int kPackingCost = 32;

/// Score buffers have room for whole vectors.
struct Routines {
  const char* instruction_set;
  int lanes;

  // rows.h describes these.
  void (*load_row)(const uint8_t* row, DType type, int count, float* values);
  void (*load_packed_row)(const core::KvCache& cache, core::Place place, int head, DType rounding,
                          float* values);
  /// Magnitudes up to twice `half_reach` saturate.
  void (*store_row)(const float* values, float factor, int count, DType type, float half_reach, uint8_t* row);
  void (*store_e4m3_row)(const float* values, float scale, int count, uint8_t* row);
  void (*store_packed_row)(const float* values, const core::KvCache& cache, core::Place place, int head);
  void (*add_scaled_row)(const float* values, float factor, int count, float* sums);
  bool (*is_finite)(const float* values, int count);

  /// The product of every row with every key. Its bits don't depend on a key's place in the block.
  void (*dot_products)(const QueryPanel& panel, BlockRows keys, float* scores, Prefetcher& prefetcher);
  /// sums = sums * rescale + weights x values
  void (*add_values)(const float* weights, int pitch, BlockRows values, const float* rescale, PanelSums sums,
                     Prefetcher& prefetcher);

  /// `core::RowScores` after its scale. `distances` are those to the first vector's keys.
  void (*modify_scores)(float* scores, int keys, int pitch, float cap, const PanelLanes& slopes,
                        const PanelLanes& distances);
  /// Turns base-2 scores into weights.
  void (*update_softmax)(float* scores, int keys, int pitch, PanelSoftmax& softmax);

  /// totals[key] += the sum over rows of weights[row] * 2 relu(scores[key][row]). `weights` has `pitch`
  /// entries.
  void (*add_rectified)(const float* scores, int keys, int rows, int pitch, const float* weights,
                        float* totals);
  /// Lists `first + i` for each score that is at least `bound`, in order, and returns how many.
  int (*find_at_least)(const float* scores, int count, float bound, int first, int32_t* positions);

  // For a matrix unit. What is packed or checked is whole steps wide.
  /// Whether these bf16 numbers are all 0, or have magnitudes from `least` to `most`.
  bool (*is_within)(const void* codes, int count, float least, float most);
  void (*load_e4m3_as_bf16)(const uint8_t* codes, int count, uint8_t* row);
  void (*load_packed_as_bf16)(const core::KvCache& cache, core::Place place, int head, uint8_t* row);
  void (*pack_queries)(const Bf16Rows& rows, int steps, MatrixTile* tiles);
  void (*pack_keys)(const Bf16Rows& rows, int steps, MatrixTile* tiles, Prefetcher& prefetcher);
  /// Fills half of every `stride`-th tile. Returns false if an element lies between 0 and `least`.
  bool (*pack_values)(const Bf16Rows& rows, int width, float least, MatrixTile* tiles, int64_t stride,
                      int first_pair, Prefetcher& prefetcher);
  /// In place, which leaves more of L1.
  void (*pack_weights)(float* weights, int pitch, int steps);
  void (*scale_scores)(float* scores, int keys, int pitch, const float* scales);
  void (*rescale_sums)(const float* rescale, PanelSums sums);
};

/// Those of the best instruction set that the CPU has and `FOVEAL_CPU` allows.
const Routines& routines();

}  // namespace foveal::cpu
