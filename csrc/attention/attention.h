// Multi-scale deformable attention: the problem's description and the maths shared by CPU and CUDA.
//
//   value     [B, S, Hv, D]        S = sum of height * width over the levels; Hv is H or 1
//   locations [B, Q, Hl, L, P, 2]  (x, y) in 0..1, float32; Hl is H or 1
//   weights   [B, Q, H, L, P]      float32
//   output    [B, Q, H * D]        of the value's type
#pragma once

#include <vector>

#include "common/array.h"

namespace scatr {
namespace {

constexpr int kMaxLevels = 64;
constexpr int64_t kMaxCount = int64_t{1} << 29;  // of pixels, channels, points and output rows: all are ints
constexpr int kMaxChannels = 1 << 20;            // of a head: a CUDA grid has at most 65,535 blocks along y

struct Level {
  int height, width;
  int start;  // of the level's first pixel, along S
};

struct Problem {
  int batch, queries, pixels, heads, value_heads, location_heads, channels, level_count, points;
  Level levels[kMaxLevels];

  SCATR_HOST_DEVICE int points_per_head() const { return level_count * points; }
  SCATR_HOST_DEVICE int pixel_stride() const { return value_heads * channels; }
  SCATR_HOST_DEVICE int64_t sample_offset(int sample) const { return int64_t(sample) * pixels * pixel_stride(); }
  SCATR_HOST_DEVICE int head_offset(int head) const { return value_heads == 1 ? 0 : head * channels; }
  // A head's first point, counted in points. `query` runs over B * Q.
  SCATR_HOST_DEVICE int64_t first_weight(int64_t query, int head) const {
    return (query * heads + head) * points_per_head();
  }
  SCATR_HOST_DEVICE int64_t first_location(int64_t query, int head) const {
    return (query * location_heads + (location_heads == 1 ? 0 : head)) * points_per_head();
  }
};

// `shapes` is height and width of each level in turn.
inline Problem read_problem(const Array& value, const std::vector<int64_t>& shapes, const Array& locations,
                            const Array& weights) {
  const int64_t pixels = value.size(1), value_heads = value.size(2), channels = value.size(3);
  const int64_t batch = weights.size(0), queries = weights.size(1), heads = weights.size(2);
  const int64_t levels = shapes.size() / 2, points = weights.size(4), location_heads = locations.size(2);
  SCATR_CHECK(heads > 0, "needs at least one head");
  SCATR_CHECK(levels <= kMaxLevels, "takes at most %d levels, not %ld", kMaxLevels, levels);
  SCATR_CHECK(channels <= kMaxChannels, "takes at most %d channels a head, not %ld", kMaxChannels, channels);
  SCATR_CHECK(pixels <= kMaxCount && batch * queries * heads <= kMaxCount && heads * channels <= kMaxCount &&
                  heads * levels * points <= kMaxCount,
              "S, B * Q * H, H * D and H * L * P must each be at most %ld", kMaxCount);
  SCATR_CHECK(value.numel() <= batch * INT32_MAX, "one sample's value must hold fewer than 2^31 numbers");
  value.check_shape({batch, pixels, value_heads == 1 ? 1 : heads, channels});
  locations.check_shape({batch, queries, location_heads == 1 ? 1 : heads, levels, points, 2});
  weights.check_shape({batch, queries, heads, levels, points});

  Problem problem{int(batch),          int(queries),  int(pixels), int(heads),  int(value_heads),
                  int(location_heads), int(channels), int(levels), int(points), {}};
  int64_t start = 0;
  for (int i = 0; i < levels; ++i) {
    const int64_t height = shapes[2 * i], width = shapes[2 * i + 1];
    SCATR_CHECK(0 <= height && height <= kMaxCount && 0 <= width && width <= kMaxCount,
                "a level cannot have the shape (%ld, %ld)", height, width);
    problem.levels[i] = {int(height), int(width), int(start)};
    start += height * width;
    SCATR_CHECK(start <= pixels, "the levels hold more pixels than the value's %ld", pixels);
  }
  SCATR_CHECK(start == pixels, "the levels hold %ld pixels, but the value has %ld", start, pixels);
  return problem;
}

template <class T>
struct Inputs {
  const T* value;
  const float* locations;
  const float* weights;
};

// Each is float32 and shaped as its input. The value's may be null.
struct Gradients {
  float* value;
  float* locations;
  float* weights;
};

inline Gradients read_gradients(const Problem& p, const Array& value, const Array& locations, const Array& weights) {
  return {value.data<float>({p.batch, p.pixels, p.value_heads, p.channels}),
          locations.data<float>({p.batch, p.queries, p.location_heads, p.level_count, p.points, 2}),
          weights.data<float>({p.batch, p.queries, p.heads, p.level_count, p.points})};
}

// Calls `body(inputs, rows)` in the value's type. `rows` is the output or its gradient.
template <class Body>
void with_inputs(const Problem& p, const Array& value, const Array& locations, const Array& weights,
                 const Array& rows, const Body& body) {
  dispatch<float, Half, BFloat16>(value, [&](auto zero) {
    using T = decltype(zero);
    body(Inputs<T>{value.data<T>(), locations.data<float>(), weights.data<float>()},
         rows.data<T>({p.batch, p.queries, p.heads * p.channels}));
  });
}

// The four pixels round a point, as top left, top right, bottom left, bottom right.
struct Cell {
  int pixel[4];       // along S, or -1 outside the level
  float right, down;  // the point's place in the cell, in 0..1
};

// False if the point touches no pixel. NaN and huge coordinates end here, before any becomes an integer.
SCATR_HOST_DEVICE bool find_cell(const Level& level, float location_x, float location_y, Cell& cell) {
  const float x = location_x * level.width - 0.5f, y = location_y * level.height - 0.5f;
  if (!(x >= -1 && x < level.width && y >= -1 && y < level.height)) return false;
  const float left = floorf(x), top = floorf(y);
  const int column = int(left), row = int(top);
  const bool has_left = column >= 0, has_right = column + 1 < level.width;
  const bool has_top = row >= 0, has_bottom = row + 1 < level.height;
  const int first = level.start + row * level.width + column;
  cell.pixel[0] = has_top && has_left ? first : -1;
  cell.pixel[1] = has_top && has_right ? first + 1 : -1;
  cell.pixel[2] = has_bottom && has_left ? first + level.width : -1;
  cell.pixel[3] = has_bottom && has_right ? first + level.width + 1 : -1;
  cell.right = x - left;
  cell.down = y - top;
  return true;
}

// The bilinear weight of one of a cell's four pixels.
SCATR_HOST_DEVICE float corner_share(const Cell& cell, int corner) {
  return (corner & 1 ? cell.right : 1 - cell.right) * (corner & 2 ? cell.down : 1 - cell.down);
}

struct PointGradient {
  float weight, x, y;
};

// `dots` holds each corner's channels dotted with the output's gradient, and 0 for a corner outside.
SCATR_HOST_DEVICE PointGradient point_gradient(const Level& level, const Cell& cell, float weight, const float* dots) {
  const float top_slope = dots[1] - dots[0], bottom_slope = dots[3] - dots[2];
  const float top = dots[0] + cell.right * top_slope, bottom = dots[2] + cell.right * bottom_slope;
  return {top + cell.down * (bottom - top),
          weight * level.width * (top_slope + cell.down * (bottom_slope - top_slope)),
          weight * level.height * (bottom - top)};
}

}  // namespace
}  // namespace scatr
