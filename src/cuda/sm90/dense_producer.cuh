// The dense kernel's producer warpgroup. Each of its warps has one task and runs as far ahead as its ring
// allows: reading the list, or loading queries, keys or values.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/dense_pipeline.cuh"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/row_loader.cuh"

namespace foveal::cuda::sm90::dense {

template <DType kType, class Shape>
class Producer {
 public:
  FOVEAL_DEVICE Producer(const Arguments& arguments, Shared<kType, Shape>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  FOVEAL_DEVICE void run() const {
    __builtin_assume(!problem_.is_sparse);
    const int warp = warp_index() % kConsumerWarps;
    // ptxas lays the branches out last to first, and code past a kernel's first 64 KB starts cold.
    if (warp == 3) {
      load_blocks<false, typename Shared<kType, Shape>::Values>(problem_.v, arguments_.value_map,
                                                                shared_.values, shared_.value_barriers);
    } else if (warp == 2) {
      load_blocks<true, typename Shared<kType, Shape>::Keys>(problem_.k, arguments_.key_map, shared_.keys,
                                                             shared_.key_barriers);
    } else if (warp == 1) {
      load_queries();
    } else {
      arguments_.early_reads.prefetch();
      shared_.tiles.start(problem_, arguments_.plan);
      if (lane_index() == 0) post_jobs<true>();
    }
    // Asking anew who this is keeps the code at the end.
    if (fresh_thread_index() == 0 && !shared_.tiles.empty(arguments_.plan)) post_jobs<false>();
  }

 private:
  static constexpr int kBlock = Shape::kBlock;
  static constexpr int kRowLanes = tile::kLineChunks;
  static constexpr auto kE4m3 = tile::Encoding::kE4m3;
  static constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
  using Note = BlockNote<kBlock>;
  using JobPosition = typename Shared<kType, Shape>::JobPosition;

  template <bool kPlainOnly>
  FOVEAL_DEVICE void post_jobs() const {
    const core::PlanView& plan = arguments_.plan;
    JobPosition& position = shared_.next_job;  // In a register it would spill.
    if (kPlainOnly) position = {};
#pragma unroll 1
    for (;; position.advance()) {
      shared_.job_barriers.free.wait_for_last_lap(position, "job free");
      Job& job = shared_.jobs[position.stage()];
      const bool has_tile = kPlainOnly ? shared_.tiles.next_plain(problem_, plan, job.tile)
                                       : shared_.tiles.next(problem_, plan, arguments_.partials, job.tile);
      if (kPlainOnly && !has_tile && !shared_.tiles.empty(plan)) return;
      job.blocks = 0;
      core::forget_stores();
      if (has_tile) describe(job);
      shared_.job_barriers.ready[position].arrive();
      if (!has_tile) return;
    }
  }

  FOVEAL_DEVICE void describe(Job& job) const {
    const core::Tile& tile = job.tile;
    job.unmasked = problem_.mask.keys_of_all<Shape::kMasking>(tile.request, problem_.queries_of(tile.rows))
                       .intersect(tile.keys);
    job.readable = problem_.mask.window.keys_of(tile.request);
    job.first_query = problem_.group.quotient(tile.rows.begin);
    job.first_key = tile.keys.begin - arguments_.key_alignment.remainder(tile.keys.begin);
    job.blocks = core::greater(core::ceil_div(tile.keys.end - job.first_key, kBlock), 1);
    job.short_consumers = 0;
#pragma unroll 1
    for (int consumer = 1; consumer <= Shape::kConsumers && job.blocks > 1; ++consumer) {
      const core::Range rows{tile.rows.begin,
                             tile.rows.begin + core::lesser(tile.rows.size(), consumer * kConsumerRows)};
      const int end = core::lesser(
          problem_.mask.keys_of_any<Shape::kMasking>(tile.request, problem_.queries_of(rows)).end,
          tile.keys.end);
      if (end - job.first_key <= (job.blocks - 1) * kBlock + Shape::kShortBlock)
        job.short_consumers = consumer;
    }
    job.scale = problem_.scores.plain_scale(tile.request.index, tile.kv_head);
  }

  /// Calls `visit(loader, source)` for the rows from `first_row` on. Lane i has the source of the i-th.
  template <class Tile, class Visitor>
  static FOVEAL_DEVICE void for_32_rows(Tile matrix, int first_row, const uint8_t* source,
                                        const Visitor& visit) {
    constexpr int kRows = Tile::kRows;
    const int rows = kRows % kWarpSize == 0 ? kWarpSize : core::lesser(kWarpSize, kRows - first_row);
#pragma unroll 2
    for (int pass = 0; pass < rows; pass += kRowsAtOnce) {
      const int row = pass + lane_index() / kRowLanes;
      visit(tile::RowLoader<Tile, kRowLanes>(matrix, first_row + row), from_lane(source, row));
    }
  }

  static FOVEAL_DEVICE void arrive_after_copies(tile::Barrier& barrier) {
    ptx::mbarrier_expect_copies(barrier.address());
    barrier.arrive_as_warp();
  }

  /// Null past the tile's end. `row` counts from its start.
  FOVEAL_DEVICE const uint8_t* query_source(const core::Tile& tile, int row) const {
    const core::QueryRow query = problem_.query_row(tile.request, tile.kv_head, tile.rows.begin + row);
    return row < tile.rows.size() ? problem_.q.row(query.token, query.head) : nullptr;
  }

  FOVEAL_DEVICE void prefetch_queries(const core::Tile& tile) const {
#pragma unroll 1
    for (int first = 0; first < Shape::kRows; first += kWarpSize) {
      const uint8_t* const source = query_source(tile, first + lane_index());
#pragma unroll
      for (int column = 0; column < Shape::kKeyWidth; column += tile::kPanelColumns) {
        if (source != nullptr && column < problem_.key_dim) ptx::prefetch_to_l2(source + 2 * column);
      }
    }
  }

  FOVEAL_DEVICE void load_queries() const {
    shared_.for_each_job([&](const Job& job, JobPosition position) {
      // A single buffer may be free only one step before it is needed again.
      if constexpr (Shape::kQueryStages == 1) prefetch_queries(job.tile);
      const typename Shared<kType, Shape>::QueryPosition lap{position.count};
      const int rows = warp_uniform(job.tile.rows.size());
#pragma unroll 1
      for (int consumer = 0; consumer < Shape::kConsumers; ++consumer) {
        auto& barriers = shared_.query_barriers[consumer];
        barriers.free.wait_for_last_lap(lap, "queries free");
        const int first_row = consumer * kConsumerRows;
#pragma unroll 1
        for (int row = 0; row < kConsumerRows && first_row < rows; row += kWarpSize) {
          for_32_rows(shared_.queries[lap.stage()][consumer].tile(), row,
                      query_source(job.tile, first_row + row + lane_index()),
                      [&](auto loader, const uint8_t* source) { loader.copy(source, problem_.key_dim); });
        }
        arrive_after_copies(barriers.ready[lap]);
      }
    });
  }

  static FOVEAL_DEVICE bool holds_block(core::Range keys, int first_key) {
    return keys.begin <= first_key && first_key <= keys.end - kBlock;
  }

  template <bool kKeys, class Tile, int kStages>
  FOVEAL_DEVICE void load_blocks(const core::KvCache& cache, const CUtensorMap& map,
                                 const typename Tile::Memory (&buffers)[kStages],
                                 RingBarriers<kStages>& barriers) const {
    tile::RingPosition<kStages> position;
    shared_.for_each_job([&](const Job& job, JobPosition) {
      const int blocks = warp_uniform(job.blocks);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, position.advance()) {
        const int first_key = job.first_key + block * kBlock;
        const core::Place box = find_box(cache, job, first_key);
        const bool has_boxes = __all_sync(kAllLanes, box.exists());
        Note* const note = kKeys ? &shared_.note(position.count) : nullptr;
        if constexpr (kKeys) write_note(*note, job, first_key);
        barriers.free.wait_for_last_lap(position, kKeys ? "keys free" : "values free");

        const Tile matrix = buffers[position.stage()].tile();
        if (has_boxes) {
          copy_boxes(matrix, map, box, job.tile, barriers.ready[position]);
        } else {
          copy_rows(matrix, cache, job.tile, first_key, note);
          hand_over(matrix, cache, block == blocks - 1, barriers.ready[position]);
        }
      }
    });
  }

