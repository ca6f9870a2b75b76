// Which of a few-rows kernel's variants takes a call.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "cuda/sm90/few_rows_pipeline.cuh"

namespace foveal::cuda::sm90::few_rows {

inline constexpr int kNarrowRows = 16;
inline constexpr int kWideRows = 32;

inline constexpr Sizes k64{64, 64, false};
inline constexpr Sizes k128{128, 128, false};
inline constexpr Sizes k192{192, 128, false};
inline constexpr Sizes k256{256, 256, false};
inline constexpr Sizes k512{512, 512, true};
inline constexpr Sizes k576{576, 512, true};

inline constexpr core::Features kFeatures =
    core::Feature::k16BitQueries | core::Feature::kE4m3Queries | core::Feature::kWideCache |
    core::Feature::kE4m3Cache | core::kPlannedFeatures | core::Feature::kSeparateValues |
    core::Feature::kLatent | core::kLatentFormats | core::Feature::kSplitQueries | core::Feature::kAddedTail |
    core::kListFeatures | core::kScoreFeatures | core::kMaskFeatures;

/// Beside the codes that it widens, a scorer has no registers for wide tiles.
constexpr int most_rows(const Variant& variant) {
  return variant.ring_type == DType::kFloat8E4m3 ? kNarrowRows : kWideRows;
}

/// Few rows only wait for memory, which these kernels read faster than the FP8 ones do.
inline const char* query_refusal(const core::AttentionProblem& problem) {
  if (problem.q.type != DType::kFloat8E4m3) return nullptr;
  if (problem.is_latent || !problem.k.is_e4m3())
    return "takes e4m3 queries only over separate e4m3 keys and values";
  if (problem.usual_rows > kNarrowRows || problem.batch_invariant)
    return "takes e4m3 queries only for up to 16 rows a KV head, and without batch_invariant";
  return nullptr;
}

inline bool takes(const Variant& variant, const core::AttentionProblem& problem) {
  const Sizes& sizes = variant.sizes;
  const bool holds_keys =
      sizes.is_latent ? problem.key_dim == sizes.key_dim : problem.key_dim <= sizes.key_dim;
  if (sizes.is_latent != problem.is_latent || !holds_keys || problem.value_dim > sizes.value_dim)
    return false;
  if (problem.dropout.enabled() && !variant.takes_dropout()) return false;
  if (problem.adds_tail && !variant.may_add_tail()) return false;
  const bool is_usual = problem.scores.is_plain() && problem.value_dim == sizes.value_dim;
  if (!core::includes(variant.masking, problem.masking()) || (variant.is_usual() && !is_usual)) return false;

  const tile::Encoding encoding = tile::encoding_of(problem.k);
  const bool has_one_encoding = !problem.has_extra_cache() || tile::encoding_of(problem.extra) == encoding;
  if (variant.ring_type == DType::kFloat8E4m3) {
    // Latent rows are better expanded once than widened for two tiles.
    return has_one_encoding && encoding == tile::Encoding::kE4m3 &&
           (!sizes.is_latent || problem.usual_rows <= kNarrowRows);
  }
  if (variant.ring_type != problem.q.type) return false;
  switch (variant.repertoire) {
    case tile::Repertoire::k16Bit:
      return has_one_encoding && encoding == tile::Encoding::k16Bit;
    case tile::Repertoire::kUsualFormat:
      return has_one_encoding && encoding == tile::usual_encoding(sizes.key_dim);
    case tile::Repertoire::kAll:
      return true;
  }
  return false;
}

/// The first that takes the call, or null.
inline const Variant* find_variant(std::span<const Variant> variants, const core::AttentionProblem& problem) {
  const auto found =
      std::ranges::find_if(variants, [&](const Variant& each) { return takes(each, problem); });
  return found != variants.end() ? &*found : nullptr;
}

/// Calls `visit.template operator()<Shape>()` for that variant.
template <const auto& kVariants, bool kOneTile, class Visitor>
void visit_shape(const core::AttentionProblem& problem, int rows, const Visitor& visit) {
  const Variant* const chosen = find_variant(kVariants, problem);
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    const auto visit_if_chosen = [&]<size_t kIndex>() {
      if (chosen != &kVariants[kIndex]) return;
      if (rows <= kNarrowRows) {
        visit.template operator()<Shape<kVariants[kIndex], kNarrowRows, kOneTile>>();
      } else {
        visit.template operator()<Shape<kVariants[kIndex], most_rows(kVariants[kIndex]), kOneTile>>();
      }
    };
    (visit_if_chosen.template operator()<kIndices>(), ...);
  }
  (std::make_index_sequence<std::size(kVariants)>{});
}

}  // namespace foveal::cuda::sm90::few_rows
