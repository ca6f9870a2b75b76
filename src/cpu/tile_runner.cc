// for each block of keys       gather the next block's places, and list its rows for prefetching
//   for each KV head           read the rows: for many query rows, into fp32 or a matrix unit's operands
//     for each panel of rows   scores -> modifier -> mask -> softmax -> dropout -> weighted values
#include "cpu/tile_runner.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace foveal::cpu {
namespace {

using core::Range;

/// Within these, what a matrix unit flushes or overflows in a dot product cannot change a weight.
constexpr Magnitudes kTrustedQueries{0x1p-126F, 0x1p50F};
constexpr Magnitudes kTrustedScales{0x1p-60F, 0x1p40F};

bool operator==(Range a, Range b) { return a.begin == b.begin && a.end == b.end; }

/// In natural units.
void load_biases(const core::MatrixRow& row, Range keys, float* biases) {
  const uint8_t* const first = row.of_key_zero + keys.begin * row.stride;
  if (row.stride != core::element_bytes(row.type)) {
    for (int key = keys.begin; key < keys.end; ++key) biases[key - keys.begin] = row.bias(key);
  } else if (row.type == DType::kBool) {
    for (int i = 0; i < keys.size(); ++i) biases[i] = first[i] != 0 ? 0 : -core::kInfinity;
  } else {
    load_row(first, row.type, keys.size(), biases);
  }
}

}  // namespace

void TileRunner::Panel::clear_sums() {
  std::fill_n(sums.data, sums.rows * sums.stride, 0.0F);
  std::fill_n(softmax.max, kMaxPitch, -core::kInfinity);
  std::fill_n(softmax.sum, kMaxPitch, 0.0F);
}

TileRunner::TileRunner(Scratch& scratch, const core::AttentionProblem& problem,
                       const core::Partials& partials, Interruption* interruption)
    : problem_(problem),
      partials_(partials),
      interruption_(interruption),
      blocking_(problem),
      capacity_(blocking_.tile_rows()),
      queries_(scratch.take<float>(int64_t{capacity_} * padded_stride(problem.key_dim))),
      sums_(scratch.take<float>(int64_t{capacity_} * padded_stride(problem.value_dim))),
      set_aside_(scratch.take<PieceSums>(capacity_)),
      set_aside_values_(scratch.take<float>(int64_t{2} * capacity_ * padded_stride(problem.value_dim))),
      scores_(scratch.take<float>(kBlockScores)),
      panels_(scratch.take<Panel>(kMaxPanels)),
      prefetcher_(scratch.take<Prefetcher>(1)),
      keys_(scratch, problem.key_dim, blocking_.most_block_keys()),
      values_(scratch, problem.value_dim, problem.is_latent ? 0 : blocking_.most_block_keys()) {
  if (blocking_.unit() == nullptr) return;
  matrix_.emplace(scratch, *blocking_.unit(), problem.key_dim, problem.value_dim,
                  blocking_.most_block_keys());
}

void TileRunner::add(const core::Tile& tile) {
  if (tile.rows.empty()) return;
  if (members_ > 0 && !can_join(tile)) flush(&tile);
  if (members_ == 0) tile_ = tile;
  partial_rows_[members_++] = tile.partial_row;
}

bool TileRunner::can_join(const core::Tile& tile) const {
  const int members = members_ + 1;
  return tile.request.index == tile_.request.index && tile.request.first_token == tile_.request.first_token &&
         tile.kv_head == tile_.kv_head + members_ && tile.rows == tile_.rows && tile.keys == tile_.keys &&
         members <= kMaxHeads && members * cutter().count() <= kMaxPanels &&
         members * cutter().padded_rows() <= capacity_;
}

void TileRunner::flush(const core::Tile* following) {
  if (members_ == 0) return;
  start_panels();
  const int cost = cutter().padded_rows() + (uses_matrix_unit() ? kPackingCost : 0);
  const int64_t products_per_key = int64_t{members_} * cost * (problem_.key_dim + problem_.value_dim);
  KeyBlock blocks[2];
  KeyBlock* current = &blocks[0];
  KeyBlock* next = &blocks[1];
  Range keys = tile_.keys;
  int blocks_done = 0;
  for (gather(keys, *current); current->count > 0; std::swap(current, next)) {
    if (blocks_done % kBlocksBetweenPolls == 0) {
      if (interruption_->requested()) break;
      if (uses_matrix_unit()) matrix_->claim();
    }
    gather(keys, *next);
    prefetcher_->clear();
    prefetch_keys(*next);
    if (next->count == 0) {
      prefetch_rows(problem_.out, problem_.value_dim, tile_);
      if (following != nullptr) prefetch_rows(problem_.q, problem_.key_dim, *following);
    }
    prefetcher_->spread_over(current->count * products_per_key);

    if (!uses_matrix_unit()) {
      keys_.open(cache_of(*current), *current, cutter().is_wide());
      if (!problem_.is_latent) values_.open(problem_.v, *current, cutter().is_wide());
    }
    for (int member = 0; member < members_; ++member) attend(*current, member);
    if (++blocks_done % kTermsInASum == 0) set_sums_aside(blocks_done / kTermsInASum - 1);
  }
  for (int member = 0; member < members_; ++member) {
    for (int i = 0; i < cutter().count(); ++i) finish(panel_of(member, i), member, blocks_done > 0);
  }
  members_ = 0;
}

