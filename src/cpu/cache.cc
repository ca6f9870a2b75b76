// `write_cache` and `read_cache`.
#include <algorithm>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

/// Tokens that are worth a thread.
int tokens_at_once(const core::CacheProblem& problem) {
  constexpr int kElementsAtOnce = 1 << 15;
  return core::ceil_div(kElementsAtOnce, std::max(problem.heads * problem.cache.width, 1));
}

size_t row_bytes(const core::CacheProblem& problem) {
  return static_cast<size_t>(problem.cache.width) *
         static_cast<size_t>(core::element_bytes(problem.rows.type));
}

void write_row(const core::CacheProblem& problem, core::Place place, int token, int head) {
  const core::KvCache& cache = problem.cache;
  if (problem.copies_bytes()) {
    std::memmove(cache.row(place, head), problem.rows.row(token, head), row_bytes(problem));
    return;
  }
  float values[kMaxRowWidth];
  load_row(problem.rows.row(token, head), problem.rows.type, cache.width, values);
  if (cache.is_packed() || cache.is_e4m3()) {
    store_quantised_row(values, cache, place, head, problem.scale(0, head));
  } else {
    store_cache_row(values, 1, cache.width, cache.type, false, cache.row(place, head));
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
    store_cache_row(values, cache.is_e4m3() ? problem.scale(0, head) : 1, cache.width, problem.rows.type,
                    cache.is_packed() || cache.is_e4m3(), target);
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
