// A thread takes 16 elements of a row, which are eight pairs if they are turned.
#include "cuda/backend.h"
#include "cuda/common/octets.cuh"

namespace foveal::cuda {
namespace {

using core::AppendProblem;

constexpr int kPieceColumns = 2 * kOctet;

/// A row's turned pieces come first.
FOVEAL_HD int turned_pieces(const core::AppendedRows& rows) { return core::ceil_div(rows.pairs, kOctet); }

int pieces_of(const core::AppendedRows& rows) {
  return turned_pieces(rows) + core::ceil_div(rows.width - 2 * rows.pairs, kPieceColumns);
}

/// The threads of one part.
struct Share {
  int64_t end;
  core::Divisor row_pieces;
  core::Divisor token_pieces;
};

struct Shares {
  Share of_part[AppendProblem::kParts];
};

/// Up to eight elements, from a column on.
struct Columns {
  int first;
  int count;
};

/// Rows of any type, width and alignment.
struct AnyRows {
  static FOVEAL_DEVICE Octet load(const uint8_t* row, DType type, Columns columns) {
    row += columns.first * core::element_bytes(type);
    if (type != DType::kFloat8E4m3) return {row, type, 0, columns.count};
    const auto codes = load_bytes<uint64_t>(row, columns.count);
    return Octet(uint4{static_cast<uint32_t>(codes), static_cast<uint32_t>(codes >> 32), 0, 0});
  }

  static FOVEAL_DEVICE void widen(const Octet& octet, DType type, float* values) {
    if (type != DType::kFloat8E4m3) return octet.widen(type, values);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      values[i] = core::from_e4m3(static_cast<uint8_t>(codes_of(octet) >> 8 * i));
  }

  static FOVEAL_DEVICE Octet narrow(const float (&values)[kOctet], DType type) {
    if (type != DType::kFloat8E4m3) return {values, type};
    uint32_t codes[2] = {};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) codes[i / 4] |= uint32_t{core::to_e4m3(values[i])} << i % 4 * 8;
    return Octet(uint4{codes[0], codes[1], 0, 0});
  }

  static FOVEAL_DEVICE void store(const Octet& octet, uint8_t* row, DType type, Columns columns) {
    row += columns.first * core::element_bytes(type);
    if (type != DType::kFloat8E4m3) return octet.store(row, type, 0, columns.count);
    store_bytes(row, codes_of(octet), columns.count);
  }

 private:
  static FOVEAL_DEVICE uint64_t codes_of(const Octet& octet) {
    return uint64_t{octet.pairs().y} << 32 | octet.pairs().x;
  }
};

/// Whole, aligned octets of one 16-bit type. A small call's time goes into fetching code, and this is short.
template <DType kType>
struct UsualRows {
  static FOVEAL_DEVICE Octet load(const uint8_t* row, DType /*type*/, Columns columns) {
    return Octet(*reinterpret_cast<const uint4*>(row + 2 * columns.first));
  }
  static FOVEAL_DEVICE void widen(const Octet& octet, DType /*type*/, float* values) {
    octet.widen(kType, values);
  }
  static FOVEAL_DEVICE Octet narrow(const float (&values)[kOctet], DType /*type*/) {
    const auto pair = [&](int i) { return ptx::pack<kType>(values[i], values[i + 1]); };
    return Octet(uint4{pair(0), pair(2), pair(4), pair(6)});
  }
  static FOVEAL_DEVICE void store(const Octet& octet, uint8_t* row, DType /*type*/, Columns columns) {
    *reinterpret_cast<uint4*>(row + 2 * columns.first) = octet.pairs();
  }
};

bool has_usual_rows(const AppendProblem& problem, DType type) {
  const auto is_usual = [&](const core::TokenRows& rows) {
    return rows.type == type && rows.is_aligned(sizeof(uint4));
  };
  for (const core::AppendedRows& rows : problem.parts) {
    if (rows.tokens > 0 && (!is_usual(rows.from) || !rows.cache.is_aligned(sizeof(uint4)) ||
                            rows.width % kPieceColumns != 0 || rows.pairs % kOctet != 0))
      return false;
  }
  const core::Rotary& rotary = problem.rotary;
  return is_usual(problem.new_q) && (rotary.pairs == 0 || (is_usual(rotary.cos) && is_usual(rotary.sin)));
}

/// One thread's 16 elements. They are read at once, while their place is still to be found.
template <class Rows>
class Piece {
 public:
  FOVEAL_DEVICE Piece(const core::AppendedRows& rows, const core::Rotary& rotary, const uint8_t* row,
                      int number)
      : rotary_(rotary), type_(rows.from.type), number_(number), is_turned_(number < turned_pieces(rows)) {
    const int first =
        is_turned_ ? number * kPieceColumns : 2 * rows.pairs + (number - turned_pieces(rows)) * kPieceColumns;
    const int left = (is_turned_ ? 2 * rows.pairs : rows.width) - first;
    const bool is_apart = is_turned_ && !rotary.is_interleaved;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      columns_[half] = is_apart ? Columns{half * rows.pairs + first / 2, left / 2}
                                : Columns{first + half * kOctet, left - half * kOctet};
      halves_[half] = Rows::load(row, type_, columns_[half]);
    }
  }