void TileRunner::start_panels() {
  const core::Request& request = tile_.request;
  const PanelCutter cutter = this->cutter();
  const int columns = core::round_up(problem_.value_dim, routines_.lanes);
  const int stride = padded_stride(problem_.value_dim);
  float* queries = queries_;
  int64_t first_sum = 0;
  std::fill_n(has_values_in_fp32_, members_, !uses_matrix_unit() || matrix_->unit().add_values == nullptr);
  for (int member = 0; member < members_; ++member) {
    for (int i = 0; i < cutter.count(); ++i) {
      Panel& panel = panel_of(member, i);
      panel.rows = {tile_.rows.begin + cutter.rows(i).begin, tile_.rows.begin + cutter.rows(i).end};
      panel.keys_of_any = problem_.mask.keys_of_any(request, problem_.queries_of(panel.rows));
      panel.keys_of_all = problem_.mask.keys_of_all(request, problem_.queries_of(panel.rows));

      int rows = cutter.pitch(i);
      if (uses_matrix_unit()) {
        pack_queries(panel, tile_.kv_head + member, queries);
      } else {
        set_queries(panel, i, tile_.kv_head + member, queries);
        rows = std::min(rows, core::round_up(panel.rows.size(), kNarrowPitch));
      }
      panel.sums = {sums_ + first_sum * stride, rows, columns, stride};
      panel.clear_sums();
      panel.set_aside = set_aside_ + first_sum;
      for (int row = 0; row < rows; ++row, ++first_sum) {
        panel.set_aside[row] = {{{}, set_aside_values_ + first_sum * stride},
                                {{}, set_aside_values_ + (capacity_ + first_sum) * stride}};
      }
    }
  }
}

void TileRunner::set_queries(Panel& panel, int index, int kv_head, float*& memory) const {
  const PanelCutter cutter = this->cutter();
  panel.queries = cutter.start(index, memory);
  for (int row = 0; row < panel.rows.size(); ++row) {
    const core::QueryRow own = problem_.query_row(tile_.request, kv_head, panel.rows.begin + row);
    cutter.set_row(panel.queries, row, problem_.q.row(own.token, own.head), problem_.q.type,
                   problem_.scores.of_row(tile_.request.index, kv_head, own.head).scale);
  }
}

/// A row that the unit cannot be trusted with gets NaN for its scale, which sends it to fp64 in the end.
void TileRunner::pack_queries(Panel& panel, int kv_head, float*& memory) {
  const uint8_t* rows[kMaxPitch];
  for (int row = 0; row < panel.rows.size(); ++row) {
    const core::QueryRow own = problem_.query_row(tile_.request, kv_head, panel.rows.begin + row);
    rows[row] = problem_.q.row(own.token, own.head);
    panel.scales[row] = problem_.scores.of_row(tile_.request.index, kv_head, own.head).scale;
  }
  std::fill(panel.scales + panel.rows.size(), std::end(panel.scales), 0.0F);
  uint32_t outliers = 0;
  panel.queries =
      matrix_->pack_queries(rows, panel.rows.size(), problem_.q.type, kTrustedQueries, memory, outliers);
  const bool trusts_scale =
      kTrustedScales.contains(problem_.scores.plain_scale(tile_.request.index, kv_head));
  for (int row = 0; row < panel.rows.size(); ++row) {
    if (!trusts_scale || (outliers >> row & 1) != 0) panel.scales[row] = core::not_a_number();
  }
}

void TileRunner::gather(Range& keys, KeyBlock& block) const {
  const core::Request& request = tile_.request;
  const int limit = blocking_.block_keys(tile_.rows.size());
  block.count = 0;
  while (block.count == 0 && !keys.empty()) {
    // A block comes from one cache.
    block.is_extra = problem_.is_extra(request, keys.begin);
    Range own = problem_.is_sparse && !block.is_extra ? keys.intersect({0, request.extra_begin}) : keys;
    block.gather(own, limit, problem_.is_sparse, [&](int key) { return problem_.place(request, key); });
    keys.begin = own.begin;
  }
}

