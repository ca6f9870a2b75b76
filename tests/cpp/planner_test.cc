// Properties of every plan, on random batches, tilings, schedules and ways of splitting.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "core/plan_layout.h"
#include "core/runs.h"

namespace foveal::core {
namespace {

constexpr int kCases = 2400;
constexpr uint64_t kStamp = 77;

IndexArray array_of(const std::vector<int32_t>& values) { return {values.data(), {sizeof(int32_t), 0, 0}}; }

/// A random call and its plan. The plan's memory has just its size, so that a sanitizer sees any overrun.
class RandomPlan {
 public:
  explicit RandomPlan(int seed) : random_(static_cast<uint32_t>(seed)) {
    problem.kv_heads = pick({1, 1, 2, 3, 8});
    problem.group = Divisor(pick({1, 2, 3, 8, 16}));
    problem.value_dim = 6;
    problem.is_sparse = between(0, 3) == 0;
    problem.is_sparse ? draw_sparse() : draw_dense();
    problem.heads = problem.kv_heads * problem.group.value();
    problem.batch_invariant = between(0, 3) == 0;
    tiling = {.tile_rows = pick({1, 4, 8, 24, 64}),
              .key_block = problem.is_sparse ? kListAlignment : pick({1, 8, 32}),
              .workers = pick({1, 2, 3, 4, 7, 12, 132}),
              .item_cost = pick({1, 1, 4}),
              .split_cost = pick({0, 2, 9}),
              .cut_cost = pick({0, 1, 5}),
              .slack_percent = pick({0, 10}),
              .ranked_keys = pick({0, 50, kMaxInt}),
              .least_piece = pick({1, 1, 4}),
              .invariant_piece = problem.is_sparse ? kListAlignment : pick({1, 32}),
              .fold_slack_percent = pick({0, 25}),
              .longest_sum = pick({kMaxInt, kMaxInt, 128}),
              .takes_even_deals = between(0, 1) == 0};
    if (between(0, 2) == 0)
      problem.batch.seqlens_k = problem.lists.lengths = problem.extra_lists.lengths = {};
    if (problem.group.value() % (2 * tiling.tile_rows) == 0 && tiling.workers % 2 == 0)
      tiling.cluster_tiles = 2;
    if (problem.batch.is_ragged() && between(0, 1) == 0) draw_thin_kernel();
    options.schedule = static_cast<Schedule>(between(0, 3));
    const int splitting = between(0, 3);
    if (splitting == 0) options.splits = pick({1, 2, 5, kMaxSplits});
    if (splitting == 1 && !problem.is_sparse) options.split_size = pick({3, 16, 50});
  }

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  void draw_lengths() {
    for (int32_t& length : lengths) length = pick({-1, 0, between(0, 9), between(0, longest_), longest_});
    for (int32_t& length : extra_lengths) length = between(-1, problem.extra_lists.count);
  }

  void draw_offsets() {
    for (int32_t& offset : offsets) offset = between(0, problem.batch.tokens);
    std::sort(offsets.begin(), offsets.end());
  }

  void plan(bool writes = true) {
    const std::array tilings = {tiling, thin_tiling};
    layout = lay_out_plan(problem, std::span(tilings).first(thin.most_rows > 0 ? 2 : 1), options, thin);
    memory_.assign(layout.plan_bytes(), 0xFF);
    views.clear();
    for (int part = 0; part < layout.part_count; ++part)
      views.push_back(layout.view(memory_.data(), kStamp, part));
    if (writes && !layout.is_even()) plan_on_host(problem, layout, memory_.data(), kStamp);
  }

  RunQueue runs_of(const PlanView& view, int worker) const {
    return {view.items_of(worker), {view, worker, UnplannedItems::suspects_any(problem, view, worker)}};
  }