  FOVEAL_DEVICE void store(const core::TokenMove& move, int head) {
    const bool turns = is_turned_ && move.position >= 0;
    if (turns || move.is_spoilt || move.type != type_) {
      float values[2][kOctet];
#pragma unroll
      for (int half = 0; half < 2; ++half) Rows::widen(halves_[half], type_, values[half]);
      if (turns) turn(values, move.position);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (float& value : values[half]) value = move.is_spoilt ? core::not_a_number() : value;
        halves_[half] = Rows::narrow(values[half], move.type);
      }
    }
#pragma unroll
    for (int half = 0; half < 2 && move.to != nullptr; ++half)
      Rows::store(halves_[half], move.to + head * move.head_stride, move.type, columns_[half]);
  }

 private:
  FOVEAL_DEVICE void turn(float (&values)[2][kOctet], int position) const {
    const Columns pairs{number_ * kOctet, rotary_.pairs - number_ * kOctet};
    float cos[kOctet];
    float sin[kOctet];
    Rows::widen(Rows::load(rotary_.cos.row(position, 0), rotary_.cos.type, pairs), rotary_.cos.type, cos);
    Rows::widen(Rows::load(rotary_.sin.row(position, 0), rotary_.sin.type, pairs), rotary_.sin.type, sin);
    if (rotary_.is_interleaved) {
#pragma unroll
      for (int i = 0; i < 2 * kOctet; i += 2)
        core::Rotary::turn(values[i / kOctet][i % kOctet], values[i / kOctet][i % kOctet + 1], cos[i / 2],
                           sin[i / 2]);
    } else {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) core::Rotary::turn(values[0][i], values[1][i], cos[i], sin[i]);
    }
  }

  const core::Rotary& rotary_;
  DType type_;
  int number_;
  bool is_turned_;
  Columns columns_[2];
  Octet halves_[2];
};

/// The last threads take a request each.
template <class Rows>
__global__ __launch_bounds__(kElementwiseThreads) void append_kernel(
    const __grid_constant__ Shares shares, const __grid_constant__ AppendProblem problem) {
  const int64_t pieces = shares.of_part[AppendProblem::kQueries].end;
  for_each_index(pieces + problem.batch.requests, [&](int64_t index) {
    if (index >= pieces) {
      const auto request = static_cast<int>(index - pieces);
      return problem.store_request(request, problem.appending(request));
    }
    const int part = int{index >= shares.of_part[0].end} + int{index >= shares.of_part[1].end};
    const Share& share = shares.of_part[part];
    index -= part > 0 ? shares.of_part[part - 1].end : 0;
    const auto token =
        static_cast<int>(index <= core::kMaxInt ? share.token_pieces.quotient(static_cast<int>(index))
                                                : index / share.token_pieces.value());
    const auto within = static_cast<int>(index - int64_t{token} * share.token_pieces.value());
    const int head = share.row_pieces.quotient(within);
    const core::AppendedRows& rows = problem.parts[part];
    Piece<Rows> piece(rows, problem.rotary, rows.from.row(token, head), share.row_pieces.remainder(within));
    piece.store(problem.move_of(part, token, problem.appending(problem.owner(part, token))), head);
  });
}

}  // namespace

void append(const AppendProblem& problem, const core::Target& target) {
  Shares shares{};
  int64_t end = 0;
  for (int part = 0; part < AppendProblem::kParts; ++part) {
    const core::AppendedRows& rows = problem.parts[part];
    end += int64_t{rows.tokens} * rows.heads * pieces_of(rows);
    shares.of_part[part] = {end, core::Divisor(pieces_of(rows)), core::Divisor(rows.heads * pieces_of(rows))};
  }
  const auto run = has_usual_rows(problem, DType::kBFloat16)
                       ? launch<append_kernel<UsualRows<DType::kBFloat16>>, Shares, AppendProblem>
                   : has_usual_rows(problem, DType::kFloat16)
                       ? launch<append_kernel<UsualRows<DType::kFloat16>>, Shares, AppendProblem>
                       : launch<append_kernel<AnyRows>, Shares, AppendProblem>;
  run(elementwise_shape(end + problem.batch.requests, target), target, shares, problem);
}

}  // namespace foveal::cuda