void TileRunner::prefetch_keys(const KeyBlock& block) {
  const Range heads{tile_.kv_head, tile_.kv_head + members_};
  block.prefetch(cache_of(block), heads, *prefetcher_);
  if (!problem_.is_latent) block.prefetch(problem_.v, heads, *prefetcher_);
}

void TileRunner::prefetch_rows(const core::TokenRows& rows, int width, const core::Tile& tile) {
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const core::QueryRow own = problem_.query_row(tile.request, tile.kv_head, row);
    prefetcher_->add(rows.row(own.token, own.head), int64_t{width} * core::element_bytes(rows.type));
  }
}

/// Returns the values if they are to be multiplied in fp32.
BlockRows TileRunner::pack_block(const KeyBlock& block, int member) {
  const int kv_head = tile_.kv_head + member;
  const core::KvCache& keys = cache_of(block);
  if (has_values_in_fp32_[member]) {
    matrix_->read_keys(keys, block, kv_head, *prefetcher_);
  } else if (matrix_->read_keys_and_values(keys, problem_.is_latent ? nullptr : &problem_.v, block, kv_head,
                                           *prefetcher_)) {
    return {};
  }
  has_values_in_fp32_[member] = true;
  BlockReader& reader = problem_.is_latent ? keys_ : values_;
  reader.open(problem_.is_latent ? keys : problem_.v, block, true);
  return reader.read(kv_head, problem_.q.type);
}

void TileRunner::attend(const KeyBlock& block, int member) {
  const int kv_head = tile_.kv_head + member;
  const bool uses_unit = uses_matrix_unit();
  BlockRows key_rows{};
  BlockRows value_rows{};
  if (uses_unit) {
    value_rows = pack_block(block, member);
  } else {
    key_rows = keys_.read(kv_head, problem_.q.type);
    value_rows = problem_.is_latent ? key_rows : values_.read(kv_head, problem_.q.type);
  }

  const int panels = cutter().count();
  for (int i = 0; i < panels; ++i) {
    Panel& panel = panels_[member * panels + i];
    const Range keys = block.keys().intersect(panel.keys_of_any);
    if (keys.empty()) continue;
    const Range part = block.part(keys);
    const int pitch = panel.queries.pitch;

    float* scores = scores_;
    if (uses_unit) {
      scores = matrix_->dot_products(panel.queries, part, scores_, *prefetcher_);
      routines_.scale_scores(scores, keys.size(), pitch, panel.scales);
    } else {
      routines_.dot_products(panel.queries, key_rows.part(part), scores, *prefetcher_);
    }
    weigh(panel, kv_head, keys, scores);
    if (has_values_in_fp32_[member]) {
      routines_.add_values(scores, pitch, value_rows.part(part), panel.softmax.rescale, panel.sums,
                           *prefetcher_);
    } else {
      matrix_->add_values(scores, pitch, part, panel.softmax.rescale, panel.sums, *prefetcher_);
    }
  }
}

/// Turns scaled dot products into weights.
void TileRunner::weigh(Panel& panel, int kv_head, Range keys, float* scores) const {
  if (problem_.scores.softcap != 0 || problem_.scores.alibi_slopes.is_tensor()) {
    modify_scores(panel, kv_head, keys, scores);
  }
  if (keys.intersect(panel.keys_of_all).size() < keys.size()) {
    if (problem_.mask.has_matrix()) apply_matrix(panel, kv_head, keys, scores);
    mask_scores(panel, keys, scores);
  }
  routines_.update_softmax(scores, keys.size(), panel.queries.pitch, panel.softmax);
  if (problem_.dropout.enabled()) drop_weights(panel, kv_head, keys, scores);
}

void TileRunner::modify_scores(const Panel& panel, int kv_head, Range keys, float* scores) const {
  const core::Request& request = tile_.request;
  const int pitch = panel.queries.pitch;
  PanelLanes slopes = {};
  PanelLanes distances = {};
  float cap = 0;
  for (int row = 0; row < panel.rows.size(); ++row) {
    const core::QueryRow own = problem_.query_row(request, kv_head, panel.rows.begin + row);
    const core::RowScores modifier = problem_.scores.of_row(request.index, kv_head, own.head);
    cap = modifier.cap;
    int64_t distance = core::AttentionProblem::alibi_origin(request, own.query) - keys.begin;
    for (int lane = row; lane < std::max(pitch, routines_.lanes); lane += pitch, --distance) {
      slopes[lane] = modifier.slope;
      distances[lane] = static_cast<float>(distance);
    }
  }
  routines_.modify_scores(scores, keys.size(), pitch, cap, slopes, distances);
}

