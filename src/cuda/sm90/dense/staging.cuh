// The loaders are slow at e4m3 rows, which they expand, and at pages too small for the copy engine. Where
// many tiles read such keys, a kernel of its own first copies them to the workspace, as plain 16-bit rows.
#pragma once

#include "core/kernel.h"

namespace foveal::cuda::sm90::dense {

/// Whether its pages, if it has any, are whole groups of the 8 rows that a swizzle spans.
inline bool has_boxes(const core::AttentionProblem& problem) {
  return !problem.batch.page_table.present() || problem.k.page_size.value() % 8 == 0;
}

/// What has been staged of one request. It reaches a block past the request's own keys, with zeros.
struct StagedKeys {
  core::Range keys;
  int origin = 0;  ///< The row that key 0 has, or would have.
};

class Staging {
 public:
  explicit Staging(const core::AttentionProblem& problem);

  /// 0 if the shapes show that no request is worth it.
  size_t scratch_bytes() const;

  /// For `scratch_bytes() > 0`. Its caches have one page.
  struct Result {
    core::KvCache caches[2];  ///< Of keys and of values.
    StagedKeys* requests;
  };
  Result run(void* scratch, const core::Target& target) const;

 private:
  int64_t bytes_of(const core::KvCache& cache) const;

  const core::AttentionProblem& problem_;
  int capacity_ = 0;  ///< In keys.
};

}  // namespace foveal::cuda::sm90::dense
