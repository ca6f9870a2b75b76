// The careful path. Kernels leave a result that they cannot vouch for as NaN or infinite, and note that they
// have stored one. Those elements are then worked out again, in fp64 and from their row's own keys alone.
// That serves sums and scores beyond fp32, and a NaN in a value that only a neighbouring row sees.
#pragma once

#include "core/fp64_softmax.h"
#include "core/plan.h"
#include "cuda/ptx/convert.cuh"

namespace foveal::cuda::tile {

/// Looks at results on their way to memory.
template <DType kType>
class ResultWatch {
 public:
  FOVEAL_DEVICE uint32_t operator()(uint32_t pair) {
    zeros_ = ptx::multiply_add<kType>(pair, 0, zeros_);
    return pair;
  }

  /// In this lane.
  FOVEAL_DEVICE bool needs_repair() const { return zeros_ != 0; }

 private:
  uint32_t zeros_ = 0;  ///< An infinity or a NaN times 0 is NaN.
};

/// The rounding of a huge score times the scale is a large exponent in itself. Such a row's sum becomes NaN.
FOVEAL_DEVICE core::SoftmaxState distrust_if_huge(core::SoftmaxState state) {
  if (fabsf(state.max) > core::kHugeScore && state.max != -core::kInfinity) state.sum = core::not_a_number();
  return state;
}

FOVEAL_RARE_DEVICE float cache_element(const core::KvCache& cache, DType query_type, core::Place place,
                                       int head, int column) {
  return cache.element_as(query_type, place, head, column);
}

FOVEAL_RARE_DEVICE float row_element(const uint8_t* row, int column, DType type) {
  return core::load_element(row, column, type);
}

/// Apart, since the registers of the loop that calls it would else unsettle those of whole kernels.
FOVEAL_RARE_DEVICE float query_element(const core::Queries& queries, int token, int head, int column) {
  const auto of = [&](const core::TokenRows& rows) {
    return core::load_element(rows.row(token, head), column, rows.type);
  };
  const float own = of(column < core::kTailColumn ? queries.q : queries.q_tail);
  if (!queries.adds_tail || column >= core::kTailWidth) return own;
  const float sum = own + of(queries.q_tail);
  return queries.q.type == DType::kBFloat16
             ? ptx::unpack<DType::kBFloat16>(ptx::pack<DType::kBFloat16>(sum, 0)).x
             : ptx::unpack<DType::kFloat16>(ptx::pack<DType::kFloat16>(sum, 0)).x;
}

/// One query row, by a warp. A lane scores every 32nd key, and sums every 32nd column.
class Fp64Row {
 public:
  static constexpr int kLaneColumns = 4;

  FOVEAL_DEVICE Fp64Row(const core::AttentionProblem& problem, const core::Request& request, int kv_head,
                        int row)
      : problem_(problem),
        request_(request),
        kv_head_(kv_head),
        own_(problem.query_row(request, kv_head, row)) {}

  /// Of up to 128 columns.
  FOVEAL_DEVICE void repair(core::Range columns) const {
    if (!has_spoilt(problem_.out, columns)) return;
    const core::Range keys =
        problem_.lacks_row(request_) ? core::Range{} : problem_.mask.keys_of(request_, own_.query);

    core::Fp64Softmax softmax;
    double sums[kLaneColumns] = {};
#pragma unroll 1
    for (int left = keys.size(); __all_sync(kAllLanes, left > 0 && softmax.sum == softmax.sum);
         left -= kWarpSize) {
      add_keys({keys.end - left, keys.end - left + min(left, kWarpSize)}, columns, softmax, sums);
    }

    core::forget_stores();  // Or the row's address would hold registers through the loop.
    uint8_t* const out = problem_.out.row(own_.token, own_.head);
    const DType type = problem_.out.type;
    const core::RowEnding ending = problem_.ending(request_, kv_head_, own_);
    const double factor = softmax.factor(ending);
#pragma unroll 1
    for (int column = columns.begin + lane_index(); column < columns.end; column += kWarpSize) {
      const double result = sums[0] * factor;
      const auto narrowed = static_cast<float>(result);
      const float value = result - result == 0
                              ? fmaxf(fminf(narrowed, core::largest_of(type)), -core::largest_of(type))
                              : narrowed;
      if (is_spoilt(problem_.out, column))
        reinterpret_cast<uint16_t*>(out)[column] = type == DType::kBFloat16
                                                       ? ptx::pack<DType::kBFloat16>(value, 0)
                                                       : ptx::pack<DType::kFloat16>(value, 0);
      rotate(sums);
    }
    const bool has_lse = !core::is_nan(problem_.lse[problem_.statistics_index(own_)]);
    // Whoever stores a row's first columns has stored its statistics.
    if (lane_index() == 0 && columns.begin == 0 && !has_lse)
      problem_.store_statistics(own_, softmax.statistics(ending));
  }

 private:
  /// Lets a loop that isn't unrolled visit each sum.
  static FOVEAL_DEVICE void rotate(double (&sums)[kLaneColumns]) {
    const double first = sums[0];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) sums[i] = i + 1 < kLaneColumns ? sums[i + 1] : first;
  }