  /// What the workers compute, with each leg's rows those of its run's result.
  std::vector<Tile> tiles() const {
    std::vector<Tile> all;
    for (size_t part = 0; part < views.size(); ++part) add_tiles(views[part], layout.parts[part], all);
    return all;
  }

  void add_tiles(const PlanView& view, const PartLayout& part, std::vector<Tile>& all) const {
    for (int worker = 0; worker < view.workers; ++worker) {
      RunQueue runs = runs_of(view, worker);
      while (!runs.empty(view)) {
        const Tile run = runs.next(problem, view, worker);
        if (run.rows.empty()) continue;
        EXPECT_LE(run.rows.size(), view.tile_rows);
        const EvenCuts legs = legs_of(problem, view.rule, run);
        EXPECT_TRUE(legs.count == 1 || (may_have_legs(view.rule, run) && run.rows.size() <= part.slot_rows));
        for (int leg = 0; leg < legs.count; ++leg) {
          narrow_to_leg(all.emplace_back(run), legs, leg, {}, worker, 0);
          EXPECT_LE(all.back().keys.size(), part.tiling.longest_sum);
        }
      }
    }
  }

  std::vector<WorkItem> items() const {
    std::vector<WorkItem> all;
    for (const PlanView& view : views) {
      for (int worker = 0; worker < view.workers; ++worker) {
        const Range list = view.items_of(worker);
        EXPECT_TRUE(0 <= list.begin && list.begin <= list.end &&
                    (view.is_even() || list.end <= view.item_capacity));
        for (int index = list.begin; index < list.end; ++index) all.push_back(view.item(worker, index));
      }
    }
    return all;
  }

  const PlanView& view() const { return views[0]; }
  int partial_capacity() const { return layout.parts[0].partial_capacity + layout.parts[1].partial_capacity; }

  AttentionProblem problem;
  Tiling tiling;
  Tiling thin_tiling;
  ThinRule thin;
  PlanOptions options;
  PlanLayout layout;
  std::vector<PlanView> views;
  std::vector<int32_t> offsets;
  std::vector<int32_t> lengths;
  std::vector<int32_t> extra_lengths;

