// One thread's attention: takes tiles, and leaves their results or partial results.
#pragma once

#include <optional>

#include "core/attention_problem.h"
#include "core/plan.h"
#include "cpu/blocking.h"
#include "cpu/interruption.h"
#include "cpu/key_blocks.h"
#include "cpu/matrix_block.h"
#include "cpu/panels.h"
#include "cpu/row_sum.h"
#include "cpu/scratch.h"

namespace foveal::cpu {

/// Tiles that differ only in their KV head run together, block by block. A token's heads lie side by side in
/// most caches, so that reads memory in order; and they share the search for each key.
class TileRunner {
 public:
  TileRunner(Scratch& scratch, const core::AttentionProblem& problem, const core::Partials& partials,
             Interruption* interruption);

  /// May run the tiles that were added earlier.
  void add(const core::Tile& tile);
  /// Runs the tiles that are waiting. The queries of a `following` one are fetched meanwhile.
  void flush(const core::Tile* following = nullptr);

 private:
  static constexpr int kMaxPanels = 64;
  static constexpr int kMaxHeads = 16;

  struct Panel {
    QueryPanel queries;
    PanelLanes scales;  ///< Of a matrix unit's scores. Queries in fp32 include theirs.
    PanelSums sums;
    PanelSoftmax softmax;
    PieceSums* set_aside;  ///< For each row, what earlier blocks came to.
    core::Range rows;
    core::Range keys_of_any;
    core::Range keys_of_all;  ///< By the window and the ranges, and before the matrix.

    void clear_sums();
  };

  bool can_join(const core::Tile& tile) const;
  Panel& panel_of(int member, int index) const { return panels_[member * cutter().count() + index]; }
  bool uses_matrix_unit() const { return blocking_.uses_unit(tile_.rows.size()); }
  PanelCutter cutter() const { return {tile_.rows.size(), problem_.key_dim, uses_matrix_unit()}; }
  const core::KvCache& cache_of(const KeyBlock& block) const {
    return block.is_extra ? problem_.extra : problem_.k;
  }
  core::Range keys_of(int row) const {
    return problem_.mask.keys_of(tile_.request, problem_.group.quotient(row));
  }

  void start_panels();
  void set_queries(Panel& panel, int index, int kv_head, float*& memory) const;
  void pack_queries(Panel& panel, int kv_head, float*& memory);
  void gather(core::Range& keys, KeyBlock& block) const;
  void prefetch_keys(const KeyBlock& block);
  void prefetch_rows(const core::TokenRows& rows, int width, const core::Tile& tile);
  void attend(const KeyBlock& block, int member);
  BlockRows pack_block(const KeyBlock& block, int member);
  void weigh(Panel& panel, int kv_head, core::Range keys, float* scores) const;
  void modify_scores(const Panel& panel, int kv_head, core::Range keys, float* scores) const;
  void apply_matrix(const Panel& panel, int kv_head, core::Range keys, float* scores) const;
  void mask_scores(const Panel& panel, core::Range keys, float* scores) const;
  void drop_weights(const Panel& panel, int kv_head, core::Range keys, float* weights) const;
  RowSum running_sum(const Panel& panel, int row) const;
  void set_sums_aside(int index);
  void finish(const Panel& panel, int member, bool has_keys) const;

  const core::AttentionProblem& problem_;
  const core::Partials& partials_;
  Interruption* interruption_;
  const Routines& routines_ = routines();
  Blocking blocking_;
  int capacity_;  ///< In rows, with their padding.
  std::optional<MatrixBlock> matrix_;
  float* queries_;
  float* sums_;
  PieceSums* set_aside_;
  float* set_aside_values_;
  float* scores_;
  Panel* panels_;
  Prefetcher* prefetcher_;
  BlockReader keys_;
  BlockReader values_;

  core::Tile tile_{};  ///< The first of those that are waiting.
  int members_ = 0;    ///< Member i is the KV head `tile_.kv_head + i`.
  int partial_rows_[kMaxHeads];
  bool has_values_in_fp32_[kMaxHeads];  ///< For good, once it is set: the unit would flush tiny sums too.
};

}  // namespace foveal::cpu
