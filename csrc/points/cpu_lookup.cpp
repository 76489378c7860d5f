// The points around each box, for the box fitter. The twins in scatr/model/point_lookup.py say what each term is.
#include <numeric>

#include "common/cpu_lanes.h"

namespace scatr {
namespace {

constexpr int kWindow = 9, kTerms = 8, kStateSize = 10;

// Square columns, numbered by sample, row and place in the row. The outermost hold all that is beyond.
struct Columns {
  float x0, y0, side;
  int64_t across, down;

  explicit Columns(const std::vector<float>& grid) {
    SCATR_CHECK(grid.size() == 5 && grid[3] >= 1 && grid[4] >= 1, "a grid is its corner, a side and two counts");
    x0 = grid[0], y0 = grid[1], side = grid[2], across = int64_t(grid[3]), down = int64_t(grid[4]);
  }
  int64_t at(float x, float y, int64_t sample) const {
    const auto inside = [](float place, int64_t count) { return int64_t(std::min(std::max(0.f, place), count - 1.f)); };
    return (sample * down + inside((y - y0) / side, down)) * across + inside((x - x0) / side, across);
  }
};

// means [V, 5 or more] at coords [V, 4] -> the first V rows of points [more, 4], in order of column, and starts.
void sort_by_column(Array means_, Array coords_, std::vector<float> grid, int64_t batch, Array points_, Array starts_) {
  const Columns columns(grid);
  const int64_t count = means_.size(0), width = std::max<int64_t>(means_.size(1), 5), size = batch * columns.down * columns.across;
  const float* means = means_.data<float>({count, width});
  const int32_t* coords = coords_.data<int32_t>({count, 4});
  float* points = points_.data<float>({kAny, 4});
  int64_t* starts = starts_.data<int64_t>({size + 1});
  SCATR_CHECK(count < points_.size(0), "the points do not fit");
  std::vector<int64_t> places(count);
  std::fill_n(starts, size + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    SCATR_CHECK(0 <= coords[4 * i] && coords[4 * i] < batch, "a voxel's sample is out of range");
    ++starts[places[i] = columns.at(means[width * i], means[width * i + 1], coords[4 * i])];
  }
  std::partial_sum(starts, starts + size + 1, starts);
  for (int64_t i = count - 1; i >= 0; --i) {
    float* to = points + 4 * --starts[places[i]];
    std::copy_n(means + width * i, 3, to), to[3] = means[width * i + 4];
  }
}
SCATR_EXPORT(sort_by_column);

// `xs` and `ys` hold the `count` points twice over, so that a lag needs no wrapping.
void find_directions(const float* xs, const float* ys, int count, const std::vector<int64_t>& lags, float* directions) {
  Floats sums[2][5] = {};  // for near pairs and far ones: four harmonics, then the weight
  for (const int64_t lag : lags)
    for_each_vector(count, [&](int i, int lanes) {
      const int64_t earlier = count - lag % count + i;
      const Floats dx = load_lanes(xs + i, lanes) - load_lanes(xs + earlier, lanes);
      const Floats dy = load_lanes(ys + i, lanes) - load_lanes(ys + earlier, lanes);
      const Floats squared = dx * dx + dy * dy + 1e-6f, gap = first_lanes(lanes) ? root(squared) : Floats{};
      const Floats cos = (dx * dx - dy * dy) / squared, sin = 2 * dx * dy / squared;
      const Floats weights[] = {gap * exponential(-gap), lesser(gap, broadcast(2.f))};
      const Floats terms[] = {cos, sin, cos * cos - sin * sin, 2 * cos * sin, broadcast(1.f)};
      for (int w = 0; w < 2; ++w)
        for (int t = 0; t < 5; ++t) sums[w][t] += weights[w] * terms[t];
    });
  for (const auto& sum : sums)
    for (int t = 0; t < 4; ++t) *directions++ = 4 * reduce_sum(sum[t]) / (reduce_sum(sum[4]) + 0.1f);
}

// boxes [B, Q, 10], turned by cos and sin [B, Q] -> terms [B, Q, K, 8], totals [B, Q] and directions [B, Q, 8].
void points_around(Array boxes_, Array cos_, Array sin_, Array points_, Array starts_, std::vector<float> grid, float margin,
                   int64_t quota, std::vector<int64_t> lags, Array terms_, Array totals_, Array directions_) {
  const Columns columns(grid);
  const int64_t batch = terms_.size(0), queries = terms_.size(1), samples = terms_.size(2);
  const float *boxes = boxes_.data<float>({batch, queries, kStateSize}), *points = points_.data<float>({kAny, 4});
  const float *cosines = cos_.data<float>({batch, queries}), *sines = sin_.data<float>({batch, queries});
  const int64_t* starts = starts_.data<int64_t>({batch * columns.down * columns.across + 1});
  float *terms = terms_.data<float>({batch, queries, samples, kTerms}), *totals = totals_.data<float>({batch, queries});
  float* directions = directions_.data<float>({batch, queries, 8});
  const int64_t last = starts_.numel() - 1;
  SCATR_CHECK(std::is_sorted(starts, starts + last + 1) && starts[0] >= 0 && starts[last] < points_.size(0),
              "the columns' starts must rise, and end before the last point");
  SCATR_CHECK(samples > 0 && std::all_of(lags.begin(), lags.end(), [](int64_t lag) { return lag >= 0; }),
              "needs at least one point a box, and no negative lag");
  parallel_for(batch * queries, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> xs(2 * samples), ys(2 * samples);
    for (int64_t query = begin; query < end; ++query) {
      const float *box = boxes + query * kStateSize, cos = cosines[query], sin = sines[query];
      const float half_length = std::exp(std::clamp(box[3], -2.f, 3.f)) / 2;
      const float half_width = std::exp(std::clamp(box[4], -2.f, 3.f)) / 2;
      const float spacing = std::max((half_length + margin) / (kWindow / 2), columns.side);
      int64_t firsts[kWindow * kWindow], counts[kWindow * kWindow], total = 0, shared = 0;
      for (int i = 0; i < kWindow * kWindow; ++i) {
        const float dx = (i % kWindow - kWindow / 2) * spacing, dy = (i / kWindow - kWindow / 2) * spacing;
        const bool near = (std::abs(dx * cos + dy * sin) < half_length + margin) &
                          (std::abs(dy * cos - dx * sin) < half_width + margin);
        const int64_t* column = starts + columns.at(box[0] + dx, box[1] + dy, query / queries);
        firsts[i] = column[0], counts[i] = (column[1] - column[0]) * near;
        total += counts[i], shared += std::min(counts[i], quota);
      }
      totals[query] = float(total);

      int chosen = 0;
      float reached = std::min(counts[0], quota), *to = terms + query * samples * kTerms;
      for (int64_t k = 0; k < samples; ++k, to += kTerms) {
        const float along = shared * ((k + 0.5f) / samples);
        while (reached < along) reached += std::min(counts[++chosen], quota);
        const float share = 1 - (reached - along) / std::max<int64_t>(std::min(counts[chosen], quota), 1);
        const float* point = points + 4 * (firsts[chosen] + int64_t(share * 0.999f * counts[chosen]));
        const float dx = point[0] - box[0], dy = point[1] - box[1];
        const float ahead = xs[k] = xs[samples + k] = dx * cos + dy * sin;
        const float left = ys[k] = ys[samples + k] = dy * cos - dx * sin;
        to[0] = ahead, to[1] = left, to[2] = point[2] - box[2], to[3] = point[2] + 1;
        to[4] = std::clamp(std::abs(ahead) - half_length, -1.f, 1.f);
        to[5] = std::clamp(std::abs(left) - half_width, -1.f, 1.f);
        to[6] = std::clamp(ahead * left, -4.f, 4.f) / 2, to[7] = point[3] * 10;
      }
      find_directions(xs.data(), ys.data(), int(samples), lags, directions + 8 * query);
    }
  });
}
SCATR_EXPORT(points_around);

}  // namespace
}  // namespace scatr
