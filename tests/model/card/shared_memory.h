// Shared memory: its bounds, and who last wrote each 16 bytes.
#pragma once

#include <optional>

#include "card/machine.h"

namespace foveal::model {

/// A shared address has its block's rank above this bit.
inline constexpr int kRankShift = 24;

struct SharedPlace {
  Block* block;
  uint32_t offset;  ///< In the block's window.

  uint8_t* bytes() const { return block->shared->bytes.data() + offset; }
  Stamp& stamp() const { return block->shared->stamps[offset / kChunkBytes]; }
  /// As the kernel counts, for reports.
  int byte() const { return static_cast<int>(offset - SharedWindow::kFirst); }

  void mark(size_t size, Stamp written) const {
    const size_t last = (offset + size - 1) / kChunkBytes;
    for (size_t chunk = offset / kChunkBytes; chunk <= last; ++chunk) block->shared->stamps[chunk] = written;
  }

  /// What a copy is about to overwrite is as good as lost.
  void start_copy(size_t size) const {
    std::fill_n(bytes(), size, block->poison);
    mark(size, kInFlight);
  }
};

/// Where the chunks of an operand that no barrier has released are read from instead.
inline constexpr uint32_t kPoisonedOffset = 0;

inline const uint8_t* released_bytes(const Warp& warp, SharedPlace chunk) {
  return warp.clock.has_seen(chunk.stamp()) ? chunk.bytes()
                                            : SharedPlace{chunk.block, kPoisonedOffset}.bytes();
}

void poison_shared_memory(Block& block, size_t bytes);

/// Reports an access by `what` that is misaligned, or outside the cluster's shared memory.
SharedPlace checked_place(Block& own, SharedAddress address, size_t size, size_t alignment, const char* what);

/// Empty if the pointer is near no shared memory of the running cluster.
/// Inline, since returning an optional through memory stalls, and every access of a kernel comes here.
inline std::optional<SharedAddress> find_shared(const void* pointer) {
  for (const Block& block : this_cluster().blocks) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(block.shared->bytes.data());
    if (offset < SharedWindow::kBytes) return block.rank << kRankShift | offset;
  }
  return std::nullopt;
}

/// The bytes of 32, 64 or 128 in which TMA and wgmma permute chunks; 16 for none.
inline uint32_t swizzle(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - kChunkBytes));
}

inline Stamp stamp_of_store(const Warp& warp) {
  return {static_cast<uint16_t>(warp.writer), true, warp.clock.time(warp.writer)};
}

}  // namespace foveal::model
