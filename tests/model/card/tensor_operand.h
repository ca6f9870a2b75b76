// What a `tcgen05.mma` or `cp` reads from one block's shared memory (PTX ISA 9.7.16.3, 9.7.16.4.1).
#pragma once

#include "card/shared_memory.h"

namespace foveal::model {

class TensorOperand {
 public:
  /// `rows` along M or N, with 32 bytes of each along K. Reports a bad descriptor, and bytes that no barrier
  /// or proxy fence has released to the running warp.
  TensorOperand(Block& block, uint64_t descriptor, int rows, int element_bytes, bool is_mn_major,
                const char* instruction);

  /// Appends the rows, K-major. If they have been written to since the issue, the cluster notes it.
  void read(std::vector<uint8_t>& bytes) const;

 private:
  struct Chunk {
    uint32_t offset;
    Stamp stamp;
  };

  void add_chunk(uint32_t offset);

  Block* block_;
  const Warp* issuer_;
  int rows_;
  int element_bytes_;
  bool is_mn_major_;
  const char* instruction_;
  std::vector<Chunk> chunks_;
};

}  // namespace foveal::model
