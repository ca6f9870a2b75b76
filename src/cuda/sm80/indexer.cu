// The lightning indexer's scores with mma.sync, for any shape and any mix of types.
//
// A block keeps a panel of queries in shared memory, in a 16-bit type: a few tokens' heads, or as many of one
// token's as fit. Each warp reads 32 keys straight into registers, converts them once and multiplies them by
// the whole panel. A product doesn't depend on the order of its terms, so a lane takes eight neighbouring
// elements of both operands, and no matrix needs rearranging.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/common/index_kernels.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/dequantize.cuh"
#include "cuda/tile/head_sum.cuh"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kThreads = 192;  // Two blocks of these have the registers for 32 keys a warp.
constexpr int kQuad = 4;
constexpr int kOctet = 8;       // Elements that a lane loads at a time.
constexpr int kSliceDim = 128;  // Of the keys that a warp holds.
constexpr int kSliceOctets = kSliceDim / kOctet;
constexpr int kLaneOctets = kSliceOctets / kQuad;
constexpr int kGroupHeads = 16;  // That a warp multiplies at a time.
constexpr int kPanelOctets = 3072;
constexpr int kMaxPanelHeads = kPanelOctets / kSliceOctets;

/// How the panel is divided.
struct PanelShape {
  int slices;  ///< In a row.
  int heads;   ///< Of each token; a multiple of `kGroupHeads`.
  int tokens;

  explicit PanelShape(const core::IndexProblem& problem)
      : slices(std::max(core::ceil_div(problem.dim, kSliceDim), 1)) {
    const int rows = kMaxPanelHeads / slices / kGroupHeads * kGroupHeads;
    heads = std::clamp(core::round_up(problem.heads, kGroupHeads), kGroupHeads, rows);
    tokens = rows / heads;
  }

  /// Odd rows trade their quads of octets in pairs, so that two rows' quads fill all banks.
  FOVEAL_DEVICE int place(int row, int octet) const {
    return row * slices * kSliceOctets + (octet ^ row % 2 * kQuad);
  }
};

struct SharedMemory {
  uint4 panel[kPanelOctets];
  float weights[kMaxPanelHeads];
  IndexSchedule schedule;

  static constexpr size_t kLentBytes = sizeof(panel);
  FOVEAL_DEVICE void* lent() { return panel; }
};

/// How rows of queries or keys are stored.
struct RowFormat {
  DType type;
  int dim;
  bool whole_octets;  ///< Whether every octet is complete and aligned.

  template <class Rows>
  RowFormat(const Rows& rows, DType type, int dim)
      : type(type),
        dim(dim),
        whole_octets(dim % kOctet == 0 && rows.is_aligned(kOctet * core::element_bytes(type))) {}
};

template <DType kType>
__device__ __noinline__ uint4 load_ragged_octet(const uint8_t* row, int first, int dim, DType type) {
  uint4 octet{};
#pragma unroll 1
  for (int column = first; column < first + kOctet; column += 2) {
    const auto element = [&](int index) { return index < dim ? core::load_element(row, index, type) : 0; };
    octet = {octet.y, octet.z, octet.w, ptx::pack<kType>(element(column), element(column + 1))};
  }
  return octet;
}

/// Loads octets `first_octet`, `first_octet + 4` and so on of each row, as `kType`. Null rows are zeros.
template <DType kType, int kRows, int kCount>
FOVEAL_DEVICE void load_octets(uint4 (&octets)[kRows][kCount], const uint8_t* const (&rows)[kRows],
                               int first_octet, const RowFormat& format) {
  const auto for_each = [&](const auto& load) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int octet = first_octet + i * kQuad;
        octets[row][i] =
            rows[row] != nullptr && octet * kOctet < format.dim ? load(rows[row], octet) : uint4{};
      }
    }
  };
  if (!format.whole_octets) {
    for_each([&](const uint8_t* row, int octet) {
      return load_ragged_octet<kType>(row, octet * kOctet, format.dim, format.type);
    });
  } else if (format.type == kType) {
    for_each(
        [](const uint8_t* row, int octet) { return __ldca(reinterpret_cast<const uint4*>(row) + octet); });
  } else {
    for_each([](const uint8_t* row, int octet) {
      const uint2 codes = __ldca(reinterpret_cast<const uint2*>(row) + octet);
      return uint4{codes.x, codes.y, 0, 0};
    });
#pragma unroll
    for (auto& row : octets) {
#pragma unroll
      for (uint4& octet : row) octet = tile::widen_e4m3<kType>({octet.x, octet.y});
    }
  }
}