  FOVEAL_DEVICE void write_note(Note& note, const Job& job, int first_key) const {
    const core::Tile& tile = job.tile;
    const core::Range window =
        problem_.mask.window.around(tile.request, job.first_query, first_key, kBlock + Shape::kRows);
    const pipeline::BlockFacts facts{.first_key = first_key,
                                     .is_on_edge = !holds_block(job.unmasked, first_key)};
    if (lane_index() != 0) return;
    note.facts = facts;
    note.keys = {tile.keys.begin - first_key, tile.keys.end - first_key};
    note.window = window;
  }

  static FOVEAL_DEVICE void note_row(Note& note, int row, bool is_hole) {
    if (row < kBlock) note.readers[row] = is_hole ? 0 : pipeline::kAllReaders;
    if (!__any_sync(kAllLanes, is_hole) || lane_index() != 0) return;
    note.facts.is_on_edge = true;
    note.facts.mark = 1;
  }

  /// Where this lane's box of the block starts. Nowhere if the copy engine could bring what is not a number.
  FOVEAL_DEVICE core::Place find_box(const core::KvCache& cache, const Job& job, int first_key) const {
    const int box_rows = arguments_.box_rows;
    if (box_rows == 0 || !holds_block(job.readable, first_key)) return {};
    const int key = first_key + core::lesser(lane_index() * box_rows, kBlock - box_rows);
    return problem_.batch.place(cache, job.tile.request, key);
  }

