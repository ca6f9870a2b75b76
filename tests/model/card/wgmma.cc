// Hopper's asynchronous product. Each warp computes its own 16 rows, at its own pace.
//
// The card may read operands from the issue to the wait. So they read as poison unless barriers have
// released them both at the commit and when the product runs, which may be as late as the wait.
#include <cstring>

#include "card/asynchronous.h"
#include "card/descriptor.h"
#include "card/reports.h"
#include "card/scheduler.h"
#include "card/tensor_core.h"

namespace foveal::model {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kMnMajorDepth = 16;

uint16_t readable_chunk(const Warp& warp, uint32_t address) {
  const SharedPlace place{warp.block, address};
  if (address < SharedWindow::kFirst || address + kChunkBytes > warp.block->shared_end)
    fault("reaches outside shared memory with wgmma: 16 bytes at byte ", place.byte(), " of ",
          warp.block->shared_end - SharedWindow::kFirst);
  const Stamp stamp = place.stamp();
  if (!warp.clock.has_seen(stamp)) return kPoisonedOffset;
  if (stamp.needs_fence && !warp.clock.has_fenced(stamp)) {
    fault("has wgmma read byte ", place.byte(), " of shared memory, which warp ",
          warp.block->cluster->warps[stamp.writer / 2]->index, " wrote with ",
          stamp.writer % 2 == 0 ? "a store" : "an asynchronous copy", ", with no fence.proxy.async between");
  }
  return address / kChunkBytes;
}

/// Finds an operand's chunks in the order in which `Sums::add_product` takes them.
void locate(const Warp& warp, uint64_t bits, bool is_mn_major, uint32_t first_row, uint32_t rows,
            uint16_t* chunks) {
  if ((bits & Descriptor::kUnmodelledBits) != 0)
    fault("gives wgmma a descriptor with stray bits: ", reinterpret_cast<void*>(bits));
  const Descriptor descriptor(bits);
  if (is_mn_major) {
    for (uint32_t k = 0; k < kMnMajorDepth; ++k) {
      for (uint32_t chunk = first_row / 8; chunk < (first_row + rows) / 8; ++chunk)
        *chunks++ = readable_chunk(warp, descriptor.mn_major(chunk, k));
    }
  } else {
    for (uint32_t i = 0; i < 2 * rows; ++i)
      *chunks++ = readable_chunk(warp, descriptor.k_major(first_row + i / 2, i % 2));
  }
}

void gather(const Warp& warp, const uint16_t* chunks, int count, void* target) {
  for (int i = 0; i < count; ++i) {
    const SharedPlace place{warp.block, uint32_t{chunks[i]} * kChunkBytes};
    std::memcpy(static_cast<uint8_t*>(target) + i * kChunkBytes, released_bytes(warp, place), kChunkBytes);
  }
}

LeftWords left_operand(const Warp& warp, const Product& product) {
  LeftWords left;
  if (product.shape.a_is_in_registers) {
    for (int lane = 0; lane < kLanes; ++lane) place_fragment(left, lane, product.a_registers[lane].data());
    return left;
  }
  uint16_t halves[kWarpRows][kWarpRows];
  gather(warp, product.a_chunks.data(), 2 * kWarpRows, halves);
  const auto fill = [&](const auto& half) {
    for (size_t word = 0; word < left.size(); ++word) {
      for (int row = 0; row < kWarpRows; ++row)
        left[word][row] = half(row, 2 * word) | uint32_t{half(row, 2 * word + 1)} << 16;
    }
  };
  if (product.shape.a_is_mn_major) {
    fill([&](int row, size_t k) { return halves[k][row]; });
  } else {
    fill([&](int row, size_t k) { return halves[row][k]; });
  }
  return left;
}

void commit(Warp& warp, uint32_t lanes) {
  const size_t count = warp.products.size() - warp.committed_products;
  for (Thread& thread : warp.threads) {
    if (lanes != kWholeWarp || std::exchange(thread.uncommitted_products, 0) != count)
      fault("is in a warp whose lanes have issued different wgmma instructions");
  }
  for (; warp.committed_products < warp.products.size(); ++warp.committed_products) {
    Product& product = warp.products[warp.committed_products];
    const ProductShape& shape = product.shape;
    if (!shape.a_is_in_registers) {
      locate(warp, product.a_descriptor, shape.a_is_mn_major, warp.index % kGroupWarps * kWarpRows, kWarpRows,
             product.a_chunks.data());
    }
    locate(warp, product.b_descriptor, shape.b_is_mn_major, 0, shape.columns, product.b_chunks.data());
    warp.product_history = (warp.product_history * 31 + product.a_descriptor) * 31 + product.b_descriptor;
  }
  warp.group_sizes.push_back(count);
}

void wait(Warp& warp, uint32_t lanes) {
  while (std::ssize(warp.group_sizes) > warp.operands_of<int>(__builtin_ctz(lanes)))
    finish_product_group(warp);
}

constexpr Collective kCommit{"wgmma.commit_group", commit, true};
constexpr Collective kWait{"wgmma.wait_group", wait};

}  // namespace

void fence_products() {
  if (architecture() != 90) fault("runs wgmma, which sm_", architecture(), " lacks");
  this_warp().has_fenced_products = true;
}

void issue_product(ProductShape shape, float* sums, const uint32_t* a_registers, uint64_t a, uint64_t b,
                   bool accumulates) {
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  if (!warp.has_fenced_products) fault("issues a wgmma before any wgmma.fence");
  const size_t index = warp.committed_products + thread.uncommitted_products++;
  if (index == warp.products.size()) warp.products.emplace_back(shape, a, b, accumulates);
  Product& product = warp.products[index];
  if (product.shape != shape || product.a_descriptor != a || product.b_descriptor != b ||
      product.accumulates != accumulates)
    fault("gives wgmma other operands than the rest of its warp");
  product.sums[thread.lane] = sums;
  if (shape.a_is_in_registers) std::copy_n(a_registers, 4, product.a_registers[thread.lane].begin());
}

void commit_products() { converge(kWholeWarp, kCommit); }

void wait_for_products(int pending_groups) { converge(kWholeWarp, kWait, &pending_groups); }

bool finish_product_group(Warp& warp) {
  if (warp.group_sizes.empty()) return false;
  static Sums sums;
  alignas(64) static uint8_t right[kMostColumns * kDepthBytes];
  bool holds_sums = false;  // A run of products into the same registers moves them only once.
  for (size_t left = warp.group_sizes.front(); left > 0; --left, --warp.committed_products) {
    const Product& product = warp.products.front();
    const ProductShape& shape = product.shape;
    if (!product.accumulates) {
      sums.clear(shape.columns);
    } else if (!holds_sums) {
      sums.load(product.sums, shape.columns);
    }
    gather(warp, product.b_chunks.data(), 2 * shape.columns, right);
    sums.add_product(shape.type, left_operand(warp, product), right, shape.b_is_mn_major);
    holds_sums = left > 1 && warp.products[1].sums[0] == product.sums[0] &&
                 warp.products[1].shape.columns == shape.columns;
    if (!holds_sums) sums.store(product.sums);
    warp.products.pop_front();
  }
  warp.group_sizes.pop_front();
  return true;
}

void require_agreeing_warpgroups(const Block& block) {
  for (const Warp& warp : block.warps) {
    const Warp& first = block.warps[warp.index / kGroupWarps * kGroupWarps];
    if (warp.product_history != first.product_history)
      fault("ends a block whose warps ", first.index, " and ", warp.index,
            " have issued different wgmma instructions");
  }
}

}  // namespace foveal::model
