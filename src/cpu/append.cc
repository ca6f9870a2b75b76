// Contents are always checked here, so no request is spoilt.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/parallel_for.h"
#include "cpu/rows.h"

namespace foveal::cpu {
namespace {

void move_token(const core::AppendProblem& problem, int part, int token) {
  const core::AppendedRows& rows = problem.parts[part];
  const core::Rotary& rotary = problem.rotary;
  const core::TokenMove move = problem.move_of(part, token, problem.appending(problem.owner(part, token)));
  if (move.to == nullptr) return;
  const int pairs = move.position >= 0 ? rows.pairs : 0;
  float cos[kMaxRowWidth / 2];
  float sin[kMaxRowWidth / 2];
  if (pairs > 0) {
    load_row(rotary.cos.row(move.position, 0), rotary.cos.type, pairs, cos);
    load_row(rotary.sin.row(move.position, 0), rotary.sin.type, pairs, sin);
  }

  for (int head = 0; head < rows.heads; ++head) {
    uint8_t* const to = move.to + head * move.head_stride;
    if (pairs == 0 && move.type == rows.from.type) {
      std::memcpy(to, rows.from.row(token, head),
                  static_cast<size_t>(rows.width) * core::element_bytes(move.type));
      continue;
    }
    float values[kMaxRowWidth];
    load_row(rows.from.row(token, head), rows.from.type, rows.width, values);
    if (rotary.is_interleaved) {
      for (int64_t i = 0; i < pairs; ++i)
        core::Rotary::turn(values[2 * i], values[2 * i + 1], cos[i], sin[i]);
    } else {
      for (int i = 0; i < pairs; ++i) core::Rotary::turn(values[i], values[pairs + i], cos[i], sin[i]);
    }
    if (move.type == DType::kFloat8E4m3) {
      routines().store_e4m3_row(values, 1, rows.width, to);
    } else {
      store_cache_row(values, 1, rows.width, move.type, false, to);
    }
  }
}

}  // namespace

void append(const core::AppendProblem& problem, const core::Target& target) {
  constexpr int kElementsAtOnce = 1 << 15;
  for (int request = 0; request < problem.batch.requests; ++request)
    problem.store_request(request, problem.appending(request));
  for (int part = 0; part < core::AppendProblem::kParts; ++part) {
    const core::AppendedRows& rows = problem.parts[part];
    if (rows.tokens == 0) continue;
    parallel_for(target.processors, rows.tokens, core::ceil_div(kElementsAtOnce, rows.heads * rows.width),
                 [&](int64_t token, int /*thread*/) { move_token(problem, part, static_cast<int>(token)); });
  }
}

}  // namespace foveal::cpu