/// One slice of a warp's 32 keys. Lane 4 r + c holds quarters of keys r, r + 8, r + 16 and r + 24, and speaks
/// for key r + 8 c.
template <DType kType>
class KeySlice {
 public:
  static FOVEAL_DEVICE int own_key() { return tile::fragment_row(lane_index() % kQuad); }

  FOVEAL_DEVICE void load(const uint8_t* own_row, int slice, const RowFormat& format) {
    const uint8_t* rows[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      rows[i] = reinterpret_cast<const uint8_t*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), i, kQuad));
    }
    load_octets<kType>(octets_, rows, slice * kSliceOctets + lane_index() % kQuad, format);
  }

  /// Adds the products with the panel's 16 rows from `first_row` on.
  FOVEAL_DEVICE void multiply(float (&sums)[2][kGroupHeads / 2], const uint4* panel, const PanelShape& shape,
                              int first_row, int slice) const {
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 query =
            panel[(first_row + 8 * half) * shape.slices * kSliceOctets + slice * kSliceOctets +
                  shape.place(lane_index() / kQuad, i * kQuad + lane_index() % kQuad)];
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const uint4& upper = octets_[2 * pair][i];
          const uint4& lower = octets_[2 * pair + 1][i];
          ptx::mma<kType>(sums[pair] + 4 * half, {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
          ptx::mma<kType>(sums[pair] + 4 * half, {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
        }
      }
    }
  }

 private:
  uint4 octets_[kQuad][kLaneOctets];
};

/// Lane c of a quad gets the quad's sum of value c.
FOVEAL_DEVICE float sum_own_value(const float (&values)[2][2]) {
  const auto exchange = [](float first, float second, int distance) {
    const bool takes_second = (lane_index() & distance) != 0;
    return (takes_second ? second : first) +
           __shfl_xor_sync(kAllLanes, takes_second ? first : second, distance);
  };
  return exchange(exchange(values[0][0], values[0][1], 1), exchange(values[1][0], values[1][1], 1), 2);
}

template <DType kType>
class Block {
 public:
  static constexpr int kThreads = sm80::kThreads;
  static constexpr int kResident = 2;
  using Score = float;
  using Shared = SharedMemory;

  struct Shape {
    PanelShape panel;
    RowFormat q;
    RowFormat k;

    explicit Shape(const core::IndexProblem& problem)
        : panel(problem),
          q(problem.q, problem.q.type, problem.dim),
          k(problem.k, problem.key_type(), problem.dim) {}
    FOVEAL_DEVICE int tile_tokens() const { return panel.tokens; }
  };

  FOVEAL_DEVICE Block(const core::IndexProblem& problem, const Shape& shape, Shared& shared)
      : problem_(problem), shape_(shape), shared_(shared) {}

  FOVEAL_DEVICE bool score(const ScoreJob& job, unsigned share) {
    bool wrote_nan = false;
    shared_.schedule.for_each_segment(share, [&](const Segment& segment) {
      const auto end = static_cast<unsigned>(segment.keys().end);
      for (int head = 0; head < problem_.heads; head += shape_.panel.heads) {
        load_panel(job.tokens.begin + segment.first_row, segment.rows, head);
        for (unsigned key = segment.first_key + warp_index() * kWarpSize; key < end; key += kThreads) {
          wrote_nan |= score_keys(job, segment, key, head > 0);
        }
      }
    });
    return wrote_nan;
  }