 private:
  int pick(std::initializer_list<int> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

  void draw_thin_kernel() {
    thin_tiling = tiling;
    thin_tiling.tile_rows = pick({2, 16});
    thin_tiling.key_block = pick({4, 8});
    thin_tiling.workers = pick({1, 5, 16});
    thin_tiling.cluster_tiles = 1;
    thin = {thin_tiling.tile_rows, problem.batch_invariant ? 0 : pick({0, 1, 4})};
  }

  void draw_sparse() {
    Batch& batch = problem.batch;
    problem.kv_heads = batch.queries = 1;
    batch.requests = batch.tokens = pick({1, 2, 9, 150});
    longest_ = problem.lists.count = pick({1, 64, 300});
    problem.extra_lists.count = pick({0, 0, 100});
    batch.max_keys = round_up(longest_, kListAlignment) + problem.extra_lists.count;
    lengths.resize(static_cast<size_t>(batch.requests));
    extra_lengths = lengths;
    problem.lists.lengths = array_of(lengths);  // Each token is a batch of its own.
    problem.extra_lists.lengths = array_of(extra_lengths);
    draw_lengths();
  }

  void draw_dense() {
    Batch& batch = problem.batch;
    batch.requests = pick({1, 2, 5, 11});
    longest_ = batch.max_keys = pick({1, 40, 200});
    if (between(0, 1) == 0) {
      batch.queries = pick({1, 2, 7, 20});
      batch.tokens = batch.requests * batch.queries;
    } else {
      offsets = {pick({0, 0, 2})};
      for (int index = 0; index < batch.requests; ++index)
        offsets.push_back(offsets.back() + pick({0, 1, 1, 3, 19}));
      batch.tokens = std::max(offsets.back() + pick({0, 0, 3}), 1);
      batch.cu_seqlens_q = array_of(offsets);
    }
    lengths.resize(static_cast<size_t>(batch.requests));
    batch.seqlens_k = array_of(lengths);
    batch.has_q_offset = between(0, 3) == 0;
    batch.q_offset = between(-10, longest_ + 10);
    if (between(0, 1) == 0) batch.note_if_plain();
    if (between(0, 1) == 0) problem.mask.window.right = pick({0, 0, 5});
    if (between(0, 2) == 0) problem.mask.window.left = pick({0, 7, 70});
    draw_lengths();
  }

  std::mt19937 random_;
  int longest_ = 0;
  std::vector<uint8_t> memory_;
};

/// For each (token, head): the ranges of its visible keys that tiles take, by the partial row that gets each.
using Pieces = std::vector<std::multimap<int64_t, Range>>;

size_t index_of(const AttentionProblem& problem, QueryRow row) {
  return static_cast<size_t>(row.token) * static_cast<size_t>(problem.heads) + static_cast<size_t>(row.head);
}

Pieces pieces_of_rows(const RandomPlan& plan) {
  const AttentionProblem& problem = plan.problem;
  Pieces pieces(index_of(problem, {0, problem.batch.tokens, 0}));
  for (const Tile& tile : plan.tiles()) {
    for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
      const QueryRow query = problem.query_row(tile.request, tile.kv_head, row);
      pieces.at(index_of(problem, query))
          .emplace(tile.result_row == kWhole ? kWhole : tile.result_row + row - tile.rows.begin,
                   problem.mask.keys_of(tile.request, query.query).intersect(tile.keys));
    }
  }
  return pieces;
}

/// For each (token, head): the partial rows that its merge reads.
std::vector<std::vector<int64_t>> merged_rows(const RandomPlan& plan) {
  const AttentionProblem& problem = plan.problem;
  std::vector<std::vector<int64_t>> rows(index_of(problem, {0, problem.batch.tokens, 0}));
  for (int index = 0; index < plan.view().merge_count(); ++index) {
    const MergeItem merge = plan.view().merge(index);
    if (!plan.view().fits(problem, merge.request, problem.request(merge.request))) continue;
    EXPECT_LE(merge.rows.size(),
              plan.view().is_even() ? plan.view().tile_rows : plan.view().header->merge_rows);
    for (int row = 0; row < merge.rows.size(); ++row) {
      const QueryRow query =
          problem.query_row(problem.request(merge.request), merge.kv_head, merge.rows.begin + row);
      for (int64_t piece = 0; piece < merge.pieces; ++piece) {
        rows.at(index_of(problem, query)).push_back(merge.partial_row + piece * merge.rows.size() + row);
      }
    }
  }
  return rows;
}

void expect_inside_memory(const RandomPlan& plan) {
  for (const WorkItem& item : plan.items()) {
    ASSERT_TRUE(0 <= item.request && item.request < plan.layout.requests);
    ASSERT_TRUE(0 <= item.kv_head && item.kv_head < plan.problem.kv_heads);
  }
  for (const Tile& tile : plan.tiles()) {
    ASSERT_LT(plan.problem.query_row(tile.request, tile.kv_head, tile.rows.end - 1).token,
              plan.problem.batch.tokens);
    ASSERT_TRUE(0 <= tile.keys.begin && tile.keys.end <= plan.problem.batch.max_keys);
    if (tile.result_row == kWhole) continue;
    ASSERT_TRUE(0 <= tile.result_row && tile.result_row + tile.rows.size() <= plan.partial_capacity());
  }
}

void expect_row_covered(const std::multimap<int64_t, Range>& pieces, const std::vector<int64_t>& merged,
                        Range visible, std::set<int64_t>& used_partials) {
  std::vector<int64_t> written;
  int next_key = visible.begin;
  for (const auto& [partial_row, keys] : pieces) {
    if (written.empty() || written.back() != partial_row) {
      written.push_back(partial_row);
      ASSERT_TRUE(partial_row == kWhole || used_partials.insert(partial_row).second);
    }
    if (keys.empty()) continue;
    ASSERT_EQ(keys.begin, next_key);
    next_key = keys.end;
  }
  ASSERT_EQ(next_key, visible.end);
  ASSERT_EQ(written, merged.empty() ? std::vector<int64_t>{kWhole} : merged);
}

void expect_true_totals(const PlanView& plan) {
  if (plan.is_even() || !plan.is_written()) return;
  ASSERT_LE(plan.header->merge_count, plan.merge_capacity);
  int long_rows = 0;
  for (const MergeItem& merge : std::span(plan.merges, plan.merge_count()))
    long_rows += merge.pieces > kFewPieces ? merge.rows.size() : 0;
  EXPECT_EQ(plan.header->long_rows, std::min(long_rows, INT16_MAX));
}

/// Each row is written once, whole or by a merge of just its own pieces, which take each visible key once.
void expect_exact_cover(const RandomPlan& plan) {
  const AttentionProblem& problem = plan.problem;
  ASSERT_NO_FATAL_FAILURE(expect_inside_memory(plan));
  ASSERT_NO_FATAL_FAILURE(expect_true_totals(plan.view()));
  const Pieces pieces = pieces_of_rows(plan);
  const std::vector<std::vector<int64_t>> merged = merged_rows(plan);
  std::set<int64_t> used_partials;
  size_t rows = 0;
  for (int index = 0; index < plan.layout.requests; ++index) {
    const Request request = problem.request(index);
    for (int query = 0; query < request.queries; ++query) {
      for (int head = 0; head < problem.heads; ++head, ++rows) {
        const size_t row = index_of(problem, {query, request.first_token + query, head});
        expect_row_covered(pieces[row], merged[row], problem.mask.keys_of(request, query), used_partials);
        ASSERT_FALSE(testing::Test::HasFatalFailure()) << "request " << index << ", query " << query;
      }
    }
  }
  ASSERT_EQ(rows, pieces.size());
}

template <class Check>
void for_random_plans(int cases, const Check& check) {
  for (int seed = 0; seed < cases && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomPlan plan(seed);
    check(plan);
  }
}

TEST(Planner, CoversEachVisiblePairOnceEvenAfterLengthsChange) {
  for_random_plans(kCases, [](RandomPlan& plan) {
    plan.plan();
    ASSERT_NO_FATAL_FAILURE(expect_exact_cover(plan));
    plan.draw_lengths();
    SCOPED_TRACE("with new lengths");
    ASSERT_NO_FATAL_FAILURE(expect_exact_cover(plan));
    plan.draw_offsets();
    SCOPED_TRACE("and new offsets");
    expect_exact_cover(plan);
  });
}

TEST(Planner, CoversEachVisiblePairOnceEvenIfItNeverRan) {
  for_random_plans(kCases / 4, [](RandomPlan& plan) {
    plan.plan(false);
    expect_exact_cover(plan);
  });
}

TEST(Planner, AClustersWorkersGetTheSameKeysHoweverStaleThePlan) {
  int clusters = 0;
  for_random_plans(kCases, [&](RandomPlan& plan) {
    if (plan.tiling.cluster_tiles == 1) return;
    plan.plan(plan.between(0, 1) == 0);
    plan.draw_offsets();
    for (int worker = 0; worker < plan.view().workers; worker += 2, ++clusters) {
      RunQueue first = plan.runs_of(plan.view(), worker);
      RunQueue second = plan.runs_of(plan.view(), worker + 1);
      while (!first.empty(plan.view())) {
        const Tile one = first.next(plan.problem, plan.view(), worker);
        const Tile other = second.next(plan.problem, plan.view(), worker + 1);
        ASSERT_EQ(one.rows.size(), other.rows.size());
        if (one.rows.empty()) continue;
        ASSERT_EQ(std::tie(one.request.first_token, one.kv_head, one.rows.end, one.keys.begin, one.keys.end),
                  std::tie(other.request.first_token, other.kv_head, other.rows.begin, other.keys.begin,
                           other.keys.end));
      }
      ASSERT_TRUE(second.empty(plan.view()));
    }
  });
  EXPECT_GT(clusters, 0);
}

TEST(Planner, BadOffsetsAndLengthsStayInsideMemory) {
  for_random_plans(kCases, [](RandomPlan& plan) {
    const std::vector<int32_t> wild = {-kMaxInt - 1, -1, 0, 1, plan.problem.batch.tokens, kMaxInt};
    for (std::vector<int32_t>* values : {&plan.offsets, &plan.lengths}) {
      for (int32_t& value : *values) {
        if (plan.between(0, 1) == 0) value = wild[static_cast<size_t>(plan.between(0, 5))];
      }
    }
    plan.plan();
    expect_inside_memory(plan);
    for (int index = 0; index < plan.view().merge_count(); ++index) {
      const MergeItem merge = plan.view().merge(index);
      ASSERT_LE(merge.partial_row + int64_t{merge.pieces} * merge.rows.size(), plan.partial_capacity());
    }
  });
}

TEST(Planner, InvariantPiecesDependOnTheirRequestAlone) {
  const auto first_request_cuts = [](RandomPlan& plan) {
    plan.plan();
    const Pieces pieces = pieces_of_rows(plan);
    const Request request = plan.problem.request(0);
    std::vector<std::vector<int>> cuts;
    for (int query = 0; query < request.queries; ++query) {
      cuts.emplace_back();
      for (const auto& [row, keys] :
           pieces[index_of(plan.problem, {query, request.first_token + query, 0})]) {
        cuts.back().push_back(keys.size());
      }
    }
    return cuts;
  };
  for_random_plans(kCases / 4, [&](RandomPlan& plan) {
    plan.problem.batch_invariant = true;
    plan.thin.least_key_ratio = 0;
    const auto among_others = first_request_cuts(plan);
    std::fill(plan.lengths.begin() + 1, plan.lengths.end(), 0);
    plan.tiling.workers = plan.between(1, 200);
    plan.options.schedule = static_cast<Schedule>(plan.between(0, 3));
    ASSERT_EQ(first_request_cuts(plan), among_others);
  });
}

/// For each worker, the blocks of its items, in a decode with one tile a request.
std::vector<std::vector<int>> blocks_dealt(const std::vector<int32_t>& lengths,
                                           const Tiling& tiling = {.workers = 132}) {
  AttentionProblem problem;
  problem.batch.requests = problem.batch.tokens = static_cast<int>(lengths.size());
  problem.batch.queries = 1;
  problem.batch.max_keys = 65536;
  problem.batch.seqlens_k = array_of(lengths);
  problem.heads = 16;
  problem.group = Divisor(16);
  const PlanLayout layout = lay_out_plan(problem, std::array{tiling}, {});
  std::vector<uint8_t> memory(layout.plan_bytes());
  const PlanView view = layout.view(memory.data(), kStamp);
  plan_on_host(problem, layout, memory.data(), kStamp);

  std::vector<std::vector<int>> dealt;
  int keys = 0;
  for (int worker = 0; worker < view.workers; ++worker) {
    std::vector<int>& blocks = dealt.emplace_back();
    const Range list = view.items_of(worker);
    for (int index = list.begin; index < list.end; ++index) {
      keys += view.item(worker, index).keys.size();
      blocks.push_back(ceil_div(view.item(worker, index).keys.size(), tiling.key_block));
    }
  }
  EXPECT_EQ(keys, std::accumulate(lengths.begin(), lengths.end(), 0));
  return dealt;
}

int load_of(const std::vector<int>& blocks, int item_cost) {
  return std::accumulate(blocks.begin(), blocks.end(), item_cost * static_cast<int>(blocks.size()));
}

TEST(Planner, BalancesASkewedBatch) {
  std::vector<int32_t> lengths(64);
  for (int index = 0; index < 64; ++index) {
    lengths[static_cast<size_t>(index)] = index % 16 == 0 ? 65536 : 128 + 977 * index % 1920;
  }
  int total = 0;
  int longest = 0;
  for (const std::vector<int>& blocks : blocks_dealt(lengths)) {
    total += load_of(blocks, 1);
    longest = std::max(longest, load_of(blocks, 1));
  }
  EXPECT_LE(longest, total / 132 * 11 / 10);
}

TEST(Planner, GivesEachWorkerOneItemIfTheyArePlenty) {
  const auto expect_single_items = [](const std::vector<int32_t>& lengths, int most_blocks) {
    for (const std::vector<int>& blocks : blocks_dealt(lengths)) {
      EXPECT_LE(blocks.size(), 1U);
      EXPECT_LE(load_of(blocks, 0), most_blocks);
    }
  };
  expect_single_items({3900, 15200, 0, 15800, 8040}, 6);
  expect_single_items(std::vector<int32_t>(8, 64 * 64), 4);
  // In pieces of an even share, 5 blocks, these would need 144 workers.
  expect_single_items(std::vector<int32_t>(48, 12 * 64), 6);
}

TEST(Planner, GivesFewerBlocksToAWorkerWithTwoItems) {
  constexpr int kItemCost = 4;
  constexpr int kShare = ceil_div(70 * (30 + kItemCost), 132);
  for (const std::vector<int>& blocks :
       blocks_dealt(std::vector<int32_t>(70, 30 * 64), {.workers = 132, .item_cost = kItemCost}))
    EXPECT_LE(load_of(blocks, kItemCost), kShare + kItemCost);
}

TEST(Planner, CutsNoSliverOffATile) {
  // Equal shares would take two blocks off the second.
  const auto is_cut = [](int longest_sliver, int sliver_percent) {
    const Tiling tiling{
        .workers = 2, .cut_cost = 0, .longest_sliver = longest_sliver, .sliver_percent = sliver_percent};
    return blocks_dealt({207 * 64, 213 * 64}, tiling)[0].size() > 1;
  };
  EXPECT_TRUE(is_cut(1, 0));
  EXPECT_FALSE(is_cut(2, 0));
  EXPECT_FALSE(is_cut(1, 1));
}

constexpr Tiling kDearMerges{.workers = 132, .split_cost = 12, .cut_cost = 5, .least_piece = 3};

TEST(Planner, SplitsAFewShortTilesOnceThatGainsMoreThanTheCutsCost) {
  const auto longest_item = [](int blocks) {
    int longest = 0;
    for (const std::vector<int>& items : blocks_dealt(std::vector<int32_t>(8, blocks * 64), kDearMerges))
      longest = std::max(longest, load_of(items, 0));
    return longest;
  };
  EXPECT_EQ(longest_item(4), 4);
  EXPECT_EQ(longest_item(8), 1);
}

TEST(Planner, MovesWholeTilesIfThatIsNearlyAsEvenAsSplitting) {
  // Dealt in pairs, the first workers would get two long ones.
  std::vector<int32_t> lengths(180, 64);
  std::fill_n(lengths.begin(), 60, 6 * 64);
  for (const std::vector<int>& blocks : blocks_dealt(lengths, kDearMerges)) {
    EXPECT_LE(load_of(blocks, 1), 9);
    EXPECT_TRUE(std::ranges::all_of(blocks, [](int count) { return count == 1 || count == 6; }));
  }
}

TEST(Planner, DealsAFewTilesEachByTheirLength) {
  const auto longest_load = [](int tiles, int ranked_keys) {
    std::vector<int32_t> lengths(static_cast<size_t>(tiles));
    for (int index = 0; index < tiles; ++index) lengths[static_cast<size_t>(index)] = 64 * (tiles - index);
    int longest = 0;
    for (const std::vector<int>& blocks :
         blocks_dealt(lengths, {.workers = 10, .cut_cost = 1000, .ranked_keys = ranked_keys}))
      longest = std::max(longest, load_of(blocks, 0));
    return longest;
  };
  EXPECT_EQ(longest_load(14, 1), 14);  // The longest stays alone.
  EXPECT_EQ(longest_load(20, 1), 21);
  EXPECT_GT(longest_load(14, 0), 14);
  EXPECT_LT(longest_load(34, 1), longest_load(34, 0));
  EXPECT_EQ(longest_load(54, 1), longest_load(54, 0));
}

TEST(Planner, KeepsAHeadsTilesTogetherIfTheyShareManyKeys) {
  const auto heads_read_first = [](int ranked_keys) {
    AttentionProblem problem;
    problem.batch.requests = 1;
    problem.heads = problem.kv_heads = 4;
    problem.batch.tokens = problem.batch.queries = problem.batch.max_keys = 13 * 64;
    problem.mask.window = {SlidingWindow::kUnbounded, 0};
    const Tiling tiling{.workers = 5, .cut_cost = 1000, .slack_percent = 100, .ranked_keys = ranked_keys};
    const PlanLayout layout = lay_out_plan(problem, std::array{tiling}, {});
    std::vector<uint8_t> memory(layout.plan_bytes());
    const PlanView view = layout.view(memory.data(), kStamp);
    plan_on_host(problem, layout, memory.data(), kStamp);
    std::set<int> heads;
    for (int worker = 0; worker < view.workers; ++worker)
      heads.insert(view.item(worker, view.items_of(worker).begin).kv_head);
    return heads.size();
  };
  EXPECT_EQ(heads_read_first(400), 1U);
  EXPECT_EQ(heads_read_first(450), 4U);
}

TEST(Planner, LeavesRoomForAMergeByTheKeysThatATileCanSee) {
  const auto can_split = [](int queries, int keys, int64_t window = SlidingWindow::kUnbounded) {
    AttentionProblem problem;
    problem.batch.requests = problem.heads = 1;
    problem.batch.tokens = problem.batch.queries = queries;
    problem.batch.max_keys = keys;
    problem.mask.window = {window, 0};
    return lay_out_plan(problem, std::array{kDearMerges}, {}).merge_capacity() > 0;
  };
  EXPECT_TRUE(can_split(64, 1 << 17));
  EXPECT_FALSE(can_split(64, 1 << 17, 127));
  EXPECT_FALSE(can_split(64, 6 * 64));
  EXPECT_TRUE(can_split(64, 12 * 64));
  EXPECT_FALSE(can_split(100 * 64, 1 << 17, 11 * 64));
  EXPECT_TRUE(can_split(100 * 64, 1 << 17, 11 * 64 + 1));
}

TEST(Planner, LeavesNoRoomForAMergeThatCannotPay) {
  const auto can_split = [](int tokens, int keys, const std::vector<int32_t>& lengths = {}) {
    AttentionProblem problem;
    problem.is_sparse = true;
    problem.batch.requests = problem.batch.tokens = tokens;
    problem.batch.queries = problem.heads = 1;
    problem.batch.max_keys = problem.lists.count = keys;
    if (!lengths.empty()) problem.lists.lengths = array_of(lengths);
    return lay_out_plan(problem, std::array{Tiling{.workers = 132, .split_cost = 4}}, {}).merge_capacity() >
           0;
  };
  EXPECT_FALSE(can_split(128, 2048));
  EXPECT_FALSE(can_split(1, 256));
  EXPECT_TRUE(can_split(1, 2048));
  EXPECT_TRUE(can_split(133, 2048));
  EXPECT_TRUE(can_split(128, 2048, std::vector<int32_t>(128, 2048)));
}

}  // namespace
}  // namespace foveal::core
