// What the CPU and CUDA forms of voxelize share: the grid's arithmetic and the checked arguments.
#pragma once

#include <algorithm>
#include <vector>

#include "common/array.h"

namespace scatr {
namespace {

// MAX_POINTS and MAX_CELLS in scatr/ops/voxel_grid.py. A cell's key and a point's index fit one word together.
constexpr int kPointBits = 29, kKeyBits = 34;

// The entries of `totals`.
enum Total { kVoxelCount, kBadBatchIndex, kTotals };

struct Axis {
  float low, high, step;  // metres; the range is [low, high)
  int32_t cells;

  // False for NaN and the infinities too.
  SCATR_HOST_DEVICE bool contains(float p) const { return (p >= low) & (p < high); }

  // Rounding can carry a point just below `high` to one past the last cell.
  SCATR_HOST_DEVICE int32_t cell(float p) const {
    const float index = ((contains(p) ? p : low) - low) / step, last = float(cells - 1);
    return int32_t(index < last ? index : last);
  }
};

struct Grid {
  Axis x, y, z;
  int32_t batch_size;

  SCATR_HOST_DEVICE uint64_t cells_per_sample() const { return uint64_t(y.cells) * x.cells * z.cells; }
  SCATR_HOST_DEVICE uint64_t cells() const { return batch_size * cells_per_sample(); }
  SCATR_HOST_DEVICE bool has_sample(int64_t sample) const { return uint64_t(sample) < uint64_t(batch_size); }

  // The cell's number in (batch, y, x, z) order, or `outside`. Without a branch, so that loops vectorise.
  SCATR_HOST_DEVICE uint64_t key(int64_t sample, float px, float py, float pz, uint64_t outside) const {
    const bool inside = has_sample(sample) & x.contains(px) & y.contains(py) & z.contains(pz);
    const uint64_t row = uint64_t(sample) * uint32_t(y.cells) + uint32_t(y.cell(py));
    const uint64_t cell = (row * uint32_t(x.cells) + uint32_t(x.cell(px))) * uint32_t(z.cells) + uint32_t(z.cell(pz));
    return inside ? cell : outside;
  }
};

struct Cloud {
  const float* points;         // [N, F]
  const int64_t* batch_index;  // [N], or null for one sample
  int32_t size, channels;
  Grid grid;

  // `metres` is the voxel size, then the range; `shape` is (B, Z, Y, X).
  Cloud(Array points_, Array batch_index_, const std::vector<float>& metres, const std::vector<int32_t>& shape)
      : points(points_.data<float>({kAny, kAny})),
        batch_index(batch_index_.data<int64_t>({points_.size(0)})),
        size(int32_t(points_.size(0))),
        channels(int32_t(points_.size(1))) {
    SCATR_CHECK(metres.size() == 9 && shape.size() == 4 && channels >= 3, "the grid or the points are malformed");
    const auto axis = [&](int i) { return Axis{metres[3 + i], metres[6 + i], metres[i], shape[3 - i]}; };
    grid = {axis(0), axis(1), axis(2), shape[0]};
    SCATR_CHECK(points_.size(0) <= 1 << kPointBits && grid.cells() - 1 < uint64_t{1} << kKeyBits, "too large");
  }

  SCATR_HOST_DEVICE const float* point(int32_t i) const { return points + int64_t(i) * channels; }
  SCATR_HOST_DEVICE int64_t sample(int32_t i) const { return batch_index ? batch_index[i] : 0; }
};

// Voxel v holds the points order[starts[v] : starts[v] + counts[v]], in input order.
struct Groups {
  int32_t* order;        // [N]: the points in range sorted by cell, those that a cap drops included; then -1
  int32_t* point_voxel;  // [N]
  int32_t* starts;       // [V]
  int32_t* counts;       // [V]
  int32_t points, rows;  // N, V

  Groups(int64_t size, Array order_, Array point_voxel_, Array starts_, Array counts_)
      : order(order_.data<int32_t>({size})),
        point_voxel(point_voxel_.data<int32_t>({size})),
        starts(starts_.data<int32_t>({kAny})),
        counts(counts_.data<int32_t>({starts_.size(0)})),
        points(int32_t(size)),
        rows(int32_t(starts_.size(0))) {}
};

struct alignas(16) Coords {
  int32_t batch = -1, z = -1, y = -1, x = -1;  // as in a spare row
};

// Like the groups that voxelize fills, these have a row for each voxel that there could be.
struct Means {
  float* features;  // [V, F]
  Coords* coords;   // [V]

  Means(const Cloud& cloud, const Groups& groups, int32_t max_voxels, Array features_, Array coords_)
      : features(features_.data<float>({groups.rows, cloud.channels})),
        coords(reinterpret_cast<Coords*>(coords_.data<int32_t>({groups.rows, 4}))) {
    const int64_t most = cloud.grid.batch_size * std::min<int64_t>(cloud.grid.cells_per_sample(), max_voxels);
    SCATR_CHECK(groups.rows == std::min<int64_t>(cloud.size, most), "the outputs have the wrong number of rows");
  }
};

// A voxel's coordinates come from one of its points, which is cheaper than dividing its key.
SCATR_HOST_DEVICE Coords coords_of(const Cloud& cloud, int32_t i) {
  const float* p = cloud.point(i);
  return {int32_t(cloud.sample(i)), cloud.grid.z.cell(p[2]), cloud.grid.y.cell(p[1]), cloud.grid.x.cell(p[0])};
}

// Sums are kept in double: a pillar can hold thousands of points.
SCATR_HOST_DEVICE float mean_of(double sum, int32_t count) { return float(sum * (1.0 / count)); }

}  // namespace
}  // namespace scatr
