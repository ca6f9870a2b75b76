// Tensor maps, and the copy engine that reads boxes through them.
#include <cuda.h>

#include <cstring>
#include <utility>

#include "card/global_memory.h"
#include "card/reports.h"
#include "card/tensor_memory.h"
#include "card/transfer.h"

namespace foveal::model {
namespace {

constexpr int kMostAxes = 5;
constexpr size_t kTargetAlignment = 128;

/// What the model keeps in a `CUtensorMap`.
struct TensorMap {
  const uint8_t* data;
  std::array<uint64_t, kMostAxes> sizes;
  std::array<uint64_t, kMostAxes> strides;  ///< In bytes; the first is the element's size.
  std::array<uint16_t, kMostAxes> box;
  uint16_t axes;
  uint16_t swizzle_span;

  uint32_t row_bytes() const { return box[0] * strides[0]; }
  /// A swizzled row takes its whole span, even if it is shorter.
  uint32_t row_pitch() const { return std::max<uint32_t>(row_bytes(), swizzle_span); }

  uint32_t rows() const {
    uint32_t count = 1;
    for (int axis = 1; axis < axes; ++axis) count *= box[axis];
    return count;
  }
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

struct Box {
  TensorMap map;
  std::array<int, kMostAxes> corner;

  /// The part of a row that lies in the tensor.
  struct Run {
    const uint8_t* source = nullptr;
    size_t skipped = 0;  ///< Bytes before it.
    size_t bytes = 0;
  };

  Run run(uint32_t row) const {
    const uint8_t* source = map.data;
    for (int axis = 1; axis < map.axes; row /= map.box[axis++]) {
      const auto position = static_cast<uint64_t>(int64_t{corner[axis]} + row % map.box[axis]);
      if (position >= map.sizes[axis]) return {};
      source += position * map.strides[axis];
    }
    const int64_t begin = std::max(corner[0], 0);
    const int64_t end = std::min<int64_t>(int64_t{corner[0]} + map.box[0], map.sizes[0]);
    if (end <= begin) return {};
    return {source + begin * map.strides[0], (begin - corner[0]) * map.strides[0],
            (end - begin) * map.strides[0]};
  }

  /// Calls `visit(place, byte of the row)` for each chunk of a row.
  template <class Visitor>
  void for_each_chunk(SharedPlace target, uint32_t row, const Visitor& visit) const {
    for (uint32_t byte = 0; byte < map.row_bytes(); byte += kChunkBytes) {
      visit(
          SharedPlace{target.block, swizzle(target.offset + row * map.row_pitch() + byte, map.swizzle_span)},
          byte);
    }
  }

  void land(SharedPlace target, Stamp stamp) const {
    std::vector<uint8_t> line;
    for (uint32_t row = 0; row < map.rows(); ++row) {
      const Run inside = run(row);
      line.assign(map.row_bytes(), 0);
      std::copy_n(inside.source, inside.bytes, line.data() + inside.skipped);
      for_each_chunk(target, row, [&](SharedPlace place, uint32_t byte) {
        std::memcpy(place.bytes(), &line[byte], kChunkBytes);
        place.stamp() = stamp;
      });
    }
  }
};

/// Only the first row of a gather need be aligned.
void start_box(SharedAddress target, size_t alignment, const CUtensorMap& map, SharedAddress barrier,
               const int* corner, int axes) {
  Box box{};
  std::memcpy(&box.map, &map, sizeof(box.map));
  if (box.map.axes != axes) fault("gives ", axes, " coordinates to a tensor map of ", box.map.axes, " axes");
  std::copy_n(corner, axes, box.corner.begin());
  if (box.corner[0] * box.map.strides[0] % kChunkBytes != 0) fault("starts a box at no multiple of 16 bytes");

  const uint32_t rows = box.map.rows();
  const SharedPlace first =
      checked_place(this_block(), target, rows * box.map.row_pitch(), alignment, "a TMA copy");
  for (uint32_t row = 0; row < rows; ++row) {
    if (const Box::Run inside = box.run(row); inside.bytes > 0)
      check_global(inside.source, inside.bytes, Access::kRead);
    box.for_each_chunk(first, row, [](SharedPlace place, uint32_t) { place.start_copy(kChunkBytes); });
  }
  start_transfer(*first.block, barrier, static_cast<int>(rows * box.map.row_bytes()), Proxy::kAsync,
                 [box, first](Stamp stamp) { box.land(first, stamp); });
}

}  // namespace

void copy_box(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, const int* corner,
              int axes) {
  require_hopper("a TMA copy");
  start_box(target, kTargetAlignment, map, barrier, corner, axes);
}

void gather_rows(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, int column, int4 rows) {
  require_blackwell("a gather4");
  TensorMap decoded;
  std::memcpy(&decoded, &map, sizeof(decoded));
  if (decoded.rows() != 1) fault("gives gather4 a map whose box has ", decoded.rows(), " rows");
  size_t alignment = kTargetAlignment;
  for (const int row : {rows.x, rows.y, rows.z, rows.w}) {
    const int corner[] = {column, row};
    start_box(target, std::exchange(alignment, kChunkBytes), map, barrier, corner, 2);
    target += decoded.row_pitch();
  }
}

}  // namespace foveal::model

/// Refuses what the driver refuses, and the interleaves, steps and fills that the model lacks.
CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t axes, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  using foveal::model::kChunkBytes;
  if (axes < 1 || axes > foveal::model::kMostAxes) return CUDA_ERROR_INVALID_VALUE;
  foveal::model::TensorMap map{static_cast<const uint8_t*>(data),
                               {},
                               {uint64_t{1} << type},
                               {},
                               static_cast<uint16_t>(axes),
                               static_cast<uint16_t>(kChunkBytes << swizzle)};
  bool is_valid = reinterpret_cast<uintptr_t>(data) % kChunkBytes == 0;
  for (cuuint32_t axis = 0; axis < axes; ++axis) {
    is_valid &= sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32 && box[axis] >= 1 && box[axis] <= 256 &&
                steps[axis] == 1;
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    if (axis == 0) continue;
    map.strides[axis] = strides[axis - 1];
    is_valid &= map.strides[axis] % kChunkBytes == 0 && map.strides[axis] < uint64_t{1} << 40;
  }
  is_valid &= map.row_bytes() % kChunkBytes == 0;
  is_valid &= swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map.row_bytes() <= map.swizzle_span;
  if (!is_valid) return CUDA_ERROR_INVALID_VALUE;
  *encoded = {};
  std::memcpy(encoded, &map, sizeof(map));
  return CUDA_SUCCESS;
}
