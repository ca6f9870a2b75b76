// The one source of the model's choices.
#pragma once

#include <cstdint>

namespace foveal::model {

class Dice {
 public:
  void seed(uint64_t value) { state_ = value; }

  uint32_t roll() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return static_cast<uint32_t>(state_ >> 32);
  }

  uint32_t below(uint64_t limit) { return static_cast<uint32_t>(roll() * limit >> 32); }
  bool one_in(uint32_t count) { return below(count) == 0; }

 private:
  uint64_t state_ = 0;
};

inline Dice dice;

}  // namespace foveal::model
