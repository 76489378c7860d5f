// voxel_max on a GPU. The backward pass writes each point once, with no atomics.
#include "voxel/max.h"
#include "voxel/reduce.h"

namespace scatr {
namespace {

template <class T, int Width>
struct Max {
  using Values = Pack<typename Ordered<T>::Bits, Width>;
  using Owners = Pack<int32_t, Width>;
  struct State {
    Owners best, owner;
  };
  const Values* features;
  Values* maxima;
  Owners* argmax;
  int64_t packs;

  __device__ State identity() const {
    State state;
#pragma unroll
    for (int k = 0; k < Width; ++k) state.best.at[k] = Ordered<T>::kBelowAll, state.owner.at[k] = -1;
    return state;
  }

  __device__ Values load(int32_t point, int pack) const { return features[point * packs + pack]; }

  // Points arrive in input order, so the first of a tie stays.
  __device__ void add(State& state, const Values& values, int32_t point) const {
#pragma unroll
    for (int k = 0; k < Width; ++k) {
      const int32_t rank = Ordered<T>::rank(int32_t(values.at[k]));
      if (rank > state.best.at[k]) state.best.at[k] = rank, state.owner.at[k] = point;
    }
  }

  __device__ void merge(State& state, const State other) const {
#pragma unroll
    for (int k = 0; k < Width; ++k) {
      const int32_t rank = other.best.at[k], point = other.owner.at[k];
      if (rank > state.best.at[k] || (rank == state.best.at[k] && point < state.owner.at[k]))
        state.best.at[k] = rank, state.owner.at[k] = point;
    }
  }

  __device__ void finish(int64_t voxel, int pack, const State& state, const int32_t*, int32_t count) const {
    Values values;
#pragma unroll
    for (int k = 0; k < Width; ++k) values.at[k] = count ? Ordered<T>::bits(state.best.at[k]) : 0;
    maxima[voxel * packs + pack] = values;
    argmax[voxel * packs + pack] = state.owner;
  }
};

void voxel_max(Array features_, Array order, Array point_voxel, Array starts, Array counts, Array maxima_,
               Array argmax_) {
  const Groups groups(features_.size(0), order, point_voxel, starts, counts);
  const int64_t channels = features_.size(1);
  int32_t* argmax = argmax_.data<int32_t>({groups.rows, channels});
  dispatch<float, Half, BFloat16>(features_, [&](auto zero) {
    using T = decltype(zero);
    const T* features = features_.data<T>({groups.points, channels});
    T* maxima = maxima_.data<T>({groups.rows, channels});
    with_pack_width(channels, features, maxima, [&](auto width) {
      using Op = Max<T, decltype(width)::value>;
      const Op op{(const typename Op::Values*)features, (typename Op::Values*)maxima, (typename Op::Owners*)argmax,
                  channels / width};
      launch_reduction(op, groups, op.packs);
    });
  });
}
SCATR_EXPORT(voxel_max);

template <class T, int Width>
__global__ void __launch_bounds__(kRowThreads)
    route_gradient(const T* grad, const int32_t* argmax, const int32_t* point_voxel, int64_t points, Teams teams,
                   T* grad_features) {
  teams.for_each(blockIdx.x, points, [&](int64_t point, int pack) {
    Pack<T, Width> values{};
    if (const int64_t voxel = point_voxel[point]; voxel >= 0) {
      const auto owners = reinterpret_cast<const Pack<int32_t, Width>*>(argmax)[voxel * teams.packs + pack];
      values = reinterpret_cast<const Pack<T, Width>*>(grad)[voxel * teams.packs + pack];
#pragma unroll
      for (int k = 0; k < Width; ++k)
        if (owners.at[k] != point) values.at[k] = T{};
    }
    reinterpret_cast<Pack<T, Width>*>(grad_features)[point * teams.packs + pack] = values;
  });
}

void voxel_max_backward(Array grad_, Array argmax_, Array point_voxel_, Array grad_features_) {
  const int64_t voxels = grad_.size(0), channels = grad_.size(1), points = point_voxel_.size(0);
  const int32_t* argmax = argmax_.data<int32_t>({voxels, channels});
  const int32_t* point_voxel = point_voxel_.data<int32_t>({points});
  dispatch<float, Half, BFloat16>(grad_, [&](auto zero) {
    using T = decltype(zero);
    const T* grad = grad_.data<T>({voxels, channels});
    T* grad_features = grad_features_.data<T>({points, channels});
    with_pack_width(channels, grad, grad_features, [&](auto width) {
      const Teams teams(channels / width);
      launch(route_gradient<T, decltype(width)::value>, teams.blocks(points), kRowThreads, 0, grad, argmax, point_voxel,
             points, teams, grad_features);
    });
  });
}
SCATR_EXPORT(voxel_max_backward);

}  // namespace
}  // namespace scatr
