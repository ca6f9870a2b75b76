// The matrix unit's path on any CPU: the layout of its operands, and whole calls on a model of AMX.
#include <cmath>
#include <random>
#include <utility>

#include "amx_model.h"
#include "cpu/routines.h"
#include "host_tensor.h"

namespace foveal::test {
namespace {

using cpu::kMatrixDepth;
using cpu::kMatrixRows;
using cpu::MatrixTile;
using testing::ElementsAreArray;

constexpr DType kBf16 = DType::kBFloat16;

uint16_t left_element(const MatrixTile& tile, int row, int depth) {
  return tile.pairs[row][depth / 2] >> (depth % 2 * 16);
}

uint16_t right_element(const MatrixTile& tile, int depth, int column) {
  return tile.pairs[depth / 2][column] >> (depth % 2 * 16);
}

/// Sixteen rows of two steps, in which every element is different.
class Operands : public testing::Test {
 protected:
  static constexpr int kWidth = 2 * kMatrixDepth;

  Operands() {
    for (int row = 0; row < kMatrixRows; ++row) {
      std::iota(codes_[row], codes_[row] + kWidth, 0x3000 + row * kWidth);
      rows_[row] = reinterpret_cast<const uint8_t*>(codes_[row]);
    }
  }

  bool pack_values(int first_pair) {
    return routines_.pack_values(rows_, kWidth, 0x1p-56F, tiles_, 2, first_pair, prefetcher_);
  }

  const cpu::Routines& routines_ = cpu::routines();
  cpu::Prefetcher prefetcher_{};
  uint16_t codes_[kMatrixRows][kWidth];
  cpu::Bf16Rows rows_;
  MatrixTile tiles_[8] = {};
};

TEST_F(Operands, KeysAreLeftAndQueriesRight) {
  routines_.pack_keys(rows_, 2, tiles_, prefetcher_);
  routines_.pack_queries(rows_, 2, tiles_ + 2);
  for (int row = 0; row < kMatrixRows; ++row) {
    for (int depth = 0; depth < kWidth; ++depth) {
      const int step = depth / kMatrixDepth;
      ASSERT_EQ(left_element(tiles_[step], row, depth % kMatrixDepth), codes_[row][depth]);
      ASSERT_EQ(right_element(tiles_[2 + step], depth % kMatrixDepth, row), codes_[row][depth]);
    }
  }
}

TEST_F(Operands, ValuesFillHalfOfEachTile) {
  EXPECT_TRUE(pack_values(8));
  for (int key = 0; key < kMatrixDepth; ++key) {
    for (int column = 0; column < kWidth; ++column) {
      ASSERT_EQ(right_element(tiles_[column / kMatrixRows * 2], key, column % kMatrixRows),
                key < 16 ? 0 : codes_[key - 16][column]);
    }
  }
}

TEST_F(Operands, TinyValuesAreNoticedAnywhere) {
  for (int i = 0; i < kMatrixRows * kWidth; ++i) {
    uint16_t& code = codes_[i / kWidth][i % kWidth];
    for (const float value : {0x1p-133F, -0x1.FEp-57F, 0x1p-56F, -0.0F}) {
      code = core::to_bf16(value);
      const bool fits = value == 0 || value == 0x1p-56F;
      ASSERT_EQ(pack_values(0), fits) << value << " at " << i;
      ASSERT_EQ(routines_.is_within(codes_, kMatrixRows * kWidth, 0x1p-56F, 1), fits) << value << " at " << i;
    }
  }
  codes_[3][5] = core::to_bf16(-2);
  EXPECT_FALSE(routines_.is_within(codes_, kMatrixRows * kWidth, 0x1p-56F, 1));
}

TEST_F(Operands, TwoPartsKeepSixteenBitsOfAWeight) {
  constexpr int kPitch = 2 * kMatrixRows;
  std::vector<float> weights(kWidth * kPitch);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<float>(0xFFFF - 31 * i) * 0x1p-16F;
  std::memcpy(tiles_, weights.data(), sizeof(tiles_));
  routines_.pack_weights(reinterpret_cast<float*>(tiles_), kPitch, 2);
  for (int row = 0; row < kPitch; ++row) {
    for (int key = 0; key < kWidth; ++key) {
      const MatrixTile* const parts = tiles_ + (key / kMatrixDepth * 2 + row / kMatrixRows) * 2;
      const auto part = [&](int index) {
        return core::from_bf16(left_element(parts[index], row % kMatrixRows, key % kMatrixDepth));
      };
      ASSERT_EQ(part(0) + part(1), weights[key * kPitch + row]);
    }
  }
}

HostTensor normal(DType type, const Dims& shape, unsigned seed, int exponent = 0) {
  std::mt19937 engine(seed);
  std::normal_distribution<double> distribution;
  return {type, shape, [&](int64_t) { return std::ldexp(distribution(engine), exponent); }};
}

/// Runs each call in fp32 and on the model. The parameter says whether the model takes the values too, as AMX
/// does, or only the scores, like AVX-512 BF16.
class OnTheModel : public testing::TestWithParam<bool> {
 protected:
  OnTheModel() {
    if (!GetParam()) model_.add_values = nullptr;
  }
  ~OnTheModel() override { cpu::matrix_unit() = real_; }

