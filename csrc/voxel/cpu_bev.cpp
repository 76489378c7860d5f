// to_bev on the CPU: a table names each cell's voxel, and the map is then written once, front to back.
#include "common/cpu_memory.h"
#include "voxel/bev.h"

namespace scatr {
namespace {

void fill_table(const BevShape& shape, const int32_t* coords, int64_t voxels, int32_t* table) {
  std::fill_n(table, shape.pillars() * shape.height, -1);
  for (int64_t voxel = 0; voxel < voxels; ++voxel) {
    const Coords at = coords_at(coords, voxel);
    if (at.batch == -1) continue;
    SCATR_CHECK(shape.contains(at), "coords[%ld] is (%d, %d, %d, %d), outside the batch or the grid", voxel, at.batch,
                at.z, at.y, at.x);
    table[shape.pillar(at) * shape.height + at.z] = int32_t(voxel);
  }
}

// Spreads or gathers one voxel's channels. The usual heights are constants, so that their loops vectorise.
template <class Body>
void with_height(int64_t height, const Body& body) {
  if (height == 1) body(std::integral_constant<int64_t, 1>{});
  else if (height == 2) body(std::integral_constant<int64_t, 2>{});
  else body(height);
}

template <class T, class Height>
void write_pillars(const T* features, const int32_t* table, int64_t channels, Height height, int64_t begin,
                   int64_t end, T* __restrict bev) {
  // Zeroing a stretch that stays in the first-level cache costs less than zeroing each gap.
  const int64_t size = channels * height, stretch = ceil_div(int64_t{8192}, size * sizeof(T));
  for (int64_t first = begin; first < end; first += stretch) {
    const int64_t last = std::min(first + stretch, end);
    memset(bev + first * size, 0, (last - first) * size * sizeof(T));
    for (int64_t pillar = first; pillar < last; ++pillar)
      for (int64_t z = 0; z < height; ++z)
        if (const int64_t voxel = table[pillar * height + z]; voxel >= 0)
          for (int64_t c = 0; c < channels; ++c) bev[pillar * size + c * height + z] = features[voxel * channels + c];
  }
}

void to_bev(Array features_, Array coords, Array table_, Array bev_) {
  const BevShape shape(bev_);
  const int64_t voxels = features_.size(0);
  int32_t* table = shape.table(table_);
  fill_table(shape, coords.data<int32_t>({voxels, 4}), voxels, table);
  if (!shape.pillar_size()) return;
  dispatch<float, Half, BFloat16>(features_, [&](auto zero) {
    using T = decltype(zero);
    const T* features = features_.data<T>({voxels, shape.channels});
    T* bev = shape.data<T>(bev_);
    prefer_huge_pages(bev, bev_.numel());
    parallel_for(shape.pillars(), (1 << 16) / shape.pillar_size(), [&](int64_t begin, int64_t end) {
      with_height(shape.height,
                  [&](auto height) { write_pillars(features, table, shape.channels, height, begin, end, bev); });
    });
  });
}
SCATR_EXPORT(to_bev);

void to_bev_backward(Array grad_, Array coords_, Array grad_features_) {
  const BevShape shape(grad_);
  const int64_t voxels = coords_.size(0), channels = shape.channels;
  const int32_t* coords = coords_.data<int32_t>({voxels, 4});
  dispatch<float, Half, BFloat16>(grad_, [&](auto zero) {
    using T = decltype(zero);
    const T* grad = shape.data<T>(grad_);
    T* grad_features = grad_features_.data<T>({voxels, channels});
    parallel_for(voxels, 1024, [&](int64_t begin, int64_t end) {
      with_height(shape.height, [&](auto height) {
        for (int64_t voxel = begin; voxel < end; ++voxel) {
          const Coords at = coords_at(coords, voxel);
          T* __restrict to = grad_features + voxel * channels;
          if (!shape.contains(at)) {
            std::fill_n(to, channels, zero);
            continue;
          }
          const T* from = grad + shape.pillar(at) * shape.pillar_size() + at.z;
          for (int64_t c = 0; c < channels; ++c) to[c] = from[c * height];
        }
      });
    });
  });
}
SCATR_EXPORT(to_bev_backward);

}  // namespace
}  // namespace scatr
