// The loader's passes over a frame's points, whose rows are x, y, z, intensity and age. Each runs on one thread.
#include "common/cpu.h"

namespace scatr {
namespace {

using Four = Vec<float, 4>;
constexpr int kColumns = 5;

// Writes a sweep's far points from row `start` of `merged` on, and returns the row after the last. `values` holds a
// point every `stride` floats. `matrix` is the upper three rows of the pose.
int64_t move_sweep(Array values, int64_t stride, std::vector<float> matrix, float near, bool intensity, float age,
                   int64_t start, Array merged) {
  SCATR_CHECK(stride >= 4 && matrix.size() == 12, "needs four floats a point, and a matrix of 3 x 4");
  const float* point = values.data<float>({kAny});
  const int64_t count = (values.size(0) + stride - 4) / stride;
  SCATR_CHECK(0 <= start && start + count <= merged.size(0), "the points do not fit");
  float* const out = merged.data<float>({kAny, kColumns});
  Four columns[4];
  for (int i = 0; i < 4; ++i) columns[i] = Four{matrix[i], matrix[4 + i], matrix[8 + i], 0};
  int64_t row = start;
  for (int64_t i = 0; i < count; ++i, point += stride) {
    const float x = point[0], y = point[1], strength = point[3];
    const Four moved = x * columns[0] + y * columns[1] + point[2] * columns[2] + columns[3];
    memcpy(out + row * kColumns, &moved, sizeof moved);
    out[row * kColumns + 3] = intensity && std::isfinite(strength) ? strength : 0;
    out[row * kColumns + 4] = age;
    row += !((std::abs(x) < near) & (std::abs(y) < near));  // non-finite points stay, for the voxelizer to drop
  }
  return row;
}
SCATR_EXPORT(move_sweep);

// In place on a sweep [N, 4]: drops the points whose place is not finite, and returns how many are left.
// An intensity that is negative or not finite becomes 0.
int64_t clean_points(Array points_) {
  float *const points = points_.data<float>({kAny, 4}), *to = points;
  const Four least{-INFINITY, -INFINITY, -INFINITY, 0};
  for (const float *from = points, *end = points + points_.numel(); from < end; from += 4) {
    Four point;
    memcpy(&point, from, sizeof point);
    const auto finite = point - point == 0;
    point = finite & (point > least) ? point : Four{};
    memcpy(to, &point, sizeof point);
    to += 4 & finite[0] & finite[1] & finite[2];
  }
  return (to - points) / 4;
}
SCATR_EXPORT(clean_points);

// In place on a sweep [N, 4], in double precision.
void move_points(Array points_, Array pose_) {
  using Wide = Vec<double, 4>;
  float* point = points_.data<float>({kAny, 4});
  const double* pose = pose_.data<double>({4, 4});
  Wide columns[4];
  for (int i = 0; i < 4; ++i) columns[i] = Wide{pose[i], pose[4 + i], pose[8 + i], 0};
  for (const float* end = point + points_.numel(); point < end; point += 4) {
    const Wide moved = columns[3] + double{point[0]} * columns[0] + double{point[1]} * columns[1] + double{point[2]} * columns[2];
    const Four narrow = __builtin_convertvector(moved, Four);
    memcpy(point, &narrow, 3 * sizeof(float));
  }
}
SCATR_EXPORT(move_points);

struct Box {
  float x, y, z, length, width, height, cos, sin;

  bool holds(const float* point) const {
    const float dx = point[0] - x, dy = point[1] - y;
    return (std::abs(dx * cos + dy * sin) <= length / 2) & (std::abs(dy * cos - dx * sin) <= width / 2) &
           (std::abs(point[2] - z) <= height / 2);
  }
};

// Which cells of 1 m some box may reach. The grid wraps around, so it serves any range.
struct Sieve {
  static constexpr int kSide = 256;
  std::vector<char> covered = std::vector<char>(kSide * kSide);

  // The nearest integer, from the low bits of a sum. NaN and huge values land in some cell, and fail the exact test.
  static int cell(float metres) { return bit_cast<int32_t>(metres + 0x1.8p23f) & (kSide - 1); }
  char& at(int i, int j) { return covered[i % kSide * kSide + j % kSide]; }

  void add(const Box& box) {
    const float cos = std::abs(box.cos), sin = std::abs(box.sin), margin = 0.01f;
    const float reach_x = (box.length * cos + box.width * sin) / 2 + margin;
    const float reach_y = (box.length * sin + box.width * cos) / 2 + margin;
    for (int i = 0; i < kSide && i <= 2 * reach_x + 1; ++i)
      for (int j = 0; j < kSide && j <= 2 * reach_y + 1; ++j) at(cell(box.x - reach_x) + i, cell(box.y - reach_y) + j) = 1;
  }
};

// Writes the points outside `boxes` [K, 7], then each box's `counts` of the `clouds`, whose x, y and z are shares of
// the box's size. `mirror` is 1 or -1, and multiplies their y. Returns the number of rows written.
int64_t paste_clouds(Array points_, Array boxes_, Array clouds_, std::vector<int64_t> counts, float mirror, Array out_) {
  const int64_t size = points_.size(0);
  const float* points = points_.data<float>({size, kColumns});
  const double* values = boxes_.data<double>({int64_t(counts.size()), 7});
  std::vector<Box> boxes;
  Sieve sieve;
  int64_t pasted = 0;
  for (const int64_t count : counts) {
    const double* v = values + 7 * boxes.size();
    boxes.push_back({float(v[0]), float(v[1]), float(v[2]), float(v[3]), float(v[4]), float(v[5]),
                     float(std::cos(v[6])), float(std::sin(v[6]))});
    sieve.add(boxes.back());
    SCATR_CHECK(count >= 0, "a count is negative");
    pasted += count;
  }
  const Half* cloud = clouds_.data<Half>({pasted, kColumns});
  float *const out = out_.data<float>({size + pasted, kColumns}), *to = out;

  const char* covered = sieve.covered.data();
  for (const float* point = points; point < points + size * kColumns; point += kColumns) {
    const auto holds = [&](const Box& box) { return box.holds(point); };
    const bool near = covered[Sieve::cell(point[0]) * Sieve::kSide + Sieve::cell(point[1])];
    if (near && std::any_of(boxes.begin(), boxes.end(), holds)) continue;
    memcpy(to, point, kColumns * sizeof(float));
    to += kColumns;
  }
  for (size_t k = 0; k < boxes.size(); ++k) {
    const Box box = boxes[k];
    for (int64_t i = 0; i < counts[k]; ++i, cloud += kColumns, to += kColumns) {
      const float along = to_float(cloud[0]) * box.length, across = to_float(cloud[1]) * box.width * mirror;
      to[0] = box.x + along * box.cos - across * box.sin, to[1] = box.y + along * box.sin + across * box.cos;
      to[2] = box.z + to_float(cloud[2]) * box.height, to[3] = to_float(cloud[3]), to[4] = to_float(cloud[4]);
    }
  }
  return (to - out) / kColumns;
}
SCATR_EXPORT(paste_clouds);

}  // namespace
}  // namespace scatr
