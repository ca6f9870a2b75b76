// Dropout as a function of logical coordinates, so that every back end, tiling and split agrees.
#pragma once

#include "core/portable.h"

namespace foveal::core {

struct PhiloxBlock {
  uint32_t words[4];
};

/// Philox4x32-10 (Salmon et al., 2011). The key's low half comes first.
FOVEAL_HD PhiloxBlock philox(PhiloxBlock counter, uint64_t key) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.words[2];
    counter = {
        {static_cast<uint32_t>(second >> 32) ^ counter.words[1] ^ key_low, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ counter.words[3] ^ key_high, static_cast<uint32_t>(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

struct Dropout {
  uint32_t threshold = 0;  ///< A probability is kept if its random word is at least this.
  float gain = 1;          ///< 1 / (1 - rate); applied with the row's final factor.
  uint64_t seed = 0;
  const uint64_t* seed_address = nullptr;  ///< On the call's device; replaces `seed`.

  /// For a rate in [0, 1).
  void set_rate(double rate) {
    threshold = static_cast<uint32_t>(rate * 0x1p32);
    gain = static_cast<float>(1 / (1 - rate));
  }

  FOVEAL_HD bool enabled() const { return threshold != 0; }

  /// Bit i says whether key 4 * quad + i is kept. `query` and `key` count from the start of the request.
  FOVEAL_HD uint32_t kept_quad(int request, int head, int query, int quad) const {
    const PhiloxBlock random = philox({{static_cast<uint32_t>(quad), static_cast<uint32_t>(query),
                                        static_cast<uint32_t>(head), static_cast<uint32_t>(request)}},
                                      seed_address != nullptr ? *seed_address : seed);
    uint32_t kept = 0;
    for (int i = 0; i < 4; ++i) kept |= static_cast<uint32_t>(random.words[i] >= threshold) << i;
    return kept;
  }

  FOVEAL_HD bool keeps(int request, int head, int query, int key) const {
    return (kept_quad(request, head, query, key >> 2) >> (key & 3) & 1) != 0;
  }
};

}  // namespace foveal::core
