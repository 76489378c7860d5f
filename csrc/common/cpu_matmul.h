// The register-blocked matrix product under every CPU kernel that multiplies, each call on one thread.
#pragma once

#include <memory>

#include "common/cpu_lanes.h"
#include "common/cpu_memory.h"

namespace scatr {
namespace {

constexpr int kMaxRows = 8;
constexpr int kMaxVectors = kWidth == 16 ? 4 : 2;
constexpr int kAccumulators = kWidth == 16 ? 24 : 12;  // of 32 or 16 registers
template <int Vectors>
constexpr int kRowsOf = std::min(kMaxRows, kAccumulators / Vectors);

constexpr int64_t whole_lines(int64_t floats) { return ceil_div(floats, 16) * 16; }

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(new Line[ceil_div(count, 16)]) { prefer_huge_pages(data(), count); }
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// For BFloat16, each float is a word that holds two neighbouring channels.
template <class T>
inline Floats multiply_add(Floats total, float left, Floats right) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Not the intrinsic: its compiler flag would let the rest of this level need the extension too.
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(_mm512_set1_ps(left)), "v"(right));
    return total;
  }
#endif
  return total + left * right;
}

// total[r][n] += scalars(r, step) * vectors(step, n) over all steps, with the R x N sums in registers.
template <class T, int R, int N, class Scalars, class Vectors>
__attribute__((always_inline)) inline void add_products(Floats (&total)[R][N], int steps, Scalars scalars,
                                                        Vectors vectors) {
  for (int step = 0; step < steps; ++step) {
    Floats right[N];
    UNROLL for (int n = 0; n < N; ++n) right[n] = vectors(step, n);
    UNROLL for (int r = 0; r < R; ++r) {
      const float left = scalars(r, step);
      UNROLL for (int n = 0; n < N; ++n) total[r][n] = multiply_add<T>(total[r][n], left, right[n]);
    }
  }
}

// Cuts the columns into panels of whole vectors, widest first, and calls `body(first column, vectors as a constant)`.
template <int N = kMaxVectors, class Body>
inline void for_each_panel(int columns, const Body& body, int first = 0) {
  for (; first + N * kWidth <= columns; first += N * kWidth) body(first, std::integral_constant<int, N>{});
  if constexpr (N > 1) for_each_panel<N - 1>(columns, body, first);
}

// A left operand is read a float at a time, so it may have any strides.
struct Left {
  const float* data;
  int64_t row_stride, step_stride = 1;
};
inline Left transposed(const float* data, int64_t stride) { return {data, 1, stride}; }

// A right operand has contiguous rows. Without a stride it is packed: panel after panel, each [steps, its width].
struct Right {
  const float* data;
  int64_t stride = 0;
};

struct Product {
  float* data;
  int64_t stride;
  bool add = false;  // to what is there
};

// With `Partial` the panel is one vector, of `lanes` columns.
template <int N, bool Partial>
__attribute__((noinline)) void multiply_panel(int rows, int steps, int lanes, const Left left, const Right right,
                                              const Product out) {
  constexpr int R = kRowsOf<N>;
  const int used = Partial ? lanes : kWidth;
  for (int first = 0; first < rows; first += R) {
    const int count = std::min(R, rows - first);
    const float* inputs[R];  // spare rows repeat the last, and are not stored
    UNROLL for (int r = 0; r < R; ++r) inputs[r] = left.data + (first + std::min(r, count - 1)) * left.row_stride;
    Floats total[R][N];
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int n = 0; n < N; ++n) total[r][n] = Floats{};
    add_products<float>(
        total, steps, [&](int r, int step) { return inputs[r][step * left.step_stride]; },
        [&](int step, int n) { return load_lanes(right.data + step * right.stride + n * kWidth, used); });
    UNROLL for (int r = 0; r < R; ++r) {
      if (r == count) break;
      float* to = out.data + (first + r) * out.stride;
      UNROLL for (int n = 0; n < N; ++n, to += kWidth)
        store_lanes(to, out.add ? load_lanes(to, used) + total[r][n] : total[r][n], used);
    }
  }
}

// [rows, steps] x [steps, columns]. A row's sums do not depend on which other rows are in the call.
inline void multiply(int rows, int steps, int columns, const Left& left, const Right& right, const Product& out) {
  const auto panel = [&](int64_t first, int width) {
    return right.stride ? Right{right.data + first, right.stride} : Right{right.data + first * steps, width};
  };
  const auto part = [&](int first) { return Product{out.data + first, out.stride, out.add}; };
  for_each_panel(columns, [&](int first, auto vectors) {
    multiply_panel<vectors, false>(rows, steps, kWidth, left, panel(first, vectors * kWidth), part(first));
  });
  if (const int lanes = columns % kWidth)
    multiply_panel<1, true>(rows, steps, lanes, left, panel(columns - lanes, lanes), part(columns - lanes));
}

// [rows, columns] -> [columns, rows], four by four.
inline void transpose(int rows, int columns, const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Four = Vec<float, 4>;
  const int whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int j = 0; j < whole_columns; j += 4)
    for (int i = 0; i < whole_rows; i += 4) {
      Four v[4], pairs[4];
      UNROLL for (int k = 0; k < 4; ++k) memcpy(v + k, from + (i + k) * from_stride + j, sizeof(Four));
      UNROLL for (int k = 0; k < 4; ++k) {
        const Four a = v[k & 2], b = v[k | 1];
        pairs[k] = k & 1 ? Four{a[2], b[2], a[3], b[3]} : Four{a[0], b[0], a[1], b[1]};
      }
      UNROLL for (int k = 0; k < 4; ++k) {
        const Four a = pairs[k / 2], b = pairs[k / 2 + 2];
        const Four row = k & 1 ? Four{a[2], a[3], b[2], b[3]} : Four{a[0], a[1], b[0], b[1]};
        memcpy(to + (j + k) * to_stride + i, &row, sizeof row);
      }
    }
  for (int i = 0; i < rows; ++i)
    for (int j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
}

// The transpose of `matrix` [columns, steps] as a right operand, packed into `to` [steps * columns].
inline Right pack_transposed(int steps, int columns, const float* matrix, float* to) {
  const auto pack = [&](int64_t first, int width) {
    transpose(width, steps, matrix + first * steps, steps, to + first * steps, width);
  };
  for_each_panel(columns, [&](int first, auto vectors) { pack(first, vectors * kWidth); });
  pack(columns / kWidth * kWidth, columns % kWidth);
  return {to};
}

inline void add_row(int count, const float* from, float* to) {
  for_each_vector(count, [&](int i, int n) { store_lanes(to + i, load_lanes(to + i, n) + load_lanes(from + i, n), n); });
}

// Adds the rows of `from` [rows, columns] to `to` [columns].
inline void add_rows(int rows, int columns, const float* from, float* to) {
  for_each_vector(columns, [&](int i, int lanes) {
    Floats sum = load_lanes(to + i, lanes);
    for (int64_t row = 0; row < rows; ++row) sum += load_lanes(from + row * columns + i, lanes);
    store_lanes(to + i, sum, lanes);
  });
}

// Into how many equal shares to cut a sum, so that each has `kLeast` multiplications and is worth a thread.
// The shares are added in order, so a sum has the same bits on every run with as many threads.
inline int shares_of(int64_t multiplications) {
  constexpr int64_t kLeast = 1 << 19;
  return int(std::clamp<int64_t>(multiplications / kLeast, 1, thread_count()));
}

}  // namespace
}  // namespace scatr
