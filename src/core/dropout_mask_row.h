// One row of `dropout_mask`, written a Philox block at a time.
#pragma once

#include "core/utility_problems.h"

namespace foveal::core {

class DropoutMaskRow {
 public:
  FOVEAL_HD static int64_t count(const DropoutMaskProblem& problem) {
    return int64_t{problem.requests.size()} * problem.heads.size() * problem.queries.size();
  }

  /// The blocks of four keys that a row touches.
  FOVEAL_HD static Range quads(const DropoutMaskProblem& problem) {
    return {problem.keys.begin / 4, ceil_div(problem.keys.end, 4)};
  }

  FOVEAL_HD DropoutMaskRow(const DropoutMaskProblem& problem, int64_t row)
      : problem_(problem), bytes_(problem.mask + row * problem.keys.size()) {
    const int64_t plane = row / problem.queries.size();
    request_ = problem.requests.begin + static_cast<int>(plane / problem.heads.size());
    head_ = problem.heads.begin + static_cast<int>(plane % problem.heads.size());
    query_ = problem.queries.begin + static_cast<int>(row % problem.queries.size());
  }

  FOVEAL_HD void write(int quad) const {
    const uint32_t kept = problem_.dropout.kept_quad(request_, head_, query_, quad);
    for (int i = 0; i < 4; ++i) {
      const int key = 4 * quad + i;
      if (problem_.keys.contains(key))
        bytes_[key - problem_.keys.begin] = static_cast<uint8_t>(kept >> i & 1);
    }
  }

 private:
  const DropoutMaskProblem& problem_;
  uint8_t* bytes_;
  int request_;
  int head_;
  int query_;
};

}  // namespace foveal::core
