// One decode step on the CPU: write a paged cache, plan once, and attend in each layer.
#include <foveal/foveal.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

using foveal::DType;
using foveal::Tensor;

constexpr std::int64_t kLayers = 2;
constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kDim = 64;
constexpr std::int64_t kPages = 4;
constexpr std::int64_t kPageSize = 16;
constexpr std::int32_t kLength = 21;

bool decode() {
  // The request's tokens lie on pages 3 and 1. Token j's row is filled with j.
  const std::vector<std::int32_t> pages = {3, 1};
  std::vector<std::int64_t> slots;
  std::vector<float> rows;
  for (int token = 0; token < kLength; ++token) {
    slots.push_back(pages[token / kPageSize] * kPageSize + token % kPageSize);
    rows.insert(rows.end(), kDim, static_cast<float>(token));
  }
  std::vector<float> cache_memory(kLayers * kPages * kPageSize * kDim);
  const Tensor caches(cache_memory.data(), DType::kFloat32, {kLayers, kPages, kPageSize, 1, kDim});

  // A query of zeros weighs all keys alike.
  const std::vector<float> query(kHeads * kDim);
  std::vector<float> out(kHeads * kDim);
  std::vector<float> lse(kHeads);
  const Tensor q(query.data(), DType::kFloat32, {1, 1, kHeads, kDim});
  const foveal::AttentionResults results{.out = {out.data(), DType::kFloat32, q.shape},
                                         .lse = {lse.data(), DType::kFloat32, {1, 1, kHeads}}};

  foveal::AttentionOptions options{.seqlens_k = Tensor(&kLength, DType::kInt32, {1}),
                                   .page_table = Tensor(pages.data(), DType::kInt32, {1, 2}),
                                   .causal = true};
  const foveal::Plan plan = foveal::plan(q, caches[0], caches[0], options);
  options.plan = &plan;
  std::vector<std::byte> scratch(foveal::attention_workspace_size(q, caches[0], caches[0], results, options));
  const foveal::Context context{.workspace = foveal::Workspace{scratch.data(), scratch.size()}};

  bool is_right = true;
  for (int layer = 0; layer < kLayers; ++layer) {
    const Tensor cache = caches[layer];
    foveal::write_cache(cache, {rows.data(), DType::kFloat32, {kLength, kDim}},
                        {slots.data(), DType::kInt64, {kLength}});
    foveal::attention(q, cache, cache, results, options, context);
    std::printf("layer %d on %s: out %g, lse %g\n", layer, plan.kernel(), out[0], lse[0]);
    is_right = is_right && std::abs(out[0] - (kLength - 1) / 2.0) < 1e-4;
  }
  return is_right;
}

}  // namespace

int main() {
  try {
    return decode() ? 0 : 1;
  } catch (const foveal::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
