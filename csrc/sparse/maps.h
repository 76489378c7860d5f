// Neighbour maps: what the CPU and CUDA share. Voxels are sorted by (batch, y, x, z).
#pragma once

#include <vector>

#include "common/array.h"
#include "sparse/sizes.h"

namespace scatr {
namespace {

struct alignas(16) Coord {
  int32_t batch, z, y, x;

  // Increases with the voxels' order. Axes are under 2^15 long, so padding falls between the grid's keys.
  SCATR_HOST_DEVICE int64_t key() const { return ((int64_t{batch} * 65536 + y) * 65536 + x) * 65536 + z; }
};

// Whether a voxel follows the one before it. Past 2^15, or below zero, keys would name other cells.
SCATR_HOST_DEVICE bool in_order(const Coord* coords, int64_t i) {
  const Coord at = coords[i];
  return (at.batch | at.z | at.y | at.x) >> 15 == 0 && (i == 0 || coords[i - 1].key() < at.key());
}

inline Coord* coords_of(const Array& array) {
  SCATR_CHECK(uintptr_t(array.pointer) % alignof(Coord) == 0, "coords must be aligned to 16 bytes: copy them");
  return reinterpret_cast<Coord*>(array.data<int32_t>({kAny, 4}));
}

// A convolution along one axis: tap t of output o reads input `o * stride - padding + t`.
struct WindowAxis {
  int kernel, stride, padding;

  SCATR_HOST_DEVICE int first_input(int output) const { return output * stride - padding; }

  // The outputs that read `input` are those from `first_output` up to, but without, `end_output`.
  SCATR_HOST_DEVICE int first_output(int input) const {
    return input + padding < kernel ? 0 : (input + padding - kernel) / stride + 1;
  }
  SCATR_HOST_DEVICE int end_output(int input, int outputs) const {
    const int end = (input + padding) / stride + 1;
    return end < outputs ? end : outputs;
  }
};

struct Window {
  WindowAxis z, y, x;

  // Kernel, stride and padding, each as (z, y, x).
  explicit Window(const std::vector<int>& n) {
    SCATR_CHECK(n.size() == 9, "a window is 9 numbers");
    z = {n[0], n[3], n[6]}, y = {n[1], n[4], n[7]}, x = {n[2], n[5], n[8]};
    SCATR_CHECK(z.kernel > 0 && z.kernel * columns() <= kMaxTaps, "a kernel has from 1 to %d taps", kMaxTaps);
  }
  SCATR_HOST_DEVICE int columns() const { return y.kernel * x.kernel; }
};

// Finds the inputs under each output's window. A column of the window is a run of keys, so one search serves it.
struct NeighbourSearch {
  const Coord *inputs, *outputs;
  int input_count, output_count;
  Window window;
  int32_t* neighbours;  // [taps, output_count]; taps run over (z, y, x), as in the weights

  NeighbourSearch(const Array& in, const Array& out, const std::vector<int>& numbers, const Array& map)
      : inputs(coords_of(in)), outputs(coords_of(out)), input_count(in.size(0)), output_count(out.size(0)),
        window(numbers), neighbours(map.data<int32_t>({window.z.kernel * window.columns(), output_count})) {}

  // The lowest cell in a column of an output's window has the key `corner_key + column_offset`.
  SCATR_HOST_DEVICE int64_t corner_key(int output) const {
    const Coord at = outputs[output];
    return Coord{at.batch, window.z.first_input(at.z), window.y.first_input(at.y), window.x.first_input(at.x)}.key();
  }
  SCATR_HOST_DEVICE int64_t column_offset(int column) const {
    return Coord{0, 0, column / window.x.kernel, column % window.x.kernel}.key();
  }

  SCATR_HOST_DEVICE int first_input_from(int64_t key) const {
    int low = 0;
    for (int high = input_count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (inputs[middle].key() < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // `key` is the column's lowest and `input` is `first_input_from(key)`. `key_of(input_count)` must match nothing.
  template <class KeyOf>
  SCATR_HOST_DEVICE void fill_column(int output, int column, int64_t key, int input, KeyOf key_of) const {
    for (int tap_z = 0; tap_z < window.z.kernel; ++tap_z) {
      const int found = key_of(input) == key + tap_z;
      neighbours[int64_t(tap_z * window.columns() + column) * output_count + output] = input | (found - 1);  // or -1
      input += found;
    }
  }
};

// One bit for each cell of a strided convolution's output, in the voxels' order: reading it out sorts them.
struct Occupancy {
  uint32_t* words;
  int64_t word_count;
  int batch_size, z_cells, y_cells, x_cells;

  // `shape` is (batch, z, y, x).
  Occupancy(const Array& array, const std::vector<int>& shape) {
    SCATR_CHECK(shape.size() == 4, "a grid is 4 numbers");
    batch_size = shape[0], z_cells = shape[1], y_cells = shape[2], x_cells = shape[3];
    word_count = ceil_div(int64_t{batch_size} * z_cells * y_cells * x_cells, 32);
    words = array.data<uint32_t>({word_count});
  }

  // Calls `set_bits(word, bits)` for each output cell whose window holds `input`.
  template <class SetBits>
  SCATR_HOST_DEVICE void mark(Coord input, const Window& window, SetBits set_bits) const {
    if (input.batch < 0 || input.batch >= batch_size) return;
    const int first_z = window.z.first_output(input.z), end_z = window.z.end_output(input.z, z_cells);
    const int first_y = window.y.first_output(input.y), end_y = window.y.end_output(input.y, y_cells);
    const int first_x = window.x.first_output(input.x), end_x = window.x.end_output(input.x, x_cells);
    for (int y = first_y; y < end_y; ++y)
      for (int x = first_x; x < end_x; ++x)
        for (int z = first_z; z < end_z; ++z) {
          const int64_t cell = ((int64_t{input.batch} * y_cells + y) * x_cells + x) * z_cells + z;
          set_bits(words + cell / 32, 1u << cell % 32);
        }
  }

  // Writes the coordinates of a word's set bits from `out` on, and returns their end.
  SCATR_HOST_DEVICE Coord* list(int64_t word, Coord* out) const {
    uint32_t bits = words[word];
    if (!bits) return out;
    const int64_t column = word * 32 / z_cells, row = column / x_cells;
    Coord at{int(row / y_cells), int(word * 32 % z_cells), int(row % y_cells), int(column % x_cells)};
    for (; bits; bits >>= 1) {
      if (bits & 1) *out++ = at;
      if (++at.z < z_cells) continue;
      at.z = 0;
      if (++at.x < x_cells) continue;
      at.x = 0;
      if (++at.y < y_cells) continue;
      at.y = 0, ++at.batch;
    }
    return out;
  }
};

}  // namespace
}  // namespace scatr
