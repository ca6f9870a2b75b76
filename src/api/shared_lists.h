// A sparse call whose neighbouring tokens may share their rows. core/list_sharing.h has the idea.
#pragma once

#include <array>
#include <optional>

#include "api/route.h"
#include "core/list_sharing.h"

namespace foveal::api {

/// Which tokens share follows from the lists, which differ from layer to layer. So it plans at every call.
class SharedLists {
 public:
  /// None unless the shapes promise a gain that is worth looking for.
  static std::optional<SharedLists> of(const core::AttentionProblem& problem,
                                       const core::PlanOptions& options, const core::Target& target);

  size_t workspace_bytes() const { return bytes_; }
  /// Attends for the tokens that share, and writes the `token_counts` of the others, a byte for each token.
  void run(const core::AttentionProblem& problem, uint8_t* token_counts, uint8_t* workspace,
           const core::Target& target) const;

 private:
  size_t reserve(size_t bytes);
  core::ListSharing placed_in(uint8_t* workspace) const;

  core::ListSharing sharing_;
  Route route_;
  // Offsets in the workspace.
  std::array<size_t, 2> entries_{};
  std::array<size_t, 2> lengths_{};
  size_t shared_tokens_ = 0;
  size_t plan_ = 0;
  size_t of_route_ = 0;
  size_t bytes_ = 0;
};

}  // namespace foveal::api
