// Caches and the choice of tokens through the public API.
#include "host_tensor.h"

namespace foveal::test {
namespace {

using testing::ElementsAre;

struct PackedCase {
  KvFormat format;
  int bytes;
  int width;
};

class PackedCache : public testing::TestWithParam<PackedCase> {};

TEST_P(PackedCache, RowsComeBackAndAreAttendedTo) {
  const auto [format, bytes, width] = GetParam();
  const HostTensor cache(DType::kUInt8, {2, 3, bytes});
  const HostTensor rows(DType::kBFloat16, {3, width},
                        [&, width = width](int64_t index) { return index < width ? 3.0 : -6.0; });
  write_cache(cache, rows, integers({3}, {5, 1, -1}), {.kv_format = format});

  const HostTensor read(DType::kFloat32, {4, width});
  read_cache(cache, integers({4}, {1, 6, 5, -1}), read, {.kv_format = format});
  expect_runs(read, {-6, 0, 3, 0});

  const HostTensor q = filled(DType::kBFloat16, {1, 3, width}, 0);
  const Outputs results(q, 100);
  sparse_attention(q, cache, integers({1, 2}, {1, 5}), results.sparse(),
                   {.value_dim = 100, .kv_format = format});
  expect_runs(results.out, {-1.5F});
}

INSTANTIATE_TEST_SUITE_P(
    Formats, PackedCache,
    testing::Values(PackedCase{KvFormat::kV32Fp8, 656, 576}, PackedCase{KvFormat::kV4Fp8, 584, 512},
                    PackedCase{KvFormat::kV41Fp8, 528, 512}, PackedCase{KvFormat::kV41Fp4, 288, 512},
                    PackedCase{KvFormat::kIndexFp8, 132, 128}, PackedCase{KvFormat::kV32Fp8Nope, 528, 512},
                    PackedCase{KvFormat::kV41Fp8Split, 528, 512},
                    PackedCase{KvFormat::kV41Fp4Split, 288, 512}));

TEST(PlainCache, E4m3HasAScaleForEachHead) {
  const HostTensor cache = filled(DType::kFloat8E4m3, {1, 2, 2, 3}, 0);
  const HostTensor scale = floats({2}, {2, 0.25});
  const HostTensor slots = integers({1}, {1});
  write_cache(cache, filled(DType::kFloat16, {1, 2, 3}, 1), slots, {.scale = scale});
  expect_runs(cache, {0, 0, 0.5F, 4});
  const HostTensor read(DType::kBFloat16, {1, 2, 3});
  read_cache(cache, slots, read, {.scale = scale});
  expect_runs(read, {1});
}

TEST(TopK, OrdersTiesAndPads) {
  const HostTensor scores =
      floats({3, 6}, {1, kNan, 7, 1, -kInfinity, 1, 5, 5, 5, 9, 9, 9, 1, 2, 3, 4, 5, 6});
  const HostTensor indices(DType::kInt32, {3, 4});
  top_k(scores, 4, indices, {.lengths = integers({3}, {5, 3, -1})});
  EXPECT_THAT(indices.values(), ElementsAre(0, 2, 3, 4, 0, 1, 2, -1, -1, -1, -1, -1));
}

TEST(TopK, SeparatesScoresThatDifferInTheirLastBits) {
  const HostTensor scores(DType::kFloat32, {16385},
                          [](int64_t index) { return 1 + static_cast<double>(index) * 0x1p-17; });
  const HostTensor indices(DType::kInt32, {2048});
  std::vector<uint8_t> memory(top_k_workspace_size(scores, 2048), 0xFF);
  top_k(scores, 2048, indices, {}, {.workspace = Workspace{memory.data(), memory.size()}});
  std::vector<float> expected(2048);
  std::iota(expected.begin(), expected.end(), 14337);
  EXPECT_EQ(indices.values(), expected);
}

TEST(TopK, RowsWithoutScoresGiveNoIndices) {
  const HostTensor indices = filled(DType::kInt32, {2, 3}, 7);
  top_k(Tensor(nullptr, DType::kFloat32, {2, 0}), 3, indices);
  expect_runs(indices, {-1});
}

/// Two queries with the heads +1 and -1, and five keys of one element on pages of two, in reverse order.
class Indexer : public testing::Test {
 protected:
  const HostTensor q_{DType::kBFloat16, {1, 2, 2, 1}, {1, -1, 1, -1}};
  const HostTensor weights_ = floats({1, 2, 2}, {1, 10, 1, 0});
  const HostTensor k_{DType::kFloat8E4m3, {3, 2, 1}, {4, kNan, 3, 1, 2, -1}};
  const HostTensor table_ = integers({1, 3}, {2, 1, 0});
  const HostTensor lengths_ = integers({1}, {5});
  const IndexOptions options_{.seqlens_k = lengths_, .page_table = table_, .k_scale = 2.0};
};

TEST_F(Indexer, ScoresAreCausal) {
  const HostTensor scores(DType::kFloat32, {1, 2, 6});
  std::vector<uint8_t> memory(index_scores_workspace_size(q_, k_, weights_, options_), 0xFF);
  index_scores(q_, k_, weights_, scores, options_, {.workspace = Workspace{memory.data(), memory.size()}});
  EXPECT_THAT(scores.values(), ElementsAre(4, 20, 6, 2, -kInfinity, -kInfinity, 4, 0, 6, 2, 8, -kInfinity));
}

TEST_F(Indexer, SelectsSlotsOrPositions) {
  const HostTensor indices(DType::kInt32, {1, 2, 2});
  std::vector<uint8_t> memory(select_tokens_workspace_size(q_, k_, weights_, 2, {options_}), 0xFF);
  select_tokens(q_, k_, weights_, 2, indices, {options_},
                {.workspace = Workspace{memory.data(), memory.size()}});
  EXPECT_THAT(indices.values(), ElementsAre(5, 2, 2, 0));
  select_tokens(q_, k_, weights_, 2, indices, {.index = options_, .slots = false});
  EXPECT_THAT(indices.values(), ElementsAre(1, 2, 2, 4));
}

TEST_F(Indexer, OnlyThePagesThatAQuerySeesMustExist) {
  const HostTensor table = integers({1, 3}, {2, 99, 0});
  HostTensor starts = integers({1, 2}, {0, 4});
  const HostTensor lengths = integers({1, 2}, {2, 5});
  const HostTensor indices(DType::kInt32, {1, 2, 2});
  const SelectOptions options{{.page_table = table, .lengths = lengths, .starts = starts}};
  select_tokens(q_, k_, weights_, 2, indices, options);
  EXPECT_THAT(indices.values(), ElementsAre(4, 5, 0, -1));
  starts.set(1, 3);
  expect_error([&] { select_tokens(q_, k_, weights_, 2, indices, options); },
               "page 99 at entry 1 of request 0");
}

}  // namespace
}  // namespace foveal::test
