// One thread's share of the indexer's scores. A query's heads are the rows of attention's panels, and a band
// of a few queries shares each block of keys.
#pragma once

#include <optional>

#include "core/selection_problem.h"
#include "cpu/interruption.h"
#include "cpu/matrix_block.h"
#include "cpu/panels.h"

namespace foveal::cpu {

inline constexpr int kMaxBandQueries = 32;
/// Keys below which one more thread isn't worth it. Whole blocks of every size.
inline constexpr int kLeastPiece = 384;

/// How many queries share a block of keys.
int band_queries(const core::IndexProblem& problem);

core::Request request_of_token(const core::Batch& batch, int token);

/// A score comes from the matrix unit unless its own query or key has a tiny element, so its bits depend on
/// nothing else.
class BandScorer {
 public:
  BandScorer(Scratch& scratch, const core::IndexProblem& problem);

  /// Writes one of `pieces` parts of the scores that `tokens` see.
  void run(const core::ScoreJob& job, core::Range tokens, int piece, int pieces, Interruption& interruption);

 private:
  struct Query {
    int token;
    core::Range keys;
    float* scores;
    bool suits_matrix_unit;
    std::optional<bool> holds_nan{};  ///< Unknown until a score isn't finite.
  };

  /// The band's queries in one form.
  struct Panels {
    Panels(Scratch& scratch, const core::IndexProblem& problem, bool for_matrix_unit);
    QueryPanel& of(int query, int index) const { return list[query * cutter.count() + index]; }

    PanelCutter cutter;
    float* memory;
    QueryPanel* list;
  };

  core::Range choose_queries(const core::ScoreJob& job, const core::Request& request, core::Range tokens);
  void load_weights();
  void set_queries();
  void pack_queries();
  void score(const core::Request& request, core::Range keys, Interruption& interruption);
  void score_block(const KeyBlock& block);
  float careful_score(Query& query, core::Place place) const;
  template <class Product>
  void add_heads(const Panels& panels, int query, int keys, float* totals, const Product& product) const;

  const core::IndexProblem& problem_;
  const Routines& routines_ = routines();
  std::optional<MatrixBlock> matrix_;
  int block_keys_;
  Panels in_fp32_;
  Panels packed_;
  int weight_stride_;
  float* weights_;
  float* scores_;
  Prefetcher* prefetcher_;
  BlockReader reader_;
  int query_count_ = 0;
  bool has_queries_in_fp32_ = false;
  Query band_[kMaxBandQueries];
};

}  // namespace foveal::cpu
