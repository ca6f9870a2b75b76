// What the host tells the dense kernel.
#pragma once

#include <numeric>

#include "cuda/pipeline/early_reads.cuh"
#include "cuda/sm90/dense/shapes.cuh"
#include "cuda/sm90/dense/staging.cuh"
#include "cuda/tensor_map.cuh"

namespace foveal::cuda::sm90::dense {

/// A cache as the copy engine sees it.
struct Boxes {
  CUtensorMap map;
  CUtensorMap tail;  ///< For a last panel that a row doesn't fill: the engine is slow to add zeros.
  int rows;
  int row_bytes;  ///< That land.
};

/// Where the keys come from, or the values.
struct Source {
  Boxes boxes;
  Boxes staged;
  core::KvCache cache;
  bool has_codes;
};

struct Arguments {
  Source sources[2];  ///< Of keys and of values.
  core::AttentionProblem problem;
  core::PlanView plan;
  core::Partials partials;
  pipeline::EarlyReads early_reads;
  const StagedKeys* staged = nullptr;  ///< For each request, or null.
  int box_rows = 0;                    ///< Of both caches' maps; 0 if there are none.
  core::Divisor key_alignment{};       ///< Blocks start at its multiples, so that no box leaves its page.
  bool fences_every_step =
      false;  ///< Whether threads copy every block, and leave the fence to the consumers.
};

/// Describes a pair of caches to the copy engine, and returns whether it can take them.
inline bool map_sources(Arguments& arguments, const Shape& shape, Boxes Source::*member,
                        const core::KvCache (&caches)[2], int box_rows) {
  for (int side = 0; side < 2; ++side) {
    const core::KvCache& cache = caches[side];
    const int width = side == 0 ? shape.key_width : shape.value_width;
    const bool stops_short = shape.takes_short_boxes() && !cache.is_e4m3() &&
                             cache.width > core::round_up(width, tile::kPanelColumns) - tile::kPanelColumns;
    const int row_bytes = (stops_short ? cache.width : width) * core::element_bytes(cache.type);
    const int tail_bytes = row_bytes % tile::kLineBytes;
    const auto map = map_cache(cache, arguments.problem.kv_heads, box_rows);
    const auto tail =
        tail_bytes == 0 ? map : map_cache(cache, arguments.problem.kv_heads, box_rows, tail_bytes);
    if (!map || !tail) return false;
    arguments.sources[side].*member = {*map, *tail, box_rows, row_bytes};
  }
  return true;
}

inline void map_caches(Arguments& arguments, const Shape& shape) {
  const core::AttentionProblem& problem = arguments.problem;
  const bool paged = problem.batch.page_table.present();
  // Blocks start where boxes do, so keys that may start anywhere get short boxes.
  const bool starts_anywhere =
      problem.mask.window.left != core::SlidingWindow::kUnbounded || problem.mask.narrows_window();
  const int box_rows =
      paged ? std::gcd(problem.k.page_size.value(), starts_anywhere ? 16 : shape.block) : shape.block;
  if (!has_boxes(problem) || !map_sources(arguments, shape, &Source::boxes, {problem.k, problem.v}, box_rows))
    return;
  arguments.box_rows = box_rows;
  if (paged) arguments.key_alignment = core::Divisor(box_rows);
}

inline Arguments arguments_for(const Shape& shape, const core::AttentionProblem& problem,
                               const core::PlanView& plan, const core::Partials& partials) {
  Arguments arguments{{{{}, {}, problem.k, problem.k.is_e4m3()}, {{}, {}, problem.v, problem.v.is_e4m3()}},
                      problem,
                      plan,
                      partials,
                      {problem, plan}};
  map_caches(arguments, shape);
  // A query then has the same blocks in any tile, so a prompt may be cut into chunks anywhere.
  if (problem.batch_invariant) arguments.key_alignment = core::Divisor(shape.block);
  const bool expands = shape.element_bytes == 2 && problem.k.is_e4m3() && problem.v.is_e4m3();
  arguments.fences_every_step = arguments.box_rows == 0 && !expands;
  return arguments;
}

}  // namespace foveal::cuda::sm90::dense
