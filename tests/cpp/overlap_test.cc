#include "api/overlap.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace foveal::api {
namespace {

std::multiset<const float*> elements_of(const Tensor& view) {
  std::multiset<const float*> elements;
  for (int64_t row = 0; row < view.shape[0]; ++row) {
    for (int64_t column = 0; column < view.shape[1]; ++column) {
      elements.insert(static_cast<const float*>(view[row][column].data));
    }
  }
  return elements;
}

TEST(Overlap, IsNeverMissed) {
  std::array<float, 256> memory{};
  std::mt19937 random(1);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  const auto draw = [&] {
    return Tensor(memory.data() + between(120, 135), DType::kFloat32, {between(1, 4), between(1, 4)},
                  {between(-12, 12), between(-3, 3)});
  };
  for (int round = 0; round < 20000; ++round) {
    const Tensor first = draw();
    const Tensor second = draw();
    const auto ours = elements_of(first);
    const auto theirs = elements_of(second);
    for (const float* element : ours) {
      ASSERT_TRUE(ours.count(element) == 1 || overlaps_itself(first)) << round;
      ASSERT_TRUE(!theirs.contains(element) || overlap(first, second)) << round;
    }
  }
}

TEST(Overlap, SlicesOfOneBufferAreApart) {
  std::array<float, 240> memory{};
  const auto slice = [&](int offset, const Dims& shape, const Dims& strides) {
    return Tensor(memory.data() + offset, DType::kFloat32, shape, strides);
  };
  // Of [5, 6, 8]: halves of each row, thirds of each token's heads, and a transpose.
  EXPECT_FALSE(overlap(slice(0, {5, 6, 4}, {48, 8, 1}), slice(4, {5, 6, 4}, {48, 8, 1})));
  EXPECT_FALSE(overlap(slice(32, {5, 2, 8}, {48, 8, 1}), slice(0, {5, 4, 8}, {48, 8, 1})));
  EXPECT_FALSE(overlaps_itself(slice(0, {6, 5, 8}, {8, 48, 1})));
}

}  // namespace
}  // namespace foveal::api