  template <class Call>
  auto both_ways(const Call& call) {
    cpu::matrix_unit() = nullptr;
    auto in_fp32 = call();
    cpu::matrix_unit() = &model_;
    AmxModel::products = 0;
    auto modelled = call();
    EXPECT_GT(AmxModel::products, 0);
    return std::pair(std::move(modelled), std::move(in_fp32));
  }

  /// Results in bf16 differ by one place at most, and seldom, unless weights were rounded.
  static void expect_alike(const std::pair<Outputs, Outputs>& results) {
    const std::vector<float> actual = results.first.out.values();
    const std::vector<float> expected = results.second.out.values();
    double distance = 0;
    double size = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      distance += std::pow(double{actual[i]} - expected[i], 2);
      size += std::pow(double{expected[i]}, 2);
    }
    EXPECT_LT(std::sqrt(distance), 5e-4 * std::sqrt(size));
    EXPECT_THAT(results.first.lse.values(),
                testing::Pointwise(testing::FloatNear(2e-5F), results.second.lse.values()));
  }

  void check_dense(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {}) {
    expect_alike(both_ways([&] {
      Outputs results(q, v.shape[-1]);
      attention(q, k, v, results.dense(), options);
      return results;
    }));
  }

  std::pair<std::vector<float>, std::vector<float>> scores_of(const Tensor& q, const Tensor& k,
                                                              const Tensor& weights,
                                                              const IndexOptions& options = {}) {
    return both_ways([&] {
      const HostTensor scores(DType::kFloat32, {q.shape[0], k.shape[0]});
      index_scores(q, k, weights, scores, options);
      return scores.values();
    });
  }

