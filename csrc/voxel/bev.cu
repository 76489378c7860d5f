// to_bev on a GPU: a table names each cell's voxel, and the map is then written once, in whole cache lines.
#include "voxel/bev.h"
#include "voxel/rows.h"

namespace scatr {
namespace {

__global__ void __launch_bounds__(kRowThreads)
    fill_table(BevShape shape, const int32_t* coords, int64_t voxels, int32_t* table) {
  const int64_t voxel = global_thread_index();
  if (voxel >= voxels) return;
  const Coords at = coords_at(coords, voxel);
  // A maximum, so that even repeated coordinates give the CPU's result.
  if (shape.contains(at)) atomicMax(table + shape.pillar(at) * shape.height + at.z, int32_t(voxel));
}

template <class T, int Width>
__global__ void __launch_bounds__(kRowThreads)
    write_pillars(BevShape shape, const T* features, const int32_t* table, Teams teams, T* bev) {
  using Values = Pack<T, Width>;
  const int height = int(shape.height);
  teams.for_each(blockIdx.x, shape.pillars(), [&](int64_t pillar, int pack) {
    const int32_t* cells = table + pillar * height;
    Values values{};
    if (height == 1) {
      if (const int64_t voxel = *cells; voxel >= 0)
        values = reinterpret_cast<const Values*>(features)[voxel * teams.packs + pack];
    } else {
      int channel = pack * Width / height, z = pack * Width % height;
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        if (const int64_t voxel = cells[z]; voxel >= 0) values.at[k] = features[voxel * shape.channels + channel];
        if (++z == height) z = 0, ++channel;
      }
    }
    reinterpret_cast<Values*>(bev)[pillar * teams.packs + pack] = values;
  });
}

void to_bev(Array features_, Array coords, Array table_, Array bev_) {
  const BevShape shape(bev_);
  const int64_t voxels = features_.size(0);
  int32_t* table = shape.table(table_);
  fill_bytes(table, 0xff, table_.numel() * sizeof *table);
  launch(fill_table, ceil_div(voxels, kRowThreads), kRowThreads, 0, shape, coords.data<int32_t>({voxels, 4}), voxels,
         table);
  dispatch<float, Half, BFloat16>(features_, [&](auto zero) {
    using T = decltype(zero);
    const T* features = features_.data<T>({voxels, shape.channels});
    T* bev = shape.data<T>(bev_);
    with_pack_width(shape.pillar_size(), features, bev, [&](auto width) {
      const Teams teams(shape.pillar_size() / width);
      launch(write_pillars<T, decltype(width)::value>, teams.blocks(shape.pillars()), kRowThreads, 0, shape, features,
             table, teams, bev);
    });
  });
}
SCATR_EXPORT(to_bev);

template <class T, int Width>
__global__ void __launch_bounds__(kRowThreads)
    read_voxels(BevShape shape, const T* grad, const int32_t* coords, int64_t voxels, Teams teams, T* grad_features) {
  using Values = Pack<T, Width>;
  teams.for_each(blockIdx.x, voxels, [&](int64_t voxel, int pack) {
    const Coords at = coords_at(coords, voxel);
    Values values{};
    if (shape.contains(at)) {
      const T* from = grad + shape.pillar(at) * shape.pillar_size() + pack * Width * shape.height + at.z;
      if (shape.height == 1) {
        values = *reinterpret_cast<const Values*>(from);
      } else {
#pragma unroll
        for (int k = 0; k < Width; ++k) values.at[k] = from[k * shape.height];
      }
    }
    reinterpret_cast<Values*>(grad_features)[voxel * teams.packs + pack] = values;
  });
}

void to_bev_backward(Array grad_, Array coords_, Array grad_features_) {
  const BevShape shape(grad_);
  const int64_t voxels = coords_.size(0);
  const int32_t* coords = coords_.data<int32_t>({voxels, 4});
  dispatch<float, Half, BFloat16>(grad_, [&](auto zero) {
    using T = decltype(zero);
    const T* grad = shape.data<T>(grad_);
    T* grad_features = grad_features_.data<T>({voxels, shape.channels});
    with_pack_width(shape.channels, grad, grad_features, [&](auto width) {
      const Teams teams(shape.channels / width);
      launch(read_voxels<T, decltype(width)::value>, teams.blocks(voxels), kRowThreads, 0, shape, grad, coords, voxels,
             teams, grad_features);
    });
  });
}
SCATR_EXPORT(to_bev_backward);

}  // namespace
}  // namespace scatr
