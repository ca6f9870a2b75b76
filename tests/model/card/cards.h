// The cards that the model poses as. They are cuda:0 to cuda:3 of one machine.
#pragma once

#include <array>

namespace foveal::model {

struct Card {
  const char* name;
  int architecture;
  int processors;
  int shared_bytes;  ///< That one block may have.
};

inline constexpr std::array<Card, 4> kCards{{{"Host model of sm_90", 90, 6, 227 * 1024},
                                             {"Host model of sm_80", 80, 5, 163 * 1024},
                                             {"Host model of sm_89", 89, 3, 99 * 1024},
                                             {"Host model of sm_100", 100, 6, 227 * 1024}}};

constexpr bool has_tensor_memory(int architecture) { return architecture / 10 == 10; }

}  // namespace foveal::model
