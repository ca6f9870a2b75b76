// The indexer's loading warpgroup. Each warp fills 32 rows of every block of keys.
#pragma once

#include "cuda/common/index_ring.cuh"

namespace foveal::cuda::indexer {

enum class Loading : uint8_t {
  kRuns,    ///< A warp's 32 keys lie in one page.
  kChunks,  ///< Each key is looked up.
  kWords,   ///< The same, for rows that are not aligned to 16 bytes.
};

inline Loading loading_of(const core::IndexProblem& problem) {
  if (!problem.k.is_aligned(kChunkBytes)) return Loading::kWords;
  const bool has_runs = !problem.batch.page_table.present() || problem.k.page_size.value() % kWarpSize == 0;
  return has_runs ? Loading::kRuns : Loading::kChunks;
}

/// Null if the loader takes these keys.
inline const char* loading_refusal(const core::IndexProblem& problem) {
  if (problem.dim > kMaxDim || problem.dim % 16 != 0) return "the size is not a multiple of 16 up to 128";
  if (!problem.k.is_aligned(4)) return "k is not aligned to 4 bytes";
  if (problem.k.is_packed() && problem.k_scale.data != nullptr) return "a packed cache comes with k_scale";
  return nullptr;
}

/// Whether no two tiles of so many tokens read the same keys, as a rule. The keys then needn't push the
/// scores out of L2.
inline bool reads_keys_once(const core::IndexProblem& problem, int tile_tokens) {
  return problem.batch.tokens <= int64_t{problem.batch.requests} * tile_tokens;
}

template <DType kType>
class Loader {
 public:
  using Position = typename KeyRing<kType>::Position;

  FOVEAL_DEVICE Loader(const core::IndexProblem& problem, KeyRing<kType>& ring, Position& position,
                       bool reads_once)
      : problem_(problem), ring_(ring), position_(position), policy_(ptx::cache_policy(reads_once)) {}

  /// Returns whether a page was missing. With `kSamples`, each segment's keys follow a `KeySample`.
  template <bool kSamples = false>
  FOVEAL_DEVICE bool run(const IndexSchedule& schedule, unsigned share, Loading loading) {
    schedule.for_each_segment(share, [&](const Segment& segment) {
      const core::Request& request = segment.request;
      const auto end = static_cast<unsigned>(segment.span.end);
      const bool whole_chunks = loading != Loading::kWords;
      if constexpr (kSamples) {
        const KeySample sample(segment.span);
        load_keys(request, sample.blocks(), end, whole_chunks,
                  [&](unsigned index) { return sample.key(index); });
      }
      if (loading == Loading::kRuns) {
        load_runs(segment, request, end);
      } else {
        load_keys(request, segment.blocks, end, whole_chunks,
                  [&](unsigned index) { return segment.first_key + index; });
      }
    });
    ptx::commit_copies();
    ptx::wait_for_copies();
    return misses_page_;
  }

 private:
  static constexpr int kPanels = KeyRing<kType>::kPanels;

  FOVEAL_DEVICE int lane() const { return thread_ % kWarpSize; }
  FOVEAL_DEVICE int row_bytes() const { return problem_.dim * core::element_bytes(kType); }

  /// Null if keys have no scales.
  FOVEAL_DEVICE const uint8_t* scale_of(core::Place place) const {
    if (problem_.k.is_packed()) return problem_.k.scales(place);
    return problem_.k_scale.data != nullptr ? problem_.k_scale.row(place) : nullptr;
  }

  FOVEAL_DEVICE Rows free_rows() const {
    ring_.keys_free.wait_for_last_lap(position_, "keys_free");
    return {shared_address(ring_.keys[position_.stage()])};
  }

  /// Adds the scale of this thread's key, and passes the block on.
  FOVEAL_DEVICE void finish_block(bool exists, const uint8_t* scale) {
    float& own_scale = ring_.scales[position_.stage()][thread_];
    if (exists && scale != nullptr) {
      ptx::copy_async<4>(shared_address(&own_scale), scale);
    } else {
      own_scale = exists ? 1 : core::not_a_number();
    }
    ring_.keys_ready[position_].arrive_after_copies();
    ring_.keys_ready[position_].arrive_as_warp();
    position_.advance();
  }