  template <class Tile>
  FOVEAL_DEVICE void copy_boxes(Tile matrix, const CUtensorMap& map, core::Place box, const core::Tile& tile,
                                tile::Barrier& ready) const {
    __syncwarp();
    if (ptx::elect_one()) ready.arrive_expecting(Tile::kBytes);
    const int head = warp_uniform(tile.kv_head);
    const bool only_tile = tile.request.queries * problem_.group.value() <= Shape::kRows;
    const ptx::CachePolicy policy = ptx::cache_policy(warp_uniform(only_tile));
#pragma unroll 1
    for (int row = 0, lane = 0; row < kBlock; row += arguments_.box_rows, ++lane) {
      const core::Place place{__shfl_sync(kAllLanes, box.page, lane), __shfl_sync(kAllLanes, box.row, lane)};
      if (!ptx::elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::copy_box(matrix.line(row, panel), map, ready.address(), panel * tile::kPanelColumns, place.row,
                      head, place.page, policy);
      }
    }
  }

  /// Any layout, with zeros outside the tile's keys.
  template <class Tile>
  FOVEAL_DEVICE void copy_rows(Tile matrix, const core::KvCache& cache, const core::Tile& tile, int first_key,
                               Note* note) const {
    const auto is_wanted = [&](int row) {
      return row < kBlock && tile.keys.begin - first_key <= row && row < tile.keys.end - first_key;
    };
    const auto fetch = [&](int row) {
      return is_wanted(row) ? problem_.batch.fetch_entry(cache, tile.request, first_key + row)
                            : core::IndexEntry{};
    };
    core::IndexEntry entry = fetch(lane_index());
#pragma unroll 1
    for (int first = 0; first < kBlock; first += kWarpSize) {
      const int row = first + lane_index();
      const bool wanted = is_wanted(row);
      const core::Place place =
          wanted ? problem_.batch.place(cache, tile.request, first_key + row, entry) : core::Place{};
      entry = fetch(row + kWarpSize);
      if (note != nullptr) note_row(*note, row, wanted && !place.exists());
      const uint8_t* const own = place.exists() ? cache.row(place, tile.kv_head) : nullptr;
      if (cache.is_e4m3()) {
        for_32_rows(matrix, first, own, [&](auto loader, const uint8_t* source) {
          loader.template copy_quantised<kE4m3>(source, nullptr, cache.width);
        });
      } else {
        for_32_rows(matrix, first, own,
                    [&](auto loader, const uint8_t* source) { loader.copy(source, cache.width); });
      }
    }
  }

  /// The tensor cores see threads' copies only after a fence. A loader has to wait for its copies before it
  /// can fence, so it leaves that to the consumers where they would expect such a block.
  template <class Tile>
  FOVEAL_DEVICE void hand_over(Tile matrix, const core::KvCache& cache, bool ends_job,
                               tile::Barrier& ready) const {
    if (!cache.is_e4m3() && (ends_job || arguments_.fences_every_step)) return arrive_after_copies(ready);
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < kBlock && cache.is_e4m3(); row += kRowsAtOnce) {
      tile::RowLoader<Tile, kRowLanes>(matrix, row + lane_index() / kRowLanes).template expand<kE4m3>();
    }
    ptx::fence_async_proxy();
    ready.arrive_as_warp();
  }

  const Arguments& arguments_;
  const core::AttentionProblem& problem_;
  Shared<kType, Shape>& shared_;
};

}  // namespace foveal::cuda::sm90::dense
