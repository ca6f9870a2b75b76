// Attention through the public API. Unless a test says otherwise, q is 0 and value row j is filled with j.
#include <cmath>
#include <limits>

#include "host_tensor.h"

namespace foveal::test {
namespace {

using std::log;

class Attention : public testing::TestWithParam<DType> {
 protected:
  HostTensor zeros(const Dims& shape) const { return filled(GetParam(), shape, 0); }
  HostTensor counting(const Dims& shape) const { return counting_rows(GetParam(), shape); }
  /// One rounding of a value below 8.
  float rounding() const { return GetParam() == DType::kFloat32 ? 1e-5F : 1.0F / 32; }
};

TEST_P(Attention, SparseSkipsInvalidIndicesAndCountsRepeats) {
  const HostTensor q = zeros({3, 5, 19});
  HostTensor kv = counting({4, 3, 19});
  for (int column = 0; column < 19; ++column) kv.set(column, kNan);
  const HostTensor indices = integers({3, 4}, {5, -1, 7, 12, -2147483648.0, 2147483647, -1, -1, 2, 2, 8, 0});
  const HostTensor lengths = integers({3}, {4, 4, 3});
  const Outputs results(q, 7);
  sparse_attention(q, kv, indices, results.sparse(), {.lengths = lengths, .value_dim = 7});
  expect_runs(results.out, {6, 0, 4}, rounding());
  expect_runs(results.lse, {log(2.0F), -kInfinity, log(3.0F)});
  expect_runs(results.max_logits, {0, -kInfinity, 0});
}

TEST_P(Attention, SparseJoinsTwoCachesAndASink) {
  const HostTensor q = zeros({1, 1, 2, 8});
  const HostTensor kv = counting({9, 8});
  const HostTensor extra = counting({5, 2, 1, 8});
  const HostTensor indices = integers({1, 1, 1}, {2});
  const HostTensor extra_indices(DType::kInt64, {1, 1, 3}, {9, 4294967297.0, 1});
  const HostTensor sink = floats({2}, {-kInfinity, log(3.0)});
  const Outputs results(q, 8);
  sparse_attention(q, kv, indices, results.sparse(),
                   {.sink = sink, .extra_kv = extra, .extra_indices = extra_indices, .splits = 2});
  expect_runs(results.out, {4, 2}, rounding());
  expect_runs(results.lse, {log(3.0F)});
}

TEST_P(Attention, StalePagesAndTableEntriesAreNeverRead) {
  const HostTensor q = zeros({1, 1, 3, 5});
  HostTensor cache = counting({4, 4, 1, 5});
  for (int index = 13 * 5; index < 16 * 5; ++index) cache.set(index, kNan);
  HostTensor table = integers({1, 6}, {0, 1, 2, 3, 2147480000, -7});
  const HostTensor lengths = integers({1}, {13});
  const Outputs results(q, 5);
  attention(q, cache, cache, results.dense(), {.seqlens_k = lengths, .page_table = table});
  expect_runs(results.out, {6}, rounding());
  expect_runs(results.lse, {log(13.0F)});

  table.set(0, 2147480000);  // It lies before the window.
  attention(q, cache, {}, results.dense(), {.seqlens_k = lengths, .page_table = table, .window = {8, 0}});
  expect_runs(results.out, {8}, rounding());
}

TEST_P(Attention, RaggedRequestsAndTheTokensAroundThem) {
  const HostTensor q = zeros({6, 2, 3});
  const HostTensor kv = counting({7, 1, 3});
  const HostTensor query_offsets = integers({4}, {1, 4, 4, 5});
  const HostTensor key_offsets(DType::kInt64, {4}, {0, 2, 3, 7});
  const Outputs results(q, 3);
  attention(q, kv, kv, results.dense(),
            {.cu_seqlens_q = query_offsets, .cu_seqlens_k = key_offsets, .causal = true});
  expect_runs(results.out, {0, 0, 0, 0.5F, 4.5F, 0}, rounding());
  expect_runs(results.lse, {-kInfinity, -kInfinity, 0, log(2.0F), log(4.0F), -kInfinity});
}

TEST_P(Attention, AlibiWholeAndAsTwoMergedPieces) {
  const HostTensor q = zeros({1, 1, 1, 4});
  const HostTensor kv = counting({1, 3, 1, 4});
  const HostTensor slopes = floats({1}, {log(2.0)});
  const Outputs whole(q, 4);
  attention(q, kv, kv, whole.dense(), {.causal = true, .alibi_slopes = slopes});
  expect_runs(whole.out, {10.0F / 7}, rounding());
  expect_runs(whole.lse, {log(1.75F)});

  const Tensor head(kv.data, kv.dtype, {1, 2, 1, 4});
  const Tensor tail(kv[0][2].data, kv.dtype, {1, 1, 1, 4});
  const Outputs first(q, 4);
  const Outputs second(q, 4);
  attention(q, head, head, first.dense(), {.q_offset = 2, .causal = true, .alibi_slopes = slopes});
  attention(q, tail, tail, second.dense(), {.q_offset = 0, .causal = true, .alibi_slopes = slopes});
  const Outputs merged(q, 4);
  merge(std::vector<Tensor>{first.out, second.out}, std::vector<Tensor>{first.lse, second.lse},
        merged.dense());
  expect_runs(merged.out, {10.0F / 7}, rounding());
  expect_runs(merged.lse, {log(1.75F)});
}

TEST_P(Attention, WindowsAndOffsetsFarBeyondAnyLength) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  const HostTensor q = zeros({1, 1, 1, 2});
  const HostTensor kv = counting({1, 8, 1, 2});
  const Outputs results(q, 2);
  attention(q, kv, kv, results.dense(), {.causal = true, .window = {3, kHuge}});
  expect_runs(results.out, {5.5F}, rounding());
  attention(q, kv, kv, results.dense(), {.q_offset = kHuge, .causal = true, .window = {kHuge, kHuge}});
  expect_runs(results.out, {3.5F}, rounding());
  attention(q, kv, kv, results.dense(), {.q_offset = -kHuge - 1, .causal = true});
  expect_runs(results.lse, {-kInfinity});
}

TEST_P(Attention, RangesAMaskAndUnusedQueries) {
  const HostTensor q = zeros({1, 3, 2, 5});
  const HostTensor cache = counting({1, 8, 1, 5});
  const HostTensor used = integers({1}, {2});
  const HostTensor ranges = integers({1, 3, 2}, {-9, 3, 5, 99, 0, 8});
  const HostTensor mask = floats({1, 3, 1, 2}, {0, 0, -kInfinity, 0, 0, 0});
  const Outputs results(q, 5);
  attention(q, cache, cache, results.dense(), {.seqlens_q = used, .key_ranges = ranges, .mask = mask});
  expect_runs(results.out, {1, 6, 0}, rounding());
  expect_runs(results.lse, {log(3.0F), log(2.0F), -kInfinity});
}

TEST_P(Attention, E4m3ScalesApplyToScoresAndValues) {
  const HostTensor q = filled(GetParam(), {1, 1, 2, 1}, 1);
  const HostTensor kv(DType::kFloat8E4m3, {1, 2, 2, 1}, {0, 0, 1, 1});
  const HostTensor k_scale = floats({2}, {log(3.0), log(7.0)});
  const Outputs results(q, 1);
  attention(q, kv, kv, results.dense(), {.k_scale = k_scale, .v_scale = 8.0});
  expect_runs(results.out, {6, 7}, rounding());
  attention(q, kv, {}, results.dense(), {.k_scale = log(3.0)});
  expect_runs(results.out, {0.75F * log(3.0F)}, rounding());
}

TEST_P(Attention, AStridedQueryAndATransposedOutput) {
  // Head h's query is (h, 0), among NaN; the keys are (0, 0) and (1, 1).
  const HostTensor memory(GetParam(), {2, 4}, {0, kNan, 0, kNan, 1, kNan, 0, kNan});
  const Tensor q(memory.data, memory.dtype, {1, 3, 2, 2}, {0, 0, 4, 2});
  const HostTensor kv = counting({1, 2, 1, 2});
  const HostTensor head_major(GetParam(), {2, 3, 2});
  const Outputs results(q, 2);
  attention(q, kv, kv, {Tensor(head_major.data, q.dtype, q.shape, {-5, 2, 6, 1}), results.lse},
            {.scale = log(3.0)});
  expect_runs(head_major, {0.5F, 0.75F}, rounding());
}

TEST_P(Attention, CallsWithoutKeysOrQueriesSucceed) {
  const HostTensor q = zeros({2, 1, 3, 4});
  const Outputs dense(q, 4);
  attention(q, Tensor(nullptr, q.dtype, {2, 0, 1, 4}), {}, dense.dense());
  expect_runs(dense.out, {0});
  expect_runs(dense.lse, {-kInfinity});

  const Outputs sparse(q, 4);
  sparse_attention(q, Tensor(nullptr, q.dtype, {0, 4}), integers({2, 1, 1}, {0, 1}), sparse.sparse());
  expect_runs(sparse.out, {0});
  expect_runs(sparse.max_logits, {-kInfinity});

  const Tensor no_q(nullptr, q.dtype, {0, 1, 3, 4});
  const Tensor no_k(nullptr, q.dtype, {0, 9, 1, 4});
  const Plan empty = plan(no_q, no_k, {}, AttentionOptions{});
  EXPECT_TRUE(empty.items().empty());
  attention(no_q, no_k, {}, Outputs(no_q, 4).dense(), {.plan = &empty});
}

INSTANTIATE_TEST_SUITE_P(Types, Attention,
                         testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));

