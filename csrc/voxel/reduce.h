// A reduction over each voxel's points on a GPU: no padded buffer, no atomics, one launch.
// An Op has a State, and identity, load, add, merge and finish; see Mean in voxelize.cu.
#pragma once

#include "voxel/rows.h"
#include "voxel/voxelize.h"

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
  const unsigned blocks = packs ? long_blocks + teams.blocks(groups.rows) : 0;
  launch(reduce_voxels<Op>, blocks, kRowThreads, 0, op, groups, teams, long_blocks);
}

}  // namespace
}  // namespace scatr
