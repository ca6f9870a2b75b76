// A refusal names the argument, what was given and what is expected, and writes nothing.
#include "host_tensor.h"

namespace foveal::test {
namespace {

class BadInput : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_THAT(results_.out.bytes(), testing::Each(0xFF));
    EXPECT_THAT(results_.lse.bytes(), testing::Each(0xFF));
  }

  template <class Exception = ValueError>
  void refuses(const Tensor& q, const Tensor& k, const AttentionOptions& options, const char* words) {
    expect_error<Exception>([&] { attention(q, k, {}, results_.dense(), options); }, words);
  }
  template <class Exception = ValueError>
  void refuses(const AttentionOptions& options, const char* words) {
    refuses<Exception>(q_, k_, options, words);
  }
  void refuses_out(const Tensor& out, const char* words) {
    expect_error([&] { attention(q_, k_, {}, {out, results_.lse}); }, words);
  }

  /// Every element is the first of `k_`.
  Tensor shaped(const Dims& shape, DType type = DType::kBFloat16) const {
    Dims strides;
    for (int axis = 0; axis < shape.rank(); ++axis) strides.push_back(axis + 1 == shape.rank() ? 1 : 0);
    return {k_.data, type, shape, strides};
  }

  const HostTensor q_ = filled(DType::kBFloat16, {2, 3, 4, 8}, 0);
  const HostTensor k_ = filled(DType::kBFloat16, {2, 5, 2, 8}, 0);
  const Outputs results_{q_, 8};
};

TEST_F(BadInput, Shapes) {
  refuses(shaped({4, 8}), k_, {}, "q: got shape [4, 8]; expected [T, H, D] or [B, Sq, H, D]");
  refuses(shaped({6, 4, 8}), k_, {}, "with cu_seqlens_q");
  refuses(shaped({2, -3, 4, 8}), k_, {}, "q: got shape [2, -3, 4, 8]; expected no negative size");
  refuses(q_, shaped({2, 5, 3, 8}), {}, "q: got 4 heads; expected a multiple of the 3 heads of k");
  refuses(q_, shaped({2, 5, 2, 7}), {}, "k: got rows of 7 elements; expected 8");
  refuses(q_, shaped({3, 5, 2, 8}), {}, "a batch of 3; expected a batch of 2");
  refuses({.seqlens_k = integers({1}, {5})}, "seqlens_k: got shape [1]; expected [2]");
  refuses({.alibi_slopes = floats({2}, {1, 1})}, "alibi_slopes: got shape [2]; expected [4] or [2, 4]");
  refuses_out(shaped({2, 3, 4, 7}), "out: got shape [2, 3, 4, 7]; expected [2, 3, 4, 8]");
}

TEST_F(BadInput, Types) {
  refuses<TypeError>(shaped(q_.shape, DType::kInt32), k_, {},
                     "q: got int32; expected bfloat16, float16 or float32");
  refuses<TypeError>(q_, shaped(k_.shape, DType::kFloat16), {}, "k: got float16; expected bfloat16");
  refuses<TypeError>(q_, shaped(k_.shape, DType::kUInt8), {}, "kv_format");
  refuses<TypeError>({.seqlens_k = floats({2}, {1, 1})}, "seqlens_k: got float32; expected int32 or int64");
  refuses<TypeError>({.sink = shaped({4}, DType::kInt32)}, "sink: got int32; expected float32");
}

TEST_F(BadInput, Options) {
  refuses({.page_table = integers({2, 1}, {0, 1})}, "seqlens_k: got none");
  refuses({.scale = kNan}, "scale: got nan; expected a finite number");
  refuses({.window = {-2, 0}}, "window: got (-2, 0)");
  refuses({.softcap = -1}, "softcap: got -1; expected a positive number");
  refuses({.dropout = 1}, "dropout: got 1");
  refuses({.value_dim = 9}, "value_dim: got 9; expected 1 to 8");
  refuses({.k_scale = 2.0}, "k_scale: got a scale for a cache of bfloat16");
  refuses({.splits = 2, .split_size = 2}, "splits: got it together with split_size");
}