 private:
  const cpu::MatrixUnit* real_ = cpu::matrix_unit();
  cpu::MatrixUnit model_ = kModelledAmx;
};

TEST_P(OnTheModel, EveryShapeOfPanelAndRow) {
  for (const int heads : {9, 16, 17, 48}) {
    for (const auto& [key_dim, value_dim] : {std::pair(64, 64), {1, 48}, {75, 7}, {32, 97}}) {
      SCOPED_TRACE(testing::Message() << heads << " heads of " << key_dim << " and " << value_dim);
      check_dense(normal(kBf16, {1, 1, 2 * heads, key_dim}, 1), normal(kBf16, {1, 149, 2, key_dim}, 2),
                  normal(kBf16, {1, 149, 2, value_dim}, 3), {.splits = 1 + heads % 2});
    }
  }
}

TEST_P(OnTheModel, WindowsModifiersAndDropout) {
  const HostTensor q = normal(kBf16, {1, 150, 2, 32}, 1);
  const HostTensor slopes = floats({2}, {0.01, 0.3});
  for (const DType type : {kBf16, DType::kFloat8E4m3}) {
    const HostTensor k = normal(type, {1, 201, 1, 32}, 2);
    const HostTensor v = normal(type, {1, 201, 1, 32}, 3);
    check_dense(q, k, v, {.scale = -0.3, .causal = true});
    check_dense(q, k, v, {.window = {45, 3}, .softcap = 2, .alibi_slopes = slopes, .dropout = 0.25});
  }
}

TEST_P(OnTheModel, RowsLongEnoughToSetSumsAside) {
  const HostTensor kv = normal(kBf16, {1, 9000, 1, 32}, 2);
  check_dense(normal(kBf16, {1, 1, 16, 32}, 1), kv, kv, {.splits = 1});
}

TEST_P(OnTheModel, ListsOfAPackedCacheAndAPlainOne) {
  const HostTensor q = normal(kBf16, {2, 20, 576}, 1);
  const HostTensor plain = normal(kBf16, {64, 576}, 2);
  const HostTensor packed(DType::kUInt8, {4, 16, 656});
  write_cache(packed, plain, HostTensor(DType::kInt32, {64}, [](int64_t i) { return 63.0 - i; }),
              {.kv_format = KvFormat::kV32Fp8});
  const HostTensor indices(DType::kInt32, {2, 83}, [](int64_t i) { return i * 37 % 70 - 2.0; });
  expect_alike(both_ways([&] {
    Outputs results(q, 512);
    sparse_attention(q, packed, indices, results.sparse(),
                     {.kv_format = KvFormat::kV32Fp8, .extra_kv = plain, .extra_indices = indices});
    return results;
  }));
}

TEST_P(OnTheModel, NumbersThatTheUnitWouldFlushOrOverflow) {
  struct Exponents {
    int q, k, v;
  };
  for (const Exponents of :
       {Exponents{0, 0, -124}, {0, 0, 125}, {-126, 124, 0}, {124, -126, 0}, {64, 60, 0}, {-62, -62, 0}}) {
    SCOPED_TRACE(testing::Message() << of.q << ", " << of.k << ", " << of.v);
    check_dense(normal(kBf16, {1, 1, 16, 32}, 1, of.q), normal(kBf16, {1, 70, 1, 32}, 2, of.k),
                normal(kBf16, {1, 70, 1, 32}, 3, of.v), {.scale = std::ldexp(1, -3 - of.q - of.k)});
  }
}

/// The sum is subnormal after the first block.
TEST_P(OnTheModel, ASubnormalSumOutlastsLaterBlocks) {
  const HostTensor q = filled(kBf16, {1, 1, 16, 32}, 1);
  const HostTensor k(kBf16, {1, 256, 1, 32}, [](int64_t i) { return i < 32 ? 0 : -8; });
  const HostTensor v(kBf16, k.shape, [](int64_t i) { return i < 32 ? 0x1p-130 : 0; });
  check_dense(q, k, v, {.splits = 1});
}

/// Small whole numbers, so that every score is exact.
HostTensor whole(DType type, const Dims& shape, int exponent = 0) {
  std::mt19937 engine(shape[0]);
  return {type, shape, [&](int64_t) { return std::ldexp(static_cast<int>(engine() % 5) - 2, exponent); }};
}

TEST_P(OnTheModel, IndexScores) {
  const HostTensor starts = integers({3}, {0, 37, 140});
  for (const DType type : {kBf16, DType::kFloat8E4m3}) {
    for (const auto& [heads, dim] : {std::pair(9, 128), {64, 128}, {53, 40}}) {
      const auto [actual, expected] = scores_of(whole(type, {3, heads, dim}), whole(type, {301, dim}),
                                                whole(DType::kFloat32, {3, heads}), {.starts = starts});
      EXPECT_THAT(actual, ElementsAreArray(expected));
    }
  }
}

TEST_P(OnTheModel, IndexScoresOfASubnormalQueryAndKey) {
  HostTensor q = whole(kBf16, {3, 20, 32}, 40);
  HostTensor k = whole(kBf16, {150, 32}, 40);
  for (int i = 0; i < 20 * 32; ++i) q.set(20 * 32 + i, 0x1p-130);
  for (int i = 0; i < 32; ++i) k.set(133 * 32 + i, 0x1p-130);
  k.set(5, kInfinity);
  const auto [actual, expected] = scores_of(q, k, filled(DType::kFloat32, {3, 20}, 1));
  EXPECT_THAT(actual, testing::Pointwise(testing::NanSensitiveFloatEq(), expected));
  EXPECT_GT(actual[133], 0);
}

INSTANTIATE_TEST_SUITE_P(Products, OnTheModel, testing::Bool(),
                         [](const auto& info) { return info.param ? "Both" : "ScoresAlone"; });

}  // namespace
}  // namespace foveal::test
