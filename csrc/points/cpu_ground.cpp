// Levelling the ground. Its twin, `Leveller.twin` in scatr/model/ground.py, says what each step is for.
#include <array>

#include "common/cpu_matmul.h"

namespace scatr {
namespace {

constexpr int kCells = 32, kFine = 4, kSide = kCells * kFine, kGrain = 8192;
constexpr float kEmpty = 1e3f;

using Coarse = std::array<float, kCells * kCells>;

// Of each coarse cell, less the fine grid's rim.
template <class Height>
Coarse coarse_minima(const Height& height) {
  Coarse minima;
  minima.fill(INFINITY);
  for (int y = 1; y < kSide - 1; ++y)
    for (int x = 1; x < kSide - 1; ++x) {
      float& least = minima[y / kFine * kCells + x / kFine];
      least = std::min(least, height(y * kSide + x));
    }
  return minima;
}

// Adds the bilinear interpolation of `coarse` to `fine`.
void add_refined(const Coarse& coarse, float* fine) {
  const auto between = [](int i, const auto& value) {
    const float place = std::max((i + 0.5f) / kFine - 0.5f, 0.f);
    const int low = int(place);
    return value(low) + (place - low) * (value(std::min(low + 1, kCells - 1)) - value(low));
  };
  float rows[kCells][kSide];
  for (int y = 0; y < kCells; ++y)
    for (int x = 0; x < kSide; ++x) rows[y][x] = between(x, [&](int i) { return coarse[y * kCells + i]; });
  for (int y = 0; y < kSide; ++y)
    for (int x = 0; x < kSide; x += kWidth, fine += kWidth)
      store(fine, load(fine) + between(y, [&](int i) { return load(rows[i] + x); }));
}

float trust(float residual, float tolerance) {
  const float error = std::max(2 * residual, -residual) / tolerance, spread = 1 + error * error;
  return 1 / (spread * spread);
}

Coarse product(const float* left, const float* right) {
  Coarse out;
  multiply(kCells, kCells, kCells, {left, kCells}, {right, kCells}, {out.data(), kCells});
  return out;
}

// `basis` is [cells, 3].
Coarse fit_plane(const Coarse& lowest, const float* basis, const float* nearness, const std::vector<float>& tolerances) {
  Coarse plane{};
  for (const float tolerance : tolerances) {
    double system[3][4] = {{0.01}, {0, 0.01}, {0, 0, 0.01}};
    for (size_t cell = 0; cell < plane.size(); ++cell) {
      const float* terms = basis + 3 * cell;
      const double weight = trust(lowest[cell] - plane[cell], tolerance) * nearness[cell];
      const double row[] = {terms[0], terms[1], terms[2], lowest[cell]};
      for (int i = 0; i < 3; ++i)
        for (int j = 0; j < 4; ++j) system[i][j] += weight * row[i] * row[j];
    }
    for (int pivot = 0; pivot < 3; ++pivot)  // positive definite, so no rows need change places
      for (const int i : {(pivot + 1) % 3, (pivot + 2) % 3}) {
        const double factor = system[i][pivot] / system[pivot][pivot];
        for (int j = 0; j < 4; ++j) system[i][j] -= factor * system[pivot][j];
      }
    plane.fill(0);
    for (int i = 0; i < 3; ++i) {
      const float slope = float(system[i][3] / system[i][i]);
      for (size_t cell = 0; cell < plane.size(); ++cell) plane[cell] += slope * basis[3 * cell + i];
    }
  }
  return plane;
}

// `blur` is a matrix for x, then one for y.
Coarse fit_surface(const Coarse& residual, const float* blur, const std::vector<float>& tolerances) {
  const auto blurred = [&](const Coarse& map) { return product(product(blur + map.size(), map.data()).data(), blur); };
  Coarse surface{}, totals, weights;
  for (const float tolerance : tolerances) {
    for (size_t i = 0; i < surface.size(); ++i)
      weights[i] = trust(residual[i] - surface[i], tolerance), totals[i] = weights[i] * residual[i];
    totals = blurred(totals), weights = blurred(weights);
    for (size_t i = 0; i < surface.size(); ++i) surface[i] = totals[i] / (weights[i] + 0.3f);
  }
  return surface;
}

// points [P, 3 or more] of the samples [P] -> rise [B, Y, X] and the levelled points.
void level_ground(Array points_, Array samples_, Array origin_, Array extent_, float sensor_height, Array basis_,
                  Array nearness_, Array blur_, std::vector<float> plane_tolerances, std::vector<float> local_tolerances,
                  Array rise_, Array levelled_) {
  const int64_t count = points_.size(0), batch = rise_.size(0), width = std::max<int64_t>(points_.size(1), 3);
  const float *points = points_.data<float>({count, width}), *blur = blur_.data<float>({2, kCells, kCells});
  const float *origin = origin_.data<float>({2}), *extent = extent_.data<float>({2});
  const float *basis = basis_.data<float>({kCells * kCells, 3}), *nearness = nearness_.data<float>({kCells * kCells});
  const int32_t* samples = samples_.data<int32_t>({count});
  float *rise = rise_.data<float>({batch, kSide, kSide}), *levelled = levelled_.data<float>({count, width});
  SCATR_CHECK(batch < INT32_MAX / (kSide * kSide), "too many samples");
  SCATR_CHECK(std::all_of(samples, samples + count, [=](int32_t sample) { return 0 <= sample && sample < batch; }),
              "a point's sample is out of range");

  const std::unique_ptr<int32_t[]> cells(new int32_t[count]);
  const Scratch heights(count);
  parallel_for(count, kGrain, [=, cells = cells.get(), heights = heights.data()](int64_t begin, int64_t end) {
    const float x0 = origin[0], y0 = origin[1], across = kSide / extent[0], down = kSide / extent[1];
    const auto inside = [](Floats place) {  // NaN gives 0
      return __builtin_convertvector(lesser(greater(place, Floats{}), broadcast(kSide - 1.f)), Ints);
    };
    for_each_vector(end - begin, [&](int64_t first, int lanes) {
      first += begin;
      Floats x{}, y{}, z{};
      for (int i = 0; i < lanes; ++i) {
        const float* point = points + (first + i) * width;
        x[i] = point[0], y[i] = point[1], z[i] = point[2] + sensor_height;
      }
      const Ints within = inside((y - y0) * down) * kSide + inside((x - x0) * across);
      for (int i = 0; i < lanes; ++i) cells[first + i] = samples[first + i] * kSide * kSide + within[i];
      store_lanes(heights + first, z - z == 0 ? z : broadcast(kEmpty), lanes);
    });
  });
  std::vector<float> lowest(rise_.numel(), kEmpty);
  for (int64_t i = 0; i < count; ++i) lowest[cells[i]] = std::min(lowest[cells[i]], heights.data()[i]);
  parallel_tasks(batch, [&](int64_t sample) {
    const float* fine = lowest.data() + sample * kSide * kSide;
    float* ground = rise + sample * kSide * kSide;
    std::fill_n(ground, kSide * kSide, 0.f);
    add_refined(fit_plane(coarse_minima([=](int i) { return fine[i]; }), basis, nearness, plane_tolerances), ground);
    add_refined(fit_surface(coarse_minima([=](int i) { return fine[i] - ground[i]; }), blur, local_tolerances), ground);
  });
  parallel_for(count, kGrain, [=, cells = cells.get()](int64_t begin, int64_t end) {
    std::copy(points + begin * width, points + end * width, levelled + begin * width);
    for (int64_t i = begin; i < end; ++i) levelled[i * width + 2] -= rise[cells[i]];
  });
}
SCATR_EXPORT(level_ground);

}  // namespace
}  // namespace scatr