TEST(Dropout, AttentionAppliesTheMaskThatIsReturned) {
  constexpr int kKeys = 37;
  const HostTensor q = filled(DType::kFloat32, {1, 3, 2, kKeys}, 0);
  const HostTensor identity(DType::kFloat32, {1, kKeys, 1, kKeys},
                            [](int64_t index) { return index % (kKeys + 1) == 0 ? 1.0 : 0.0; });
  const HostTensor seed(DType::kInt64, {1}, std::vector<double>{5});
  const Outputs results(q, kKeys);
  attention(q, identity, identity, results.dense(), {.dropout = 0.5, .seed = seed, .split_size = 10});

  const HostTensor mask(DType::kBool, {1, 1, 1, kKeys - 3});
  dropout_mask(mask, {.dropout = 0.5, .seed = 5, .first_head = 1, .first_query = 2, .first_key = 3});
  ASSERT_THAT(mask.bytes(), testing::IsSupersetOf({0, 1}));
  const auto* const row = static_cast<const float*>(results.out[0][2][1].data);
  for (size_t key = 3; key < kKeys; ++key) EXPECT_NEAR(row[key], mask.bytes()[key - 3] * 2.0 / kKeys, 1e-6);
}

TEST(Merge, JoinsPartsAndIgnoresEmptyOnes) {
  const HostTensor outs = floats({3, 2, 1}, {0, kNan, kNan, kNan, 10, kNan});
  const HostTensor lses = floats({3, 2}, {1, -kInfinity, kInfinity, -kInfinity, 3, kInfinity});
  const std::vector<Tensor> out_parts = {outs[0], outs[1], outs[2]};
  const std::vector<Tensor> lse_parts = {lses[0], lses[1], lses[2]};
  const Outputs results(Tensor(nullptr, DType::kBFloat16, {2, 1}), 1);
  merge(out_parts, lse_parts, results.dense(), {.base = LogBase::kTwo});
  expect_runs(results.out, {8, 0});
  expect_runs(results.lse, {std::log2(10.0F), -kInfinity});
}

}  // namespace
}  // namespace foveal::test