TEST_F(BadInput, Limits) {
  refuses({.splits = 0}, "splits: got 0; expected 1 to 1024");
  refuses({.splits = 1025}, "splits: got 1025");
  refuses(shaped({2, 3, 1025, 8}), k_, {}, "q: got 1025 heads");
  refuses(shaped({2, 3, 4, 1025}), k_, {}, "q: got 1025 elements");
  refuses(shaped({1 << 16, 1 << 15, 4, 8}), k_, {}, "tokens; expected fewer than 2^31");
  refuses(shaped({int64_t{1} << 62, int64_t{1} << 62, 4, 8}), k_, {}, "fewer than 2^31");
  refuses(q_, shaped({2, int64_t{1} << 31, 2, 8}), {}, "k: got 2147483648 tokens");
  refuses(q_, Tensor(k_.data, k_.dtype, k_.shape, {int64_t{1} << 62, 16, 8, 1}), {}, "at most 2^56");
}

TEST_F(BadInput, Memory) {
  refuses(q_, Tensor(k_.data, k_.dtype, k_.shape, {0, 0, 0, 2}), {}, "expected a contiguous last axis");
  refuses(q_, Tensor(nullptr, k_.dtype, k_.shape), {}, "k: got a null data pointer");
  refuses(q_, Tensor(k_.bytes().data() + 1, k_.dtype, {2, 4, 2, 8}), {}, "k: got a misaligned address");
  refuses(q_, Tensor(k_.data, k_.dtype, k_.shape, Device{DeviceKind::kCuda, 0}), {},
          "k: got a tensor on device cuda:0; expected cpu");
  refuses_out(q_, "out: got memory that overlaps q");
  refuses_out(Tensor(results_.out.data, q_.dtype, q_.shape, {0, 32, 8, 1}), "its elements overlap");
  refuses_out(Tensor(results_.out.data, q_.dtype, q_.shape, {96, 32, 1, 4}),
              "expected a contiguous last axis");
}

TEST_F(BadInput, ADeviceThatIsNotThere) {
  const Tensor scores(q_.data, DType::kFloat32, {4}, Device{DeviceKind::kCuda, 999});
  expect_error<DeviceError>([&] { top_k_workspace_size(scores, 1); }, "device: got cuda:999");
}

TEST_F(BadInput, LengthsTablesAndOffsetsNameTheRequest) {
  refuses({.seqlens_k = integers({2}, {5, 6})}, "seqlens_k: got length 6 for request 1; expected at most 5");
  refuses({.seqlens_k = integers({2}, {5, 6}), .page_table = integers({2, 2}, {0, -1, 1, 2})},
          "page_table: got page 2 at entry 1 of request 1");
  refuses(q_, shaped({10, 2, 8}), {.cu_seqlens_k = integers({3}, {0, 7, 6})},
          "cu_seqlens_k: got offsets 7 to 6 for request 1");
  refuses(q_, shaped({10, 2, 8}), {.cu_seqlens_k = integers({3}, {0, 11, 11})}, "for request 0");
  expect_error(
      [&] {
        sparse_attention(q_, shaped({9, 8}), filled(DType::kInt32, {2, 3, 2}, 0), results_.sparse(),
                         {.lengths = integers({2, 3}, {2, 2, 2, 2, 3, 2})});
      },
      "lengths: got length 3 for request 1 (token 4); expected at most 2");
}

TEST_F(BadInput, PackedCaches) {
  const HostTensor slots = integers({1}, {0});
  const HostTensor rows(DType::kBFloat16, {1, 512});
  const auto read = [&](const Tensor& cache) {
    return [&, cache] { read_cache(cache, slots, rows, {.kv_format = KvFormat::kV4Fp8}); };
  };
  expect_error(read(shaped({1, 2, 656}, DType::kUInt8)),
               "got rows of 656 bytes; expected 584 for kv_format v4_fp8");
  expect_error(read(shaped({2, 584}, DType::kUInt8)), "laid out by page");
  expect_error(read(Tensor(k_.data, DType::kUInt8, {1, 2, 584}, {0, 600, 1})), "584 between a page's tokens");
}

TEST(System, ListsTheCpuAndItsKernels) {
  ASSERT_FALSE(devices().empty());
  EXPECT_EQ(devices()[0].device, Device{});
  EXPECT_GE(devices()[0].processors, 1);
  const Tensor q(nullptr, DType::kFloat32, {1, 1, 1, 1});
  EXPECT_THAT(kernels(), testing::Contains(testing::Field(&KernelInfo::name, attention_kernel(q, q, q))));
  EXPECT_EQ(cuda_architectures().empty(), FOVEAL_WITH_CUDA == 0);
}

}  // namespace
}  // namespace foveal::test
