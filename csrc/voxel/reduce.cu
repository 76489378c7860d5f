// Means and maxima over each voxel's points on a GPU: no padded buffer, no atomics, one launch.
#include "voxel/max.h"
#include "voxel/rows.h"

namespace scatr {
namespace {

// One team reduces a voxel of up to this many points. Near the sensor a voxel holds thousands, and gets a block.
constexpr int kShort = 64;

// Folds every `step`-th point of `members`, loading a few before using any.
template <class Op>
__device__ __forceinline__ typename Op::State fold(const Op& op, const int32_t* members, int32_t begin, int32_t end,
                                                   int32_t step, int pack) {
  constexpr int kInFlight = 4;
  typename Op::State state = op.identity();
  for (int32_t i = begin; i < end; i += kInFlight * step) {
    int32_t points[kInFlight];
    decltype(op.load(0, 0)) values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) points[k] = members[i + k * step < end ? i + k * step : i];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) values[k] = op.load(points[k], pack);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k)
      if (i + k * step < end) op.add(state, values[k], points[k]);
  }
  return state;
}

template <class Op>
__device__ void reduce_long_voxel(const Op& op, const Groups& groups, const Teams& teams, int32_t voxel) {
  __shared__ typename Op::State states[kRowThreads];
  const int32_t* members = groups.order + groups.starts[voxel];
  const int32_t count = groups.counts[voxel], team = teams.team();
  for (int first = 0; first < teams.packs; first += teams.lanes) {
    const int pack = first + teams.lane();
    const bool active = team < teams.count && pack < teams.packs;
    typename Op::State state = active ? fold(op, members, team, count, teams.count, pack) : op.identity();
    for (int left = teams.count; left > 1; left = (left + 1) / 2) {  // the upper half hands over to the lower
      const int half = (left + 1) / 2;
      if (team >= half && team < left) states[threadIdx.x] = state;
      __syncthreads();
      if (team + half < left) op.merge(state, states[threadIdx.x + half * teams.lanes]);
    }
    if (active && team == 0) op.finish(voxel, pack, state, members, count);
    __syncthreads();
  }
}

// A long voxel covers a place in `order` that is a multiple of kShort, and belongs to the block that looks at the
// first such place. Those blocks come first, so that the slowest work starts first.
template <class Op>
__global__ void __launch_bounds__(kRowThreads) reduce_voxels(Op op, Groups groups, Teams teams, unsigned long_blocks) {
  if (blockIdx.x >= long_blocks) {
    return teams.for_each(blockIdx.x - long_blocks, groups.rows, [&](int64_t voxel, int pack) {
      const int32_t* members = groups.order + groups.starts[voxel];
      const int32_t count = groups.counts[voxel];
      if (count <= kShort) op.finish(voxel, pack, fold(op, members, 0, count, 1, pack), members, count);
    });
  }
  constexpr int kPlaces = kRowThreads / kShort;
  __shared__ int32_t owned[kPlaces];
  if (threadIdx.x < kPlaces) {
    const int32_t place = blockIdx.x * kRowThreads + threadIdx.x * kShort;
    const int32_t point = place < groups.points ? groups.order[place] : -1;
    const int32_t voxel = point >= 0 ? groups.point_voxel[point] : -1;
    const bool ours = voxel >= 0 && groups.counts[voxel] > kShort && place - groups.starts[voxel] < kShort;
    owned[threadIdx.x] = ours ? voxel : -1;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kPlaces; ++i)
    if (owned[i] >= 0) reduce_long_voxel(op, groups, teams, owned[i]);
}

template <class Op>
void launch_reduction(const Op& op, const Groups& groups, int64_t packs) {
  const Teams teams(packs);
  const unsigned long_blocks = ceil_div(groups.points, kRowThreads);
  if (packs) launch(reduce_voxels<Op>, long_blocks + teams.blocks(groups.rows), kRowThreads, 0, op, groups, teams,
                    long_blocks);
}

struct Mean {
  using State = double;
  Cloud cloud;
  float* features;
  Coords* coords;

  __device__ State identity() const { return 0; }
  __device__ float load(int32_t point, int channel) const { return cloud.point(point)[channel]; }
  __device__ void add(State& sum, float value, int32_t) const { sum += value; }
  __device__ void merge(State& sum, State other) const { sum += other; }
  __device__ void finish(int64_t voxel, int channel, State sum, const int32_t* members, int32_t count) const {
    features[voxel * cloud.channels + channel] = count ? mean_of(sum, count) : 0;
    if (channel == 0) coords[voxel] = count ? coords_of(cloud, members[0]) : Coords{-1, -1, -1, -1};
  }
};

// The totals are for the CPU: here voxel_group has already given the spare rows a count of zero.
void voxel_mean(Array points, Array batch_index, std::vector<float> metres, std::vector<int32_t> shape, Array order,
                Array point_voxel, Array starts, Array counts, Array /*totals*/, Array features, Array coords) {
  const Cloud cloud(points, batch_index, metres, shape);
  const Groups groups(cloud.size, order, point_voxel, starts, counts);
  const Mean mean{cloud, features.data<float>({groups.rows, cloud.channels}),
                  reinterpret_cast<Coords*>(coords.data<int32_t>({groups.rows, 4}))};
  launch_reduction(mean, groups, cloud.channels);
}
SCATR_EXPORT(voxel_mean);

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
