#pragma once

#include "core/attention_problem.h"
#include "core/split_rule.h"

namespace foveal::core {

/// The pieces that a request's keys have before any balancing.
class FixedPieces {
 public:
  FOVEAL_HD FixedPieces(const AttentionProblem& problem, const SplitRule& rule, const Request& request)
      : keys_(problem.mask.window.keys_of(request)),
        rule_(rule),
        cuts_(rule.even_cuts(keys_, request.queries)) {
    if (rule.splitting == Splitting::kByCount) cuts_.count = clamp_to_int(blocks(), 1, rule.value);
  }

  FOVEAL_HD int blocks() const { return ceil_div(keys_.size(), rule_.key_block); }
  FOVEAL_HD int count() const { return cuts_.count; }
  FOVEAL_HD Range keys(int piece) const { return {start(piece), start(piece + 1)}; }

  /// Leaves the request in one item.
  FOVEAL_HD void join() { cuts_.count = 1; }

 private:
  FOVEAL_HD int start(int piece) const {
    if (piece == 0) return keys_.begin;
    if (piece == count()) return keys_.end;
    if (rule_.has_even_cuts()) return cuts_.piece(piece).begin;
    return keys_.begin + static_cast<int>(int64_t{blocks()} * piece / count()) * rule_.key_block;
  }

  Range keys_;
  SplitRule rule_;
  EvenCuts cuts_;
};

}  // namespace foveal::core
