// AMX's instructions in software, with their flushing of subnormals, for `cpu::AmxProducts`.
#pragma once

#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "core/numbers.h"
#include "cpu/amx_products.h"

namespace foveal::test {

class AmxModel {
 public:
  static inline std::atomic<int64_t> products = 0;

  static void configure() {
    is_configured = true;
    std::memset(registers, 0, sizeof(registers));
  }
  static void release() { is_configured = false; }

  template <int kTile>
  static void zero() {
    tile(kTile) = {};
  }

  template <int kTile>
  static void load(const void* address, int64_t stride) {
    for (int row = 0; row < 16; ++row) {
      std::memcpy(tile(kTile).pairs[row], static_cast<const char*>(address) + row * stride, 64);
    }
  }

  template <int kTile>
  static void stream(const void* address, int64_t stride) {
    load<kTile>(address, stride);
  }

  template <int kTile>
  static void store(void* address, int64_t stride) {
    for (int row = 0; row < 16; ++row) {
      std::memcpy(static_cast<char*>(address) + row * stride, tile(kTile).pairs[row], 64);
    }
  }

  template <int kSums, int kLeft, int kRight>
  static void add_product() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    add_product(tile(kSums), tile(kLeft), tile(kRight));
  }

 private:
  static inline thread_local cpu::MatrixTile registers[8];
  static inline thread_local bool is_configured = false;

  static cpu::MatrixTile& tile(int index) {
    if (!is_configured) throw std::logic_error("a tile instruction would be illegal here");
    return registers[index];
  }

  static float flushed(float value) { return std::abs(value) < 0x1p-126F ? 0 : value; }
  static float half(uint32_t pair, int index) { return flushed(core::from_bf16(pair >> (16 * index))); }

  /// The even and the odd elements have a sum each, and both are added in the end.
  static void add_product(cpu::MatrixTile& sums, const cpu::MatrixTile& left, const cpu::MatrixTile& right) {
    ++products;
    float columns[16][2][16];
    for (int i = 0; i < 16 * 2 * 16; ++i)
      columns[i / 32][i / 16 % 2][i % 16] = half(right.pairs[i / 32][i % 16], i / 16 % 2);
    for (int row = 0; row < 16; ++row) {
      float halves[2][16] = {};
      for (int depth = 0; depth < 32; ++depth) {
        const float factor = half(left.pairs[row][depth / 2], depth % 2);
        float* const own = halves[depth % 2];
        for (int i = 0; i < 16; ++i) own[i] = flushed(own[i] + factor * columns[depth / 2][depth % 2][i]);
      }
      for (int i = 0; i < 16; ++i) {
        const float before = flushed(core::bit_cast<float>(sums.pairs[row][i]));
        sums.pairs[row][i] = core::bit_cast<uint32_t>(flushed(before + flushed(halves[0][i] + halves[1][i])));
      }
    }
  }
};

inline constexpr cpu::MatrixUnit kModelledAmx = cpu::AmxProducts<AmxModel>::unit();

}  // namespace foveal::test
