// `ldmatrix`, `stmatrix` and `mma.sync`.
#include <cstring>

#include "card/reports.h"
#include "card/scheduler.h"
#include "card/shared_memory.h"
#include "card/tensor_core.h"

namespace foveal::model {
namespace {

/// A lane names row `lane % 8` of matrix `lane / 8`, and holds two elements of each matrix.
struct Move {
  uint32_t* fragment;
  SharedPlace row;
};

struct Multiplication {
  float* sums;
  const uint32_t* left;
  std::array<uint32_t, 2> right;
};

/// Four matrices of 8 x 8.
using Rows = std::array<std::array<uint16_t, 8>, kLanes>;

void require_whole_warp(uint32_t lanes) {
  if (lanes != kWholeWarp) fault("runs a matrix instruction after some of its warp's lanes have exited");
}

/// Calls `visit(register, low element, high element)` for each lane and matrix.
template <bool kTransposes, class Visitor>
void for_each_pair(Warp& warp, Rows& rows, const Visitor& visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* const fragment = warp.operands_of<Move>(lane).fragment;
    const int major = lane / 4;
    const int minor = lane % 4 * 2;
    for (int matrix = 0; matrix < 4; ++matrix) {
      auto* const own = &rows[8 * matrix];
      if constexpr (kTransposes) {
        visit(fragment[matrix], own[minor][major], own[minor + 1][major]);
      } else {
        visit(fragment[matrix], own[major][minor], own[major][minor + 1]);
      }
    }
  }
}

template <bool kTransposes>
void load(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes);
  Rows rows;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(&rows[lane], released_bytes(warp, warp.operands_of<Move>(lane).row), kChunkBytes);
  }
  for_each_pair<kTransposes>(warp, rows,
                             [](uint32_t& pair, uint32_t low, uint32_t high) { pair = low | high << 16; });
}

template <bool kTransposes>
void store(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes);
  Rows rows;
  for_each_pair<kTransposes>(warp, rows, [](uint32_t pair, uint16_t& low, uint16_t& high) {
    low = pair;
    high = pair >> 16;
  });
  for (int lane = 0; lane < kLanes; ++lane) {
    const SharedPlace row = warp.operands_of<Move>(lane).row;
    std::memcpy(row.bytes(), &rows[lane], kChunkBytes);
    row.stamp() = stamp_of_store(warp);
  }
}

template <DType kType>
void multiply(Warp& warp, uint32_t lanes) {
  constexpr int kColumns = 8;
  require_whole_warp(lanes);
  Sums::Registers registers;
  LeftWords left;
  uint32_t right[kColumns][kDepthBytes / 4];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = warp.operands_of<Multiplication>(lane);
    registers[lane] = own.sums;
    place_fragment(left, lane, own.left);
    for (int half = 0; half < 2; ++half) right[lane / 4][lane % 4 + 4 * half] = own.right[half];
  }
  static Sums sums;
  sums.load(registers, kColumns);
  sums.add_product(kType, left, right, false);
  sums.store(registers);
}

constexpr Collective kLoads[] = {{"ldmatrix", load<false>}, {"ldmatrix.trans", load<true>}};
constexpr Collective kStores[] = {{"stmatrix", store<false>}, {"stmatrix.trans", store<true>}};
constexpr Collective kBFloat16Mma{"mma.sync", multiply<DType::kBFloat16>};
constexpr Collective kFloat16Mma{"mma.sync", multiply<DType::kFloat16>};

void move(const Collective& collective, uint32_t* fragment, SharedAddress row) {
  Move own{fragment, checked_place(this_block(), row, kChunkBytes, kChunkBytes, collective.name)};
  converge(kWholeWarp, collective, &own);
}

}  // namespace

void load_matrices(uint32_t* fragment, SharedAddress row, bool transposes) {
  move(kLoads[transposes], fragment, row);
}

void store_matrices(SharedAddress row, const uint32_t* fragment, bool transposes) {
  require_hopper("stmatrix");
  move(kStores[transposes], const_cast<uint32_t*>(fragment), row);
}

void mma(DType type, float* sums, const uint32_t* left, uint32_t right_upper, uint32_t right_lower) {
  Multiplication own{sums, left, {right_upper, right_lower}};
  converge(kWholeWarp, type == DType::kBFloat16 ? kBFloat16Mma : kFloat16Mma, &own);
}

}  // namespace foveal::model
