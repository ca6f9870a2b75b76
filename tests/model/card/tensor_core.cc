#include "card/tensor_core.h"

#include <bit>
#include <cstring>

namespace foveal::model {
namespace {

constexpr int kVectorRows = 8;
constexpr int kColumnsAtOnce = 4;
using Vector = float __attribute__((vector_size(sizeof(float) * kVectorRows), may_alias));

/// The low bits of `code` as a float. Unlike core/numbers.h it has no branch, so loops over it are
/// vectorised.
template <DType kType>
float widen(uint32_t code) {
  if constexpr (kType == DType::kBFloat16) return std::bit_cast<float>(code << 16);
  constexpr bool kIsHalf = kType == DType::kFloat16;
  constexpr int kSignBit = kIsHalf ? 15 : 7;
  constexpr int kMantissaBits = kIsHalf ? 10 : 3;
  constexpr uint32_t kRebias = (127U - (kIsHalf ? 15 : 7)) << 23;
  constexpr int kFirstSpecial = kIsHalf ? 0x7C00 : 0x7F;
  const int magnitude = static_cast<int>(code & ((1U << kSignBit) - 1));
  const uint32_t shifted = magnitude << (23 - kMantissaBits);
  const uint32_t is_subnormal = -uint32_t{magnitude < 1 << kMantissaBits};
  const uint32_t is_special = -uint32_t{magnitude >= kFirstSpecial};
  // A subnormal gets a leading 1, which is then taken off again.
  const float value = std::bit_cast<float>(shifted + kRebias + (is_subnormal & 1U << 23)) -
                      std::bit_cast<float>(is_subnormal & (kRebias + (1U << 23)));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (is_special & 0x7F800000) |
                              code >> kSignBit << 31);
}

template <DType kType>
using Code = std::conditional_t<kType == DType::kFloat8E4m3, uint8_t, uint16_t>;

template <DType kType>
void widen_codes(const void* codes, int count, float* values) {
  for (int i = 0; i < count; ++i) values[i] = widen<kType>(static_cast<const Code<kType>*>(codes)[i]);
}

template <DType kType, bool kIsMnMajor>
void multiply(const LeftWords& left_words, const float* right, int columns, float* sums, ptrdiff_t stride) {
  constexpr int kDepth = kDepthBytes / sizeof(Code<kType>);
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(Code<kType>);
  alignas(64) static float left[kDepth][kWarpRows];
  for (int k = 0; k < kDepth; ++k) {
    const int shift = 8 * sizeof(Code<kType>) * (k % kPerWord);
#pragma GCC unroll 1
    for (int row = 0; row < kWarpRows; ++row)
      left[k][row] = widen<kType>(left_words[k / kPerWord][row] >> shift);
  }

  for (int first = 0; first < columns; first += kColumnsAtOnce) {
    constexpr int kVectors = kWarpRows / kVectorRows;
    const auto stored = [&](int i) -> Vector& {
      return reinterpret_cast<Vector*>(sums + (first + i / kVectors) * stride)[i % kVectors];
    };
    Vector own[kColumnsAtOnce * kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kColumnsAtOnce * kVectors; ++i) own[i] = stored(i);
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kColumnsAtOnce * kVectors; ++i) {
        const int column = first + i / kVectors;
        own[i] += reinterpret_cast<const Vector*>(left[k])[i % kVectors] *
                  right[kIsMnMajor ? k * columns + column : column * kDepth + k];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kColumnsAtOnce * kVectors; ++i) stored(i) = own[i];
  }
}

template <bool kIsMnMajor>
auto multiplier_of(DType type) {
  using enum DType;
  return type == kFloat8E4m3 ? multiply<kFloat8E4m3, kIsMnMajor>
         : type == kFloat16  ? multiply<kFloat16, kIsMnMajor>
                             : multiply<kBFloat16, kIsMnMajor>;
}

/// Calls `visit(register, row, column)` for each sum.
template <class Visitor>
void for_each_sum(const Sums::Registers& registers, int columns, const Visitor& visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int octet = 0; octet < columns / 8; ++octet) {
      for (int i = 0; i < 4; ++i)
        visit(registers[lane][4 * octet + i], lane / 4 + i / 2 * 8, 8 * octet + lane % 4 * 2 + i % 2);
    }
  }
}

}  // namespace

void Sums::load(const Registers& registers, int columns) {
  columns_ = columns;
  for_each_sum(registers, columns, [&](float sum, int row, int column) { sums_[column][row] = sum; });
}

void Sums::clear(int columns) {
  columns_ = columns;
  std::memset(sums_, 0, columns * sizeof(sums_[0]));
}

void Sums::store(const Registers& registers) const {
  for_each_sum(registers, columns_, [&](float& sum, int row, int column) { sum = sums_[column][row]; });
}

void Sums::add_product(DType type, const LeftWords& left, const void* right, bool is_mn_major) {
  alignas(64) static float widened[kMostColumns * kDepthBytes];
  widen_all(type, right, columns_ * kDepthBytes / (type == DType::kFloat8E4m3 ? 1 : 2), widened);
  const auto run = is_mn_major ? multiplier_of<true>(type) : multiplier_of<false>(type);
  run(left, widened, columns_, sums_[0], kWarpRows);
}

void widen_all(DType type, const void* codes, int count, float* values) {
  using enum DType;
  const auto run = type == kFloat8E4m3 ? widen_codes<kFloat8E4m3>
                   : type == kFloat16  ? widen_codes<kFloat16>
                                       : widen_codes<kBFloat16>;
  run(codes, count, values);
}

void add_widened_product(DType type, const LeftWords& left, const float* right, int columns, float* sums,
                         int stride) {
  multiplier_of<false>(type)(left, right, columns, sums, stride);
}

}  // namespace foveal::model
