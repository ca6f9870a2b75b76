// `write_cache` and `read_cache`.
#include <algorithm>
#include <cstring>

#include "core/quantize.h"
#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

using core::kOctet;

/// Tokens that are worth a thread.
int tokens_at_once(const core::CacheProblem& problem) {
  constexpr int kElementsAtOnce = 1 << 15;
  return core::ceil_div(kElementsAtOnce, std::max(problem.heads * problem.cache.width, 1));
}

size_t row_bytes(const core::CacheProblem& problem) {
  return static_cast<size_t>(problem.cache.width) *
         static_cast<size_t>(core::element_bytes(problem.rows.type));
}

void write_packed(const core::KvCache& cache, core::Place place, int head, const float* values) {
  const core::PackedLayout layout = core::packed_layout(cache.format);
  uint8_t* const row = cache.row(place, head);
  for (int group = 0; group < layout.codes / layout.group; ++group) {
    const core::Range columns{group * layout.group, (group + 1) * layout.group};
    float largest = 0;
    for (int column = columns.begin; column < columns.end; column += kOctet) {
      largest = std::max(largest, core::largest_magnitude(values + column));
    }
    const core::GroupScale scale = core::choose_scale(layout.scale_type, largest);
    core::store_scale(layout, cache.scales(place, head), group, scale);
    for (int column = columns.begin; column < columns.end; column += kOctet) {
      if (layout.code_bits == 8) {
        const uint64_t codes = core::quantize_to_e4m3(values + column, scale.value);
        std::memcpy(row + column, &codes, sizeof(codes));
      } else {
        const uint32_t codes = core::quantize_to_e2m1(values + column, scale.value);
        std::memcpy(row + column / 2, &codes, sizeof(codes));
      }
    }
  }
  store_row(values + layout.codes, 1, layout.width - layout.codes, DType::kBFloat16,
            row + layout.tail_offset());
}

void write_e4m3(uint8_t* row, int width, float scale, float* values) {
  std::fill(values + width, values + core::round_up(width, kOctet), 0.0F);
  for (int column = 0; column < width; column += kOctet) {
    const uint64_t codes = core::quantize_to_e4m3(values + column, scale);
    std::memcpy(row + column, &codes, static_cast<size_t>(std::min(kOctet, width - column)));
  }
}

void write_row(const core::CacheProblem& problem, core::Place place, int token, int head) {
  const core::KvCache& cache = problem.cache;
  if (problem.copies_bytes()) {
    std::memmove(cache.row(place, head), problem.rows.row(token, head), row_bytes(problem));
    return;
  }
  float values[kMaxRowWidth];
  load_row(problem.rows.row(token, head), problem.rows.type, cache.width, values);
  if (cache.is_packed()) {
    write_packed(cache, place, head, values);
  } else if (cache.is_e4m3()) {
    write_e4m3(cache.row(place, head), cache.width, problem.scale(0, head), values);
  } else {
    store_row(values, 1, cache.width, cache.type, cache.row(place, head));
  }
}

void read_row(const core::CacheProblem& problem, core::Place place, int token, int head) {
  const core::KvCache& cache = problem.cache;
  uint8_t* const target = problem.rows.row(token, head);
  if (!place.exists()) {
    std::memset(target, 0, row_bytes(problem));
  } else if (problem.copies_bytes()) {
    std::memmove(target, cache.row(place, head), row_bytes(problem));
  } else {
    float values[kMaxRowWidth];
    load_cache_row(cache, place, head, DType::kFloat32, values);
    store_row(values, cache.is_e4m3() ? problem.scale(0, head) : 1, cache.width, problem.rows.type, target);
  }
}

}  // namespace

void write_cache(const core::CacheProblem& problem, const core::Target& target) {
  // A slot belongs to one thread, which takes the tokens in order: of a repeated slot's rows, the last stays.
  // Runs of slots go together, since their scales share cache lines.
  constexpr int kRun = 16;
  const int owners = std::min(target.processors, core::ceil_div(problem.tokens, tokens_at_once(problem)));
  parallel_for(target.processors, owners, 1, [&](int64_t owner, int /*thread*/) {
    for (int token = 0; token < problem.tokens; ++token) {
      const core::Place place = problem.place(token);
      if (!place.exists() || core::slot_owner(problem.cache.slot(place) / kRun, owners) != owner) continue;
      for (int head = 0; head < problem.heads; ++head) write_row(problem, place, token, head);
    }
  });
}

void read_cache(const core::CacheProblem& problem, const core::Target& target) {
  parallel_for(target.processors, problem.tokens, tokens_at_once(problem),
               [&](int64_t index, int /*thread*/) {
                 const auto token = static_cast<int>(index);
                 const core::Place place = problem.place(token);
                 for (int head = 0; head < problem.heads; ++head) read_row(problem, place, token, head);
               });
}

}  // namespace foveal::cpu
