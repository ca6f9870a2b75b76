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

  /// `distance` is the query's position minus the key's.
  FOVEAL_HD float operator()(float dot, float distance) const {
    const float score = cap != 0 ? cap * tanhf(dot * scale) : dot * scale;
    return score - slope * fabsf(distance);
  }
};

struct ScoreModifier {
  float scale = 1;
  float softcap = 0;  ///< 0 is none.
  HeadValues alibi_slopes{0};
  HeadValues k_scale{1};  ///< For each KV head; positive.

  /// Whether a score is the dot product times a positive number, so that maxima can be taken before scaling.
  FOVEAL_HD bool is_plain() const { return scale > 0 && softcap == 0 && !alibi_slopes.is_tensor(); }

  FOVEAL_HD float plain_scale(int request, int kv_head) const {
    return scale * k_scale(request, kv_head) * kLog2E;
  }

  FOVEAL_HD RowScores of_row(int request, int kv_head, int head) const {
    const float factor =
        softcap != 0 ? scale * k_scale(request, kv_head) / softcap : plain_scale(request, kv_head);
    return {factor, softcap * kLog2E, alibi_slopes(request, head) * kLog2E};
  }
};

}  // namespace foveal::core
