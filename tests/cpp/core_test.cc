// The small shared concepts: division, Philox, the mask, the softmax state and the order of scores.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "core/attention_problem.h"
#include "core/selection_problem.h"

namespace foveal::core {
namespace {

using testing::ElementsAre;

TEST(Divisor, DividesExactlyAroundEveryKindOfBoundary) {
  std::mt19937 random(1);
  std::vector<int> divisors = {kMaxInt, kMaxInt - 1};
  for (int value = 1; value <= 2048; ++value) divisors.push_back(value);
  for (int bit = 11; bit < 31; ++bit)
    divisors.insert(divisors.end(), {(1 << bit) - 1, 1 << bit, (1 << bit) + 1});
  for (int count = 0; count < 2000; ++count) divisors.push_back(static_cast<int>(random() % kMaxInt) + 1);
  for (const int value : divisors) {
    const Divisor divisor(value);
    const int last_multiple = kMaxInt / value * value;
    for (const int number :
         {0, value - 1, value, last_multiple - 1, last_multiple, kMaxInt, static_cast<int>(random() >> 1)}) {
      ASSERT_EQ(divisor.quotient(number), number / value) << number << " / " << value;
      ASSERT_EQ(divisor.remainder(number), number % value) << number << " % " << value;
    }
  }
}

TEST(Divisor, AnEmptyAxisDividesAsOne) { EXPECT_EQ(Divisor(0).quotient(7), 7); }

// The known-answer vectors of Random123's philox4x32_10.
TEST(Philox, MatchesThePublishedVectors) {
  EXPECT_THAT(philox({{0, 0, 0, 0}}, 0).words, ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(philox({{~0U, ~0U, ~0U, ~0U}}, ~uint64_t{0}).words,
              ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
  EXPECT_THAT(philox({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0x299f31d0a4093822).words,
              ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST(Dropout, KeepsItsShare) {
  Dropout dropout;
  dropout.set_rate(0.25);
  int kept = 0;
  for (int key = 0; key < 100000; ++key) kept += dropout.keeps(1, 2, 3, key) ? 1 : 0;
  EXPECT_NEAR(kept, 75000, 600);  // Over four standard deviations.
  EXPECT_FLOAT_EQ(dropout.gain, 4.0F / 3);
}

void expect_ranges_match_definition(const Mask& mask, const Request& request, Range queries) {
  for (int key = -1; key <= request.keys; ++key) {
    int seen = 0;
    for (int query = queries.begin; query < queries.end; ++query) {
      const int64_t position = request.q_offset + query;
      const bool visible = key >= 0 && key < request.keys && position - mask.window.left <= key &&
                           key <= position + mask.window.right;
      ASSERT_EQ(mask.keys_of(request, query).contains(key), visible);
      seen += visible ? 1 : 0;
    }
    ASSERT_EQ(mask.keys_of_any(request, queries).contains(key), seen > 0);
    ASSERT_EQ(mask.keys_of_all(request, queries).contains(key), seen == queries.size());
  }
}

TEST(Mask, RangesMatchTheDefinition) {
  constexpr int64_t kFar = SlidingWindow::kUnbounded / 2;
  const std::vector<int64_t> sides = {0, 1, 3, 20, kFar, SlidingWindow::kUnbounded};
  for (const int64_t left : sides) {
    for (const int64_t right : sides) {
      for (const int64_t offset : std::vector<int64_t>{-kFar, -9, -2, 0, 3, 8, 30, kFar}) {
        SCOPED_TRACE(testing::Message() << "window " << left << ", " << right << " at " << offset);
        const Request request{.queries = 6, .keys = 9, .q_offset = offset};
        for (const Range queries : {Range{0, 1}, Range{0, 6}, Range{2, 5}}) {
          expect_ranges_match_definition({.window = {left, right}}, request, queries);
        }
      }
    }
  }
}

TEST(SoftmaxState, MergesAndFinishes) {
  SoftmaxState state;
  state.merge({});
  EXPECT_EQ(state.finish(kInfinity).factor, 0);
  EXPECT_EQ(state.finish(-kInfinity).lse, -kInfinity);

  state.merge({.max = 1, .sum = 1, .peak = 1});
  state.merge({.max = 2, .sum = 2, .peak = 3});  // A stale maximum.
  EXPECT_FLOAT_EQ(state.finish(-kInfinity).lse, std::log(10.0F));
  EXPECT_FLOAT_EQ(state.finish(-kInfinity).max_logit, std::log(8.0F));
  EXPECT_FLOAT_EQ(state.finish(-kInfinity).factor, 0.4F);
  EXPECT_FLOAT_EQ(state.finish(std::log(10.0F)).factor, 0.2F);
  EXPECT_EQ(state.finish(kInfinity).factor, 0);
}

TEST(RankKey, OrdersScoresWithNanLowest) {
  const std::vector<float> rising = {not_a_number(), -kInfinity, -1, -1e-45F, 0, 1e-45F, 1, kInfinity};
  for (size_t index = 1; index < rising.size(); ++index) {
    EXPECT_LT(rank_key(rising[index - 1]), rank_key(rising[index])) << rising[index];
  }
  EXPECT_EQ(rank_key(-0.0F), rank_key(0.0F));
  EXPECT_EQ(rank_key(-not_a_number()), rank_key(not_a_number()));
}

}  // namespace
}  // namespace foveal::core