 private:
  /// The heads from `first_head` on of some tokens.
  FOVEAL_DEVICE void load_panel(int first_token, int tokens, int first_head) {
    const PanelShape& shape = shape_.panel;
    const int quad_lane = lane_index() % kQuad;
    __syncthreads();
    for (int row = thread_index() / kQuad; row < tokens * shape.heads; row += kThreads / kQuad) {
      const int token = first_token + row / shape.heads;
      const int head = first_head + row % shape.heads;
      const bool exists = head < problem_.heads;
      const uint8_t* const source[1] = {exists ? problem_.q.row(token, head) : nullptr};
      if (quad_lane == 0)
        shared_.weights[row] = exists ? tile::HeadSum<kType>::weight(problem_, token, head) : 0;
      for (int first = quad_lane; first < shape.slices * kSliceOctets; first += kSliceOctets) {
        uint4 octets[1][kLaneOctets];
        load_octets<kType>(octets, source, first, shape_.q);
#pragma unroll
        for (int i = 0; i < kLaneOctets; ++i)
          shared_.panel[shape.place(row, first + i * kQuad)] = octets[0][i];
      }
    }
    __syncthreads();
  }

  /// Scores a warp's keys from `first_key` on. Panels after the first add to what is there. Returns whether
  /// this lane wrote NaN.
  FOVEAL_DEVICE bool score_keys(const ScoreJob& job, const Segment& segment, unsigned first_key,
                                bool adds) const {
    const PanelShape& shape = shape_.panel;
    const int key = static_cast<int>(first_key) + KeySlice<kType>::own_key();
    const core::Place place =
        key < segment.span.end ? problem_.batch.place(problem_.k, segment.request, key) : core::Place{};
    const uint8_t* const own_row = place.exists() ? problem_.k.row(place) : nullptr;
    const float scale = place.exists() ? problem_.key_scale(place) : core::not_a_number();

    KeySlice<kType> keys;
    float totals[2][2] = {};
    bool wrote_nan = false;
    for (int token = 0, head = 0, first_row = 0; token < segment.rows; first_row += kGroupHeads) {
      float sums[2][kGroupHeads / 2] = {};
#pragma unroll 1
      for (int slice = 0; slice < shape.slices; ++slice) {
        if (first_row == 0 || shape.slices > 1) keys.load(own_row, slice, shape_.k);
        keys.multiply(sums, shared_.panel, shape, first_row, slice);
      }
      const float* const own_weights = shared_.weights + first_row + tile::fragment_column(0);
      const float weights[kGroupHeads / 4] = {own_weights[0], own_weights[1], own_weights[8], own_weights[9]};
      tile::HeadSum<kType>::add(totals[0], sums[0], weights);
      tile::HeadSum<kType>::add(totals[1], sums[1], weights);
      head += kGroupHeads;
      if (head < shape.heads) continue;

      const float part = scale * sum_own_value(totals);
      const int row = segment.first_row + token++;
      if (const core::Range seen = shared_.schedule.keys(row); seen.contains(key)) {
        float& out = shared_.schedule.scores(job, row)[key];
        const float score = finite_or_nan(adds ? out + part : part);
        out = score;
        wrote_nan |= core::is_nan(score);
      }
      for (auto& pair : totals) tile::fill(pair, 0);
      head = 0;
    }
    return wrote_nan;
  }

  const core::IndexProblem& problem_;
  const Shape& shape_;
  Shared& shared_;
};

const char* refusal(const core::IndexProblem& problem, const core::Target&) {
  const DType q = problem.q.type;
  const DType k = problem.key_type();
  if (q == DType::kFloat32 || k == DType::kFloat32) return "fp32 runs on the CPU only";
  if (q != k && q != DType::kFloat8E4m3 && k != DType::kFloat8E4m3) return "q and k mix bf16 and fp16";
  return nullptr;
}

template <class Work>
void run(const core::IndexProblem& problem, const Work& work, const core::Target& target) {
  // Both 16-bit types hold every e4m3 value.
  if (problem.q.type == DType::kBFloat16 || problem.key_type() == DType::kBFloat16) {
    launch_scorer<Block<DType::kBFloat16>>(problem, work, target);
  } else {
    launch_scorer<Block<DType::kFloat16>>(problem, work, target);
  }
}

constexpr Scorer kLaunches{run<ScoreJob>, run<Rounds>};

}  // namespace

const core::IndexKernel kIndexer =
    index_kernel<kLaunches>({"sm80/indexer", "e4m3 and 16-bit q and k; any head count, size and alignment",
                             DeviceKind::kCuda, 80, core::kMaxInt},
                            refusal);

}  // namespace foveal::cuda::sm80