void TileRunner::apply_matrix(const Panel& panel, int kv_head, Range keys, float* scores) const {
  const Range covered = keys.intersect({problem_.mask.before_matrix(tile_.request).end, core::kMaxInt});
  const int pitch = panel.queries.pitch;
  float biases[kMaxBlockKeys];
  const uint8_t* loaded = nullptr;  // A query's heads often share a row.
  for (int row = 0; row < panel.rows.size() && !covered.empty(); ++row) {
    const core::QueryRow own = problem_.query_row(tile_.request, kv_head, panel.rows.begin + row);
    const core::MatrixRow matrix = problem_.mask.matrix_row(tile_.request, own.query, own.head);
    if (std::exchange(loaded, matrix.of_key_zero) != matrix.of_key_zero) load_biases(matrix, covered, biases);
    float* score = scores + int64_t{covered.begin - keys.begin} * pitch + row;
    for (int i = 0; i < covered.size(); ++i, score += pitch) {
      const float biased = std::max(*score + biases[i] * core::kLog2E, kLeastScore);
      *score = biases[i] == -core::kInfinity ? biases[i] : biased;
    }
  }
}

/// A panel spans few queries, so each row has few keys to hide.
void TileRunner::mask_scores(const Panel& panel, Range keys, float* scores) const {
  for (int row = 0; row < panel.rows.size(); ++row) {
    const Range seen = keys_of(panel.rows.begin + row);
    for (const Range hidden : {keys.intersect({0, seen.begin}), keys.intersect({seen.end, core::kMaxInt})}) {
      for (int key = hidden.begin; key < hidden.end; ++key) {
        scores[(key - keys.begin) * panel.queries.pitch + row] = -core::kInfinity;
      }
    }
  }
}

void TileRunner::drop_weights(const Panel& panel, int kv_head, Range keys, float* weights) const {
  for (int row = 0; row < panel.rows.size(); ++row) {
    const core::QueryRow own = problem_.query_row(tile_.request, kv_head, panel.rows.begin + row);
    uint32_t kept = 0;
    for (int key = keys.begin; key < keys.end; ++key) {
      if (key == keys.begin || key % 4 == 0) {
        kept = problem_.dropout.kept_quad(tile_.request.index, own.head, own.query, key / 4);
      }
      weights[(key - keys.begin) * panel.queries.pitch + row] *= static_cast<float>(kept >> (key % 4) & 1);
    }
  }
}

RowSum TileRunner::running_sum(const Panel& panel, int row) const {
  const int pitch = panel.queries.pitch;
  core::SoftmaxState state{.max = panel.softmax.max[row], .sum = 0, .peak = panel.softmax.max[row]};
  for (int lane = row; lane < std::max(pitch, routines_.lanes); lane += pitch) {
    state.sum += panel.softmax.sum[lane];
  }
  return {state, panel.sums.data + int64_t{row} * panel.sums.stride};
}

void TileRunner::set_sums_aside(int index) {
  for (int i = 0; i < members_ * cutter().count(); ++i) {
    Panel& panel = panels_[i];
    for (int row = 0; row < panel.rows.size(); ++row) {
      panel.set_aside[row].add(running_sum(panel, row), index, core::kMaxInt, problem_.value_dim);
    }
    panel.clear_sums();
  }
}

void TileRunner::finish(const Panel& panel, int member, bool has_keys) const {
  for (int row = 0; row < panel.rows.size(); ++row) {
    RowSum sum = running_sum(panel, row);
    sum.add(panel.set_aside[row].recent, problem_.value_dim);
    sum.add(panel.set_aside[row].total, problem_.value_dim);
    // Even the best score has overflowed to -inf.
    if (sum.state.sum == 0 && has_keys) {
      const Range unbiased = tile_.keys.intersect(problem_.mask.before_matrix(tile_.request));
      if (!keys_of(panel.rows.begin + row).intersect(unbiased).empty()) sum.state.sum = core::not_a_number();
    }
    if (partial_rows_[member] == core::kWhole) {
      sum.finish(problem_, tile_.request, tile_.kv_head + member, panel.rows.begin + row, *interruption_);
    } else {
      const int partial_row = partial_rows_[member] + (panel.rows.begin - tile_.rows.begin) + row;
      partials_.states[partial_row] = sum.state;
      std::copy_n(sum.values, problem_.value_dim, partials_.row(partial_row));
    }
  }
}

}  // namespace foveal::cpu
