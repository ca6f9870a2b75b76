// Plans and workspaces through the public API.
#include "host_tensor.h"

namespace foveal::test {
namespace {

/// Two decoding requests. Value row j is filled with j, counting through both.
class Planned : public testing::Test {
 protected:
  void run(const Context& context = {}) { attention(q_, kv_, kv_, results_.dense(), options_, context); }
  size_t workspace_size() const { return attention_workspace_size(q_, kv_, kv_, {}, options_); }

  const HostTensor q_ = filled(DType::kFloat32, {2, 1, 4, 3}, 0);
  const HostTensor kv_ = counting_rows(DType::kFloat32, {2, 1000, 1, 3});
  HostTensor lengths_ = integers({2}, {1000, 65});
  const Outputs results_{q_, 3};
  AttentionOptions options_{.seqlens_k = lengths_};
};

TEST_F(Planned, AWorkspaceMayHoldAnythingAtAnyAlignment) {
  options_.splits = 3;
  const size_t bytes = workspace_size();
  std::vector<uint8_t> memory(bytes + 1, 0xFF);
  run({.workspace = Workspace{memory.data() + 1, bytes}});
  expect_runs(results_.out, {499.5F, 1032}, 1e-3F);
}

TEST_F(Planned, AWorkspaceOneByteShortIsRefusedBeforeAnythingIsWritten) {
  std::vector<uint8_t> memory(workspace_size() - 1, 0xFF);
  expect_error([&] { run({.workspace = Workspace{memory.data(), memory.size()}}); }, "workspace: got");
  EXPECT_THAT(memory, testing::Each(0xFF));
  EXPECT_THAT(results_.out.bytes(), testing::Each(0xFF));
}

TEST_F(Planned, AWorkspaceMustNotOverlapAnArgument) {
  std::vector<float> memory(workspace_size());
  const Context context{.workspace = Workspace{memory.data(), memory.size()}};
  expect_error(
      [&] {
        attention(Tensor(memory.data(), q_.dtype, q_.shape), kv_, kv_, results_.dense(), options_, context);
      },
      "workspace: got memory that overlaps q");
}

TEST_F(Planned, TheWorkspaceSizeNeedsNoMemory) {
  const Tensor kv(nullptr, kv_.dtype, kv_.shape);
  EXPECT_EQ(attention_workspace_size(Tensor(nullptr, q_.dtype, q_.shape), kv, kv, {},
                                     {.seqlens_k = Tensor(nullptr, DType::kInt32, {2})}),
            workspace_size());
}

TEST_F(Planned, APlanServesEveryScheduleAndLaterLengths) {
  for (const Schedule schedule : {Schedule::kGrid, Schedule::kPersistent, Schedule::kPerHead}) {
    lengths_.set(1, 65);
    const Plan made = plan(q_, kv_, kv_, {.seqlens_k = lengths_, .splits = 2}, schedule);
    EXPECT_EQ(made.schedule(), schedule);
    EXPECT_STREQ(made.kernel(), attention_kernel(q_, kv_, kv_));
    lengths_.set(1, 201);
    options_.plan = &made;
    run();
    expect_runs(results_.out, {499.5F, 1100}, 1e-3F);
  }
}

TEST_F(Planned, APlanShowsItsItemsAndIsUpdatedInPlace) {
  const auto pairs_in = [](const Plan& made) {
    int pairs = 0;
    for (const PlanItem& item : made.items()) {
      EXPECT_GT(made.loads().at(static_cast<size_t>(item.worker)), 0);
      pairs += (item.row_end - item.row_begin) * (item.key_end - item.key_begin);
    }
    return pairs;
  };
  std::vector<uint8_t> memory(plan_workspace_size(q_, kv_, kv_, options_));
  const Context context{.workspace = Workspace{memory.data(), memory.size()}};
  const Plan first = plan(q_, kv_, kv_, options_, Schedule::kAuto, context);
  EXPECT_EQ(pairs_in(first), 4 * 1065);
  lengths_.set(0, 10);
  plan(q_, kv_, kv_, options_, Schedule::kAuto, context);
  EXPECT_EQ(pairs_in(first), 4 * 75);
}

TEST_F(Planned, APlanForOtherShapesOrOptionsIsRefused) {
  const Plan made = plan(q_, kv_, kv_, options_);
  const auto call = [&](const Tensor& kv, AttentionOptions options) {
    options.plan = &made;
    return [&, kv, options] { attention(q_, kv, kv, results_.dense(), options); };
  };
  expect_error(call(Tensor(kv_.data, kv_.dtype, {2, 500, 1, 3}), {}),
               "most keys = 1000; expected most keys = 500");
  expect_error(call(kv_, {.window = {5, -1}}), "left window");
  expect_error(call(kv_, {.splits = 4}), "splits = none; expected splits = 4");
  expect_error(call(kv_, {.batch_invariant = true}), "batch_invariant");
}

TEST(SparsePlan, IsReusedWithOtherIndices) {
  const HostTensor q = filled(DType::kFloat16, {1, 2, 8}, 0);
  const HostTensor kv = counting_rows(DType::kFloat16, {10, 8});
  const Plan made = plan(q, kv, filled(DType::kInt32, {1, 700}, 1), SparseAttentionOptions{.splits = 4});
  const Outputs results(q, 8);
  sparse_attention(q, kv, filled(DType::kInt64, {1, 700}, 9), results.sparse(), {.plan = &made});
  expect_runs(results.out, {9});
}

}  // namespace
}  // namespace foveal::test
