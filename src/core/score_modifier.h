// From a dot product to a base-2 score: scale, soft cap, ALiBi.
#pragma once

#include <cmath>

#include "core/arrays.h"
#include "core/portable.h"
#include "core/softmax.h"

namespace foveal::core {

/// The modifier of one query row.
struct RowScores {
  float scale;  ///< Without a cap this includes log2(e); with one, 1 / softcap.
  float cap;    ///< softcap * log2(e), or 0.
  float slope;  ///< Times log2(e).

  FOVEAL_HD float capped(float dot) const { return cap * tanhf(dot * scale); }
  /// `distance` is the query's position minus the key's.
  FOVEAL_HD float biased(float score, float distance) const { return score - slope * fabsf(distance); }

  FOVEAL_HD float operator()(float dot, float distance) const {
    return biased(cap != 0 ? capped(dot) : dot * scale, distance);
  }
};

struct ScoreModifier {
  float scale = 1;
  float softcap = 0;  ///< 0 is none.
  HeadValues alibi_slopes{0};
  HeadValues q_scale{1};  ///< For each KV head, like the next; positive.
  HeadValues k_scale{1};

  /// Whether a score is the dot product times a positive number, so that maxima can be taken before scaling.
  FOVEAL_HD bool is_plain() const { return scale > 0 && softcap == 0 && !alibi_slopes.is_tensor(); }

  FOVEAL_HD float natural_scale(int request, int kv_head) const {
    return scale * q_scale(request, kv_head) * k_scale(request, kv_head);
  }

  FOVEAL_HD float plain_scale(int request, int kv_head) const {
    return natural_scale(request, kv_head) * kLog2E;
  }

  /// What a KV head's rows share: all but the slope.
  FOVEAL_HD RowScores of_kv_head(int request, int kv_head) const {
    const float factor = natural_scale(request, kv_head);
    return {softcap != 0 ? factor / softcap : factor * kLog2E, softcap * kLog2E, 0};
  }

  FOVEAL_HD float slope(int request, int head) const { return alibi_slopes(request, head) * kLog2E; }

  FOVEAL_HD RowScores of_row(int request, int kv_head, int head) const {
    RowScores scores = of_kv_head(request, kv_head);
    scores.slope = slope(request, head);
    return scores;
  }
};

}  // namespace foveal::core