  template <class Combine>
  static FOVEAL_DEVICE double over_warp(double value, const Combine& combine) {
#pragma unroll 1
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  /// Of a query or a result.
  FOVEAL_DEVICE float element(const core::TokenRows& rows, int column) const {
    return row_element(rows.row(own_.token, own_.head), column, rows.type);
  }

  FOVEAL_DEVICE bool has_spoilt_query() const {
    return has_spoilt(problem_.q, {0, min(problem_.key_dim, core::kTailColumn)}) ||
           has_spoilt(problem_.q_tail, {core::kTailColumn, problem_.key_dim});
  }

  FOVEAL_DEVICE bool is_spoilt(const core::TokenRows& rows, int column) const {
    return !(fabsf(element(rows, column)) < core::kInfinity);
  }

  FOVEAL_DEVICE bool has_spoilt(const core::TokenRows& rows, core::Range columns) const {
    bool found = false;
#pragma unroll 1
    for (int column = columns.begin + lane_index(); column < columns.end; column += kWarpSize)
      found |= is_spoilt(rows, column);
    return __any_sync(kAllLanes, found);
  }

  FOVEAL_DEVICE const core::KvCache& cache_of(int key, const core::KvCache& main) const {
    return problem_.is_extra(request_, key) ? problem_.extra : main;
  }

  /// NaN if `key_dim` is 0, unless the mask hides the key.
  FOVEAL_DEVICE double score(int key, core::Place place, int key_dim) const {
    const core::KvCache& cache = cache_of(key, problem_.k);
    double dot = key_dim > 0 ? 0 : core::not_a_number();
#pragma unroll 1
    for (int column = 0; column < key_dim; ++column) {
      dot += static_cast<double>(query_element(problem_, own_.token, own_.head, column)) *
             cache_element(cache, problem_.out.type, place, kv_head_, column);
    }
    return core::Fp64Softmax::score(problem_, request_, kv_head_, own_, key, dot);
  }

  FOVEAL_DEVICE void add_keys(core::Range keys, core::Range columns, core::Fp64Softmax& softmax,
                              double (&sums)[kLaneColumns]) const {
    // The padding of a batch may have any queries. Their first visible key ends the work, and isn't read.
    const int key_dim = has_spoilt_query() ? 0 : problem_.key_dim;
    const int own_key = keys.begin + min(lane_index(), keys.size() - 1);
    core::Place own_place =
        lane_index() < keys.size() ? problem_.place(request_, own_key, own_.query) : core::Place{};
    const double own_score = own_place.exists() ? score(own_key, own_place, key_dim) : -core::kInfinity;
    const double rescale = softmax.raise(over_warp(own_score, [](double a, double b) { return fmax(a, b); }));
    double own_weight = softmax.weight(own_score);
    softmax.sum += over_warp(own_weight, [](double a, double b) { return a + b; });
    if (__any_sync(kAllLanes, softmax.sum != softmax.sum)) return;
    if (own_score == -core::kInfinity ||
        (problem_.dropout.enabled() &&
         !problem_.dropout.keeps(request_.index, own_.head, own_.query, own_key)))
      own_place = {};
#pragma unroll
    for (double& sum : sums) sum *= rescale;
#pragma unroll 1
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const core::Place place{__shfl_sync(kAllLanes, own_place.page, lane),
                              __shfl_sync(kAllLanes, own_place.row, lane)};
      const double weight = __shfl_sync(kAllLanes, own_weight, lane);
#pragma unroll 1
      for (int i = 0; i < kLaneColumns; ++i) {
        const int column = columns.begin + i * kWarpSize + lane_index();
        if (place.exists() && column < columns.end) {
          sums[0] += weight * cache_element(cache_of(keys.begin + lane, problem_.v), problem_.out.type, place,
                                            kv_head_, column);
        }
        rotate(sums);
      }
    }
  }

  const core::AttentionProblem& problem_;
  const core::Request& request_;
  const int kv_head_;
  const core::QueryRow own_;
};

/// By a warp, after the stores of these rows and columns of a KV head. Columns past the last are ignored.
FOVEAL_DEVICE void repair_rows(const core::AttentionProblem& problem, const core::Request& request,
                               int kv_head, core::Range rows, core::Range columns) {
  constexpr int kColumnsAtOnce = Fp64Row::kLaneColumns * kWarpSize;
  __syncwarp();
#pragma unroll 1
  for (int row = rows.begin; __all_sync(kAllLanes, row < rows.end); ++row) {
#pragma unroll 1
    for (int first = columns.begin; __all_sync(kAllLanes, first < columns.end); first += kColumnsAtOnce) {
      Fp64Row(problem, request, kv_head, row)
          .repair({first, min(min(first + kColumnsAtOnce, columns.end), problem.value_dim)});
    }
  }
}

FOVEAL_RARE_DEVICE void repair_tile(const core::AttentionProblem& problem, const core::Tile& tile,
                                    core::Range rows, core::Range columns) {
  if (__any_sync(kAllLanes, tile.result_row != core::kWhole || tile.leg.is_followed)) return;
  repair_rows(problem, tile.request, tile.kv_head, rows.intersect(tile.rows), columns);
}

/// The same for some of a tile's rows, if it ends its run and any lane has seen a need.
FOVEAL_DEVICE void repair_if(bool needed, const core::AttentionProblem& problem, const core::Tile& tile,
                             core::Range rows, core::Range columns) {
  if (__any_sync(kAllLanes, needed)) [[unlikely]]
    repair_tile(problem, tile, rows, columns);
}

}  // namespace foveal::cuda::tile
