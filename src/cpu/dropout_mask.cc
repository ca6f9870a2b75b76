#include "core/dropout_mask_row.h"
#include "cpu/backend.h"
#include "cpu/parallel_for.h"

namespace foveal::cpu {

void dropout_mask(const core::DropoutMaskProblem& problem, const core::Target& target) {
  constexpr int kQuadsAtOnce = 4096;
  const core::Range quads = core::DropoutMaskRow::quads(problem);
  if (problem.keys.empty()) return;
  parallel_for(target.processors, core::DropoutMaskRow::count(problem),
               core::ceil_div(kQuadsAtOnce, quads.size()), [&](int64_t index, int /*thread*/) {
                 const core::DropoutMaskRow row(problem, index);
                 for (int quad = quads.begin; quad < quads.end; ++quad) row.write(quad);
               });
}

}  // namespace foveal::cpu
