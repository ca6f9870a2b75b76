// What a call asks of a kernel. Each kernel declares the features that it takes, so a new one is refused
// until a kernel claims it.
#pragma once

#include <array>
#include <bit>
#include <string_view>

#include "core/attention_problem.h"

namespace foveal::core {

// FEATURE(enumerator, its name for users, whether the problem `p` has it)
#define FOVEAL_FEATURES(FEATURE)                                                       \
  FEATURE(k16BitQueries, "bf16 or fp16 queries", element_bytes(p.q.type) == 2)         \
  FEATURE(kFp32Queries, "fp32 queries", p.q.type == DType::kFloat32)                   \
  FEATURE(kE4m3Queries, "e4m3 queries", p.q.type == DType::kFloat8E4m3)                \
  FEATURE(kSplitQueries, "q_tail", p.is_q_split)                                       \
  FEATURE(kAddedTail, "tail_start", p.adds_tail)                                       \
  FEATURE(kWideCache, "a cache that is not quantised", p.any_cache(&KvCache::is_wide)) \
  FEATURE(kE4m3Cache, "an e4m3 cache", p.any_cache(&KvCache::is_e4m3))                 \
  FEATURE(kSeparateValues, "v", !p.is_latent)                                          \
  FEATURE(kLatent, "latent rows", p.is_latent)                                         \
  FEATURE(kIndices, "indices", p.is_sparse)                                            \
  FEATURE(kExtraCache, "extra_kv", p.has_extra_cache())                                \
  FEATURE(kSharedLists, "lists that tokens share", p.has_shared_lists)                 \
  FEATURE(kPageTable, "page_table", p.batch.page_table.present())                      \
  FEATURE(kRowLookup, "cache_batch_idx", p.needs_row_lookup())                         \
  FEATURE(kWindow, "window", !p.mask.window.is_unbounded())                            \
  FEATURE(kChunks, "chunk", p.mask.bounds.has_chunks)                                  \
  FEATURE(kKeyStarts, "key_starts", p.mask.bounds.starts.present())                    \
  FEATURE(kCausalFlags, "causal_flags", p.mask.bounds.is_causal.present())             \
  FEATURE(kShard, "total_keys", p.mask.bounds.total_keys.present())                    \
  FEATURE(kKeyRanges, "key_ranges", p.mask.key_ranges.present())                       \
  FEATURE(kMaskMatrix, "mask", p.mask.has_matrix())                                    \
  FEATURE(kMaskBiases, "a mask of floats", p.mask.has_biases())                        \
  FEATURE(kSoftcap, "softcap", p.scores.softcap != 0)                                  \
  FEATURE(kAlibi, "alibi_slopes", p.scores.alibi_slopes.is_tensor())                   \
  FEATURE(kScaleUpToZero, "a scale of 0 or less", p.scores.scale <= 0)                 \
  FEATURE(kDropout, "dropout", p.dropout.enabled())                                    \
  FEATURE(kSink, "sink", p.sink.present())                                             \
  FEATURE(kBatchInvariant, "batch_invariant", p.batch_invariant)

enum class Feature : uint8_t {
#define FOVEAL_ENUMERATOR(enumerator, name, test) enumerator,
  FOVEAL_FEATURES(FOVEAL_ENUMERATOR)
#undef FOVEAL_ENUMERATOR
};

inline constexpr auto kFeatureNames = std::to_array<std::string_view>({
#define FOVEAL_NAME(enumerator, name, test) name,
    FOVEAL_FEATURES(FOVEAL_NAME)
#undef FOVEAL_NAME
});

/// A set of features and of packed formats.
class Features {
 public:
  constexpr Features() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Features(Feature feature) : bits_(uint64_t{1} << static_cast<int>(feature)) {}
  constexpr explicit Features(KvFormat format)
      : bits_(format == KvFormat::kPlain ? 0 : uint64_t{1} << kFirstFormat << static_cast<int>(format)) {}

  constexpr bool empty() const { return bits_ == 0; }
  constexpr Features without(Features other) const { return Features(bits_ & ~other.bits_); }
  constexpr Features with(Features other) const { return Features(bits_ | other.bits_); }

  /// For a set that is not empty.
  constexpr std::string_view first_name() const {
    const auto bit = static_cast<size_t>(std::countr_zero(bits_));
    return bit < kFirstFormat ? kFeatureNames[bit] : kFormats[bit - kFirstFormat].name;
  }

 private:
  static constexpr size_t kFirstFormat = kFeatureNames.size();
  static_assert(kFirstFormat + kFormats.size() <= 64);

  constexpr explicit Features(uint64_t bits) : bits_(bits) {}

  uint64_t bits_ = 0;
};

constexpr Features operator|(Features a, Features b) { return a.with(b); }
constexpr Features operator|(Feature a, Feature b) { return Features(a).with(b); }

inline Features features_of(const AttentionProblem& p) {
  Features features(p.k.format);
  if (p.has_extra_cache()) features = features | Features(p.extra.format);
#define FOVEAL_ADD(enumerator, name, test) features = (test) ? features | Feature::enumerator : features;
  FOVEAL_FEATURES(FOVEAL_ADD)
#undef FOVEAL_ADD
  return features;
}

/// The packed formats with rows of so many elements.
constexpr Features formats_between(int least_width, int most_width) {
  Features features;
  for (const FormatRow& row : kFormats) {
    if (least_width <= row.layout.width && row.layout.width <= most_width)
      features = features | Features(row.format);
  }
  return features;
}

// What a kernel gets by using a shared part.
inline constexpr Features kLatentFormats = formats_between(512, 576);
inline constexpr Features kAllFormats = formats_between(1, kMaxInt);
inline constexpr Features kPlannedFeatures =
    Feature::kPageTable | Feature::kWindow | Feature::kSink | Feature::kBatchInvariant;
inline constexpr Features kListFeatures = Feature::kIndices | Feature::kExtraCache;
inline constexpr Features kBoundFeatures =
    Feature::kChunks | Feature::kKeyStarts | Feature::kCausalFlags | Feature::kShard | Feature::kRowLookup;
inline constexpr Features kRowBitFeatures = kBoundFeatures | Feature::kKeyRanges | Feature::kMaskMatrix;
inline constexpr Features kMaskFeatures = kRowBitFeatures | Feature::kMaskBiases;
inline constexpr Features kScoreFeatures =
    Feature::kSoftcap | Feature::kAlibi | Feature::kScaleUpToZero | Feature::kDropout;

}  // namespace foveal::core
