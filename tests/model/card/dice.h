// The one source of the model's choices.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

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

  template <class T>
  T take_any(std::vector<T>& items) {
    std::swap(items[below(items.size())], items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }

 private:
  uint64_t state_ = 0;
};

inline Dice dice;

}  // namespace foveal::model
