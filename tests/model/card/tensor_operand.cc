#include "card/tensor_operand.h"

#include <cstring>

#include "card/descriptor.h"
#include "card/reports.h"
#include "card/tensor_core.h"

namespace foveal::model {
namespace {

constexpr uint64_t kFixedBit = uint64_t{1} << 46;

/// Without the base offset, absolute strides and 32-byte atoms, it is Hopper's with one bit more.
Descriptor decode(uint64_t bits, const char* instruction) {
  if ((bits & Descriptor::kUnmodelledBits) != kFixedBit) {
    fault("gives ", instruction, " a descriptor with a wrong bit: ", reinterpret_cast<void*>(bits));
  }
  return Descriptor(bits);
}

}  // namespace

TensorOperand::TensorOperand(Block& block, uint64_t descriptor, int rows, int element_bytes, bool is_mn_major,
                             const char* instruction)
    : block_(&block),
      issuer_(&this_warp()),
      rows_(rows),
      element_bytes_(element_bytes),
      is_mn_major_(is_mn_major),
      instruction_(instruction) {
  const Descriptor layout = decode(descriptor, instruction);
  chunks_.reserve(rows * kDepthBytes / kChunkBytes);
  if (is_mn_major) {
    for (int k = 0; k < kDepthBytes / element_bytes; ++k) {
      for (int chunk = 0; chunk < rows * element_bytes / kChunkBytes; ++chunk)
        add_chunk(layout.mn_major(chunk, k));
    }
  } else {
    for (int i = 0; i < 2 * rows; ++i) add_chunk(layout.k_major(i / 2, i % 2));
  }
}

void TensorOperand::add_chunk(uint32_t offset) {
  const SharedPlace place{block_, offset};
  if (offset < SharedWindow::kFirst || offset + kChunkBytes > block_->shared_end)
    fault("reaches outside shared memory with ", instruction_, ", at byte ", place.byte());
  const Stamp stamp = place.stamp();
  const bool is_released = issuer_->clock.has_seen(stamp);
  if (!is_released || (stamp.needs_fence && !issuer_->clock.has_fenced(stamp))) {
    fault("has ", instruction_, " read byte ", place.byte(), " of ",
          block_ == issuer_->block ? "" : "its peer's ", "shared memory after a write, with no ",
          is_released ? "fence.proxy.async" : "barrier", " between");
  }
  chunks_.push_back({offset, stamp});
}

void TensorOperand::read(std::vector<uint8_t>& bytes) const {
  const size_t first = bytes.size();
  bytes.resize(first + chunks_.size() * kChunkBytes);
  const size_t chunks_per_k = rows_ * element_bytes_ / kChunkBytes;
  for (size_t i = 0; i < chunks_.size(); ++i) {
    const SharedPlace place{block_, chunks_[i].offset};
    const Stamp now = place.stamp();
    if (now.writer != chunks_[i].stamp.writer || now.time != chunks_[i].stamp.time)
      block_->cluster->lost_operand = {place.byte(), instruction_, issuer_->index};
    if (!is_mn_major_) {
      std::memcpy(&bytes[first + i * kChunkBytes], place.bytes(), kChunkBytes);
      continue;
    }
    uint8_t* const target = &bytes[first + i % chunks_per_k * (kChunkBytes / element_bytes_) * kDepthBytes] +
                            i / chunks_per_k * element_bytes_;
    if (element_bytes_ == 1) {
      for (size_t row = 0; row < kChunkBytes; ++row) target[row * kDepthBytes] = place.bytes()[row];
    } else {
      for (size_t row = 0; row < kChunkBytes / 2; ++row)
        std::memcpy(target + row * kDepthBytes, place.bytes() + 2 * row, 2);
    }
  }
}

}  // namespace foveal::model
