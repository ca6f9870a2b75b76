#include "cpu/top_k.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

using core::Range;

/// A loop of its own, which the compiler turns into vector code.
void rank_scores(const float* scores, int count, uint32_t* ranks) {
  for (int i = 0; i < count; ++i) ranks[i] = core::rank_key(scores[i]);
}

/// The winners are those above `rank`, and the first `ties` that equal it.
struct Cutoff {
  uint32_t rank;
  int ties;
};

/// For `0 < wanted <= count`. Each histogram spans only the ranks that are still in doubt, so a narrow
/// distribution costs no more than a wide one.
Cutoff find_cutoff(const uint32_t* ranks, int count, int wanted) {
  constexpr int kMaxBits = 11;
  constexpr int kFew = 1024;  // So many ranks in doubt are set apart for the next rounds.
  uint32_t low = ranks[0];
  uint32_t high = ranks[0];
  for (int i = 1; i < count; ++i) {
    low = std::min(low, ranks[i]);
    high = std::max(high, ranks[i]);
  }
  uint32_t few[kFew + 1];
  for (uint32_t span = high - low; span > 0;) {
    const int bits = std::clamp(static_cast<int>(std::bit_width<unsigned>(count)), 4, kMaxBits);
    const int shift = std::max(static_cast<int>(std::bit_width(span)) - bits, 0);
    int histogram[1 << kMaxBits];
    uint32_t bucket = span >> shift;
    std::fill_n(histogram, bucket + 1, 0);
    for (int i = 0; i < count; ++i) {
      if (ranks[i] - low <= span) ++histogram[(ranks[i] - low) >> shift];
    }
    while (histogram[bucket] < wanted) wanted -= histogram[bucket--];
    low += bucket << shift;
    span = std::min(span - (bucket << shift), (1U << shift) - 1);
    if (span == 0 || histogram[bucket] > kFew) continue;

    int kept = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t rank = few[kept] = ranks[i];
      kept += static_cast<int>(rank - low <= span);
    }
    ranks = few;
    count = kept;
  }
  return {low, wanted};
}

/// A score that very likely has `count` or a few more at or above it; NaN if a sample can't tell.
float guess_bound(const uint8_t* scores, DType type, Range range, int count) {
  constexpr int kMaxSamples = 1024;
  const int samples = std::min(range.size() / 16, kMaxSamples);
  const double expected = static_cast<double>(samples) * count / range.size();
  const int wanted = static_cast<int>(expected + 3 * std::sqrt(expected)) + 3;
  if (2 * wanted > samples) return core::not_a_number();

  float values[kMaxSamples];
  uint32_t ranks[kMaxSamples];
  for (int i = 0; i < samples; ++i) {
    // The offset within a stride varies, so that periodic scores don't mislead.
    const int64_t position = int64_t{range.size()} * i / samples + i * 7 % 16;
    values[i] = core::load_element(scores, range.begin + position, type);
  }
  rank_scores(values, samples, ranks);
  return core::lowest_score_reaching(find_cutoff(ranks, samples, wanted).rank);
}

int useful_threads(const core::TopKProblem& problem, const core::Target& target) {
  return problem.rows > 1 ? target.processors : 1;
}

}  // namespace

RowSelector::RowSelector(Scratch& scratch, int columns)
    : positions_(scratch.take<int32_t>(columns)), ranks_(scratch.take<uint32_t>(columns)) {}

int RowSelector::collect(const uint8_t* scores, DType type, Range range, float bound) {
  int found = 0;
  while (!range.empty()) {
    float values[kMaxRowWidth];
    const int size = std::min(range.size(), kMaxRowWidth);
    load_row(scores + int64_t{range.begin} * core::element_bytes(type), type, size, values);
    int32_t* const positions = positions_ + found;
    int added = size;
    if (core::is_nan(bound)) {
      std::iota(positions, positions + size, range.begin);
    } else {
      added = routines().find_at_least(values, size, bound, range.begin, positions);
    }
    for (int i = 0; added < size && i < added; ++i) values[i] = values[positions[i] - range.begin];
    rank_scores(values, added, ranks_ + found);
    found += added;
    range.begin += size;
  }
  return found;
}

void RowSelector::select(const uint8_t* scores, DType type, Range range, int count, int32_t* chosen) {
  if (count == 0) return;
  if (range.size() <= count) {
    std::iota(chosen, chosen + range.size(), range.begin);
    std::fill(chosen + range.size(), chosen + count, -1);
    return;
  }
  int candidates = collect(scores, type, range, guess_bound(scores, type, range, count));
  if (candidates < count) candidates = collect(scores, type, range, core::not_a_number());

  auto [rank, ties] = find_cutoff(ranks_, candidates, count);
  for (int i = 0, taken = 0; taken < count; ++i) {
    // Without branches: winners and losers are mixed at random.
    const int takes_tie = static_cast<int>(ranks_[i] == rank) & static_cast<int>(ties > 0);
    chosen[taken] = positions_[i];
    taken += static_cast<int>(ranks_[i] > rank) + takes_tie;
    ties -= takes_tie;
  }
}

size_t top_k_scratch_bytes(const core::TopKProblem& problem, const core::Target& target) {
  return scratch_bytes_of<RowSelector>(problem.columns) *
         static_cast<size_t>(useful_threads(problem, target));
}

void top_k(const core::TopKProblem& problem, void* scratch, const core::Target& target) {
  constexpr int kScoresWorthAThread = 1 << 14;
  const size_t share = scratch_bytes_of<RowSelector>(problem.columns);
  const core::Selection& selection = problem.selection;
  const int grain = kScoresWorthAThread / std::max(problem.columns, 1);
  parallel_for(useful_threads(problem, target), problem.rows, grain, [&](int64_t index, int thread) {
    const auto row = static_cast<int>(index);
    Scratch own(scratch, share * static_cast<size_t>(thread));
    RowSelector(own, problem.columns)
        .select(problem.scores.row(row, 0), problem.scores.type, {0, problem.length(row)}, selection.count,
                selection.data + row * selection.row_stride);
  });
}

}  // namespace foveal::cpu