  template <class KeyAt>
  FOVEAL_DEVICE void load_keys(const core::Request& request, int blocks, unsigned end, bool whole_chunks,
                               const KeyAt& key_at) {
    const auto fetch_entry = [&](unsigned key) {
      return key < end ? problem_.batch.fetch_entry(problem_.k, request.index, static_cast<int>(key))
                       : core::IndexEntry{};
    };
    unsigned index = thread_;
    core::IndexEntry entry = fetch_entry(key_at(index));
    for (int block = 0; block < blocks; ++block, index += kKeyBlock) {
      const unsigned key = key_at(index);
      const core::Place place =
          key < end ? problem_.batch.place(problem_.k, request, static_cast<int>(key), entry) : core::Place{};
      misses_page_ |= key < end && !place.exists();
      entry = fetch_entry(key_at(index + kKeyBlock));
      const uint8_t* const source = place.exists() ? problem_.k.row(place) : nullptr;
      const Rows rows = free_rows();
      if (whole_chunks) {
        copy_rows<kPanels, kChunkBytes>(rows, source, row_bytes());
      } else {
        copy_rows<kPanels, 4>(rows, source, row_bytes());
      }
      finish_block(place.exists(), scale_of(place));
    }
  }

  /// Each lane looks up the warp's run of one block, 32 blocks at a time.
  FOVEAL_DEVICE void load_runs(const Segment& segment, const core::Request& request, unsigned end) {
    const int first_row = thread_ / kWarpSize * kWarpSize;
    const int64_t scale_stride =
        problem_.k.is_packed() ? problem_.k.scales_stride : problem_.k_scale.row_stride;
    const int blocks = warp_uniform(segment.blocks);
    for (int first = 0; first < blocks; first += kWarpSize) {
      const unsigned key = segment.first_key + static_cast<unsigned>(first + lane()) * kKeyBlock + first_row;
      const core::Place place =
          key < end ? problem_.batch.place(problem_.k, request, static_cast<int>(key)) : core::Place{};
      misses_page_ |= key < end && !place.exists();
      const int run_keys = place.exists() ? static_cast<int>(min(end - key, kWarpSize)) : 0;
      const uint8_t* const run_rows = problem_.k.row(place);
      const uint8_t* const run_scales = scale_of(place);
#pragma unroll 1
      for (int block = 0; block < min(blocks - first, kWarpSize); ++block) {
        const int keys = __shfl_sync(kAllLanes, run_keys, block);
        const uint8_t* const rows = from_lane(run_rows, block);
        const uint8_t* const scales = from_lane(run_scales, block);
        copy_run(free_rows().from_row(first_row), rows, keys);
        finish_block(lane() < keys, scales != nullptr ? scales + lane() * scale_stride : nullptr);
      }
    }
  }

  FOVEAL_DEVICE void copy_run(Rows target, const uint8_t* source, int keys) const {
    constexpr int kRowsAtOnce = kWarpSize / tile::kLineChunks;
    const int chunk = lane() % tile::kLineChunks;
    const int own_row = lane() / tile::kLineChunks;
    source += own_row * problem_.k.row_stride + chunk * kChunkBytes;
#pragma unroll
    for (int first = 0; first < kWarpSize; first += kRowsAtOnce) {
      const SharedAddress address = target.from_row(first / 8 * 8).chunk(first % 8 + own_row, chunk);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_async(
            address + panel * Rows::kPanelBytes, source + first * problem_.k.row_stride + panel * kLineBytes,
            first + own_row < keys && panel * kLineBytes + chunk * kChunkBytes < row_bytes(), policy_);
      }
    }
  }

  const core::IndexProblem& problem_;
  KeyRing<kType>& ring_;
  Position& position_;
  const ptx::CachePolicy policy_;
  const int thread_ = static_cast<int>(fresh_thread_index() % kWarpgroupSize);
  bool misses_page_ = false;
};

}  // namespace foveal::cuda::indexer
