// Voxelize on a GPU, with no hash table and no global sort. Each occupied cell sets one bit, and
// its rank among the set bits numbers it in sorted order. Atomics only count and hand out provisional places,
// which sort_runs puts into input order, so the result does not depend on their timing.
// A "run" is the points of one occupied cell, before the caps.
#include "common/scan.h"
#include "voxel/reduce.h"

namespace scatr {
namespace {

constexpr int kThreads = 256;
constexpr uint64_t kOutside = ~uint64_t{0};

struct alignas(16) Tile {  // the occupancy of 128 cells
  unsigned long long low, high;
};
constexpr int kTileCells = 128;

struct alignas(8) Place {
  int32_t run, slot;  // the run is -1 for a point outside the grid
};

struct Workspace {
  // Cleared on each call.
  Tile* occupancy;
  int32_t* sizes;  // per run
  int32_t* leads;  // per run: N less its first point, so that zero is the right start for a maximum
  int32_t* bad_batch_index;
  size_t cleared_bytes;

  int32_t* ranks;          // per tile: the set bits before it
  uint64_t* keys;          // per point
  Place* places;           // per point
  int32_t* members;        // `order`, but shuffled within each run
  int32_t* run_starts;     // per run
  int32_t* run_voxels;     // per run; -1 if max_voxels drops it
  int32_t* run_samples;    // per run
  int32_t* first_dropped;  // per sample: runs that begin at this point or later are dropped
  uint64_t* scan;
  uint64_t* sums;  // of the second scan: voxels, then points in range
  int64_t tiles, most_runs;
  size_t bytes = 0;

  Workspace(const Cloud& cloud, void* memory)
      : tiles(cloud.grid.cells() / kTileCells + 1), most_runs(std::min<int64_t>(cloud.grid.cells(), cloud.size)) {
    const auto take = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(uintptr_t(memory) + bytes);
      bytes += ceil_div(count * sizeof *array, 128) * 128;
    };
    take(occupancy, tiles), take(sizes, most_runs), take(leads, most_runs), take(bad_batch_index, 1);
    cleared_bytes = bytes;
    take(ranks, tiles), take(keys, cloud.size), take(places, cloud.size), take(members, cloud.size);
    take(run_starts, most_runs), take(run_voxels, most_runs), take(run_samples, most_runs);
    take(first_dropped, cloud.grid.batch_size), take(scan, kScanWorkspace), take(sums, 1);
  }

  // The occupied cells before this one.
  __device__ int32_t rank(uint64_t key) const {
    const Tile tile = occupancy[key / kTileCells];
    const unsigned long long below = (1ull << key % 64) - 1;
    const bool upper = key % kTileCells >= 64;
    return ranks[key / kTileCells] + __popcll(upper ? tile.low : tile.low & below) +
           __popcll(upper ? tile.high & below : 0);
  }
};

__global__ void __launch_bounds__(kThreads) mark_cells(Cloud cloud, Workspace work) {
  const int32_t i = int32_t(global_thread_index());
  if (i >= cloud.size) return;
  const float* p = cloud.point(i);
  const int64_t sample = cloud.sample(i);
  const uint64_t key = work.keys[i] = cloud.grid.key(sample, p[0], p[1], p[2], kOutside);
  if (!cloud.grid.has_sample(sample)) *work.bad_batch_index = 1;
  if (key != kOutside) atomicOr(reinterpret_cast<unsigned*>(work.occupancy) + key / 32, 1u << key % 32);
}

struct CountBits {
  const Tile* occupancy;
  __device__ int32_t operator()(int64_t i) const {
    const Tile tile = occupancy[i];
    return __popcll(tile.low) + __popcll(tile.high);
  }
};

struct StoreRank {
  int32_t* ranks;
  __device__ void operator()(int64_t i, int32_t before, int32_t) const { ranks[i] = before; }
};

__global__ void __launch_bounds__(kThreads) count_points(Cloud cloud, Workspace work, bool voxels_capped) {
  const int32_t i = int32_t(global_thread_index());
  if (i >= cloud.size) return;
  Place place{-1, 0};
  if (const uint64_t key = work.keys[i]; key != kOutside) {
    place.run = work.rank(key);
    place.slot = atomicAdd(work.sizes + place.run, 1);
    if (voxels_capped) atomicMax(work.leads + place.run, cloud.size - i);
    if (voxels_capped && place.slot == 0) work.run_samples[place.run] = int32_t(cloud.sample(i));
  }
  work.places[i] = place;
}

constexpr int kSelectBits = 10, kSelectThreads = 1 << kSelectBits;

// A block per sample finds the first point of its (max_voxels + 1)-th run to appear, a digit at a time.
__global__ void __launch_bounds__(kSelectThreads) find_first_dropped(Cloud cloud, Workspace work, int32_t max_voxels) {
  __shared__ int32_t bins[kSelectThreads], chosen_bin, chosen_before;
  const int32_t begin = work.rank(blockIdx.x * cloud.grid.cells_per_sample());
  const int32_t end = work.rank((blockIdx.x + 1) * cloud.grid.cells_per_sample());
  const bool over = end - begin > max_voxels;
  int32_t low = over ? 0 : cloud.size, rank = max_voxels;
  for (int bits = over ? 32 - __clz(cloud.size) : 0; bits > 0;) {  // the answer is in [low, low + 2^bits)
    const int shift = max(bits - kSelectBits, 0);
    bins[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 8
    for (int32_t run = begin + threadIdx.x; run < end; run += kSelectThreads) {
      const unsigned offset = cloud.size - __ldg(work.leads + run) - low;
      if (offset >> bits == 0) atomicAdd(bins + (offset >> shift), 1);
    }
    __syncthreads();
    const int32_t size = bins[threadIdx.x], before = block_exclusive_sum(size).before;
    if (before <= rank && rank < before + size) chosen_bin = threadIdx.x, chosen_before = before;
    __syncthreads();
    low += chosen_bin << shift, rank -= chosen_before, bits = shift;
  }
  if (threadIdx.x == 0) work.first_dropped[blockIdx.x] = low;
}

// One scan numbers the voxels, in the upper half of a word, and places their points, in the lower.
struct MeasureRun {
  Workspace work;
  int32_t points;
  bool voxels_capped;
  __device__ uint64_t operator()(int64_t run) const {
    const int32_t size = work.sizes[run];
    const bool kept = size && (!voxels_capped || points - work.leads[run] < work.first_dropped[work.run_samples[run]]);
    return uint64_t(kept) << 32 | uint32_t(size);
  }
};

struct StoreRun {
  Workspace work;
  Groups groups;
  int32_t max_points;
  __device__ void operator()(int64_t run, uint64_t before, uint64_t measure) const {
    if (!measure) return;
    const int32_t voxel = measure >> 32 ? int32_t(before >> 32) : -1, start = int32_t(before);
    work.run_starts[run] = start, work.run_voxels[run] = voxel;
    if (voxel >= 0) groups.starts[voxel] = start, groups.counts[voxel] = min(int32_t(measure), max_points);
  }
};

// Also writes all padding, and the totals.
__global__ void __launch_bounds__(kThreads) place_points(Workspace work, Groups groups, int32_t* totals) {
  const int32_t i = int32_t(global_thread_index());
  const int32_t voxels = int32_t(*work.sums >> 32), in_range = int32_t(*work.sums);
  if (i == 0) totals[kVoxelCount] = voxels, totals[kBadBatchIndex] = *work.bad_batch_index;
  if (i >= groups.points) return;
  const Place place = work.places[i];
  if (place.run >= 0) work.members[work.run_starts[place.run] + place.slot] = i;
  else groups.point_voxel[i] = -1;
  if (i >= in_range) groups.order[i] = -1;
  if (i >= voxels && i < groups.rows) groups.starts[i] = groups.counts[i] = 0;
}

struct Run {
  const int32_t* members;
  int32_t start, size, voxel;

  __device__ Run(const Workspace& work, int32_t position) {
    const int32_t run = work.places[work.members[position]].run;
    start = work.run_starts[run], size = work.sizes[run], voxel = work.run_voxels[run];
    members = work.members + start;
  }

  __device__ void write(const Groups& groups, int32_t max_points, int32_t rank, int32_t point) const {
    groups.order[start + rank] = point;
    groups.point_voxel[point] = rank < max_points ? voxel : -1;
  }
};

// The whole block sorts a long run. Its points are distinct, so they are marked in a window of bits and read back.
__device__ void sort_long_run(const Run& run, const Groups& groups, int32_t max_points) {
  constexpr int kWords = 23;  // per thread: odd, so that no banks conflict, and few enough for 8 blocks to an SM
  constexpr unsigned kWindow = kThreads * kWords * 32;
  __shared__ unsigned window[kThreads * kWords];
  __shared__ int32_t next_low;
  unsigned* own = window + threadIdx.x * kWords;
  for (int32_t low = 0, done = 0; done < run.size;) {
    for (int word = 0; word < kWords; ++word) own[word] = 0;
    if (threadIdx.x == 0) next_low = groups.points;
    __syncthreads();
    int32_t beyond = groups.points;
#pragma unroll 4
    for (int32_t i = threadIdx.x; i < run.size; i += kThreads) {
      const int32_t point = __ldg(run.members + i);
      if (const unsigned bit = point - low; bit < kWindow) atomicOr(window + bit / 32, 1u << bit % 32);
      else if (point > low) beyond = min(beyond, point);
    }
    beyond = warp_min(beyond);
    if (lane_index() == 0) atomicMin(&next_low, beyond);
    __syncthreads();
    const int32_t own_low = low + threadIdx.x * kWords * 32;
    low = next_low;
    int32_t marked = 0;
    for (int word = 0; word < kWords; ++word) marked += __popc(own[word]);
    const Prefix<int32_t> sums = block_exclusive_sum(marked);
    for (int32_t word = 0, rank = done + sums.before; word < kWords; ++word)
      for (unsigned bits = own[word]; bits; bits &= bits - 1)
        run.write(groups, max_points, rank++, own_low + word * 32 + __ffs(bits) - 1);
    done += sums.total;
  }
}

// A thread per place. In a short run it counts the earlier points, reading what its neighbours read.
// A longer run covers the first place of some block, and the first such block sorts it.
__global__ void __launch_bounds__(kThreads) sort_runs(Workspace work, Groups groups, int32_t max_points) {
  const int32_t in_range = int32_t(*work.sums), first = blockIdx.x * kThreads, position = first + threadIdx.x;
  if (first >= in_range) return;
  const Run leading(work, first), own(work, min(position, in_range - 1));
  if (position < in_range && own.size <= kThreads) {
    const int32_t point = work.members[position];
    int32_t rank = 0;
#pragma unroll 4
    for (int32_t i = 0; i < own.size; ++i) rank += __ldg(own.members + i) < point;
    own.write(groups, max_points, rank, point);
  }
  if (leading.size > kThreads && first - leading.start < kThreads) sort_long_run(leading, groups, max_points);
}

struct Mean {
  using State = double;
  Cloud cloud;
  Means means;

  __device__ State identity() const { return 0; }
  __device__ float load(int32_t point, int channel) const { return cloud.point(point)[channel]; }
  __device__ void add(State& sum, float value, int32_t) const { sum += value; }
  __device__ void merge(State& sum, State other) const { sum += other; }
  __device__ void finish(int64_t voxel, int channel, State sum, const int32_t* members, int32_t count) const {
    means.features[voxel * cloud.channels + channel] = count ? mean_of(sum, count) : 0;
    if (channel == 0) means.coords[voxel] = count ? coords_of(cloud, members[0]) : Coords{};
  }
};

int64_t voxel_workspace_words(Array points, Array batch_index, std::vector<float> metres, std::vector<int32_t> shape) {
  return Workspace(Cloud(points, batch_index, metres, shape), nullptr).bytes / sizeof(int64_t);
}
SCATR_EXPORT(voxel_workspace_words);

// The spare rows are always filled: the reduction needs their counts.
void voxelize(Array points, Array batch_index, std::vector<float> metres, std::vector<int32_t> shape,
              int32_t max_points, int32_t max_voxels, bool /*padded*/, Array workspace, Array features, Array coords,
              Array point_voxel, Array counts, Array order, Array starts, Array totals) {
  const Cloud cloud(points, batch_index, metres, shape);
  const Groups groups(cloud.size, order, point_voxel, starts, counts);
  const Means means(cloud, groups, max_voxels, features, coords);
  const Workspace work(cloud, workspace.data<int64_t>({voxel_workspace_words(points, batch_index, metres, shape)}));
  const bool voxels_capped = max_voxels < cloud.size && uint64_t(max_voxels) < cloud.grid.cells_per_sample();
  const unsigned blocks = cloud.size / kThreads + 1;

  fill_bytes(work.occupancy, 0, work.cleared_bytes);
  launch(mark_cells, blocks, kThreads, 0, cloud, work);
  exclusive_scan<int32_t>(work.tiles, CountBits{work.occupancy}, StoreRank{work.ranks},
                          reinterpret_cast<int32_t*>(work.scan), nullptr);
  launch(count_points, blocks, kThreads, 0, cloud, work, voxels_capped);
  if (voxels_capped) launch(find_first_dropped, cloud.grid.batch_size, kSelectThreads, 0, cloud, work, max_voxels);
  exclusive_scan(work.most_runs, MeasureRun{work, cloud.size, voxels_capped}, StoreRun{work, groups, max_points},
                 work.scan, work.sums);
  launch(place_points, blocks, kThreads, 0, work, groups, totals.data<int32_t>({kTotals}));
  launch(sort_runs, blocks, kThreads, 0, work, groups, max_points);
  launch_reduction(Mean{cloud, means}, groups, cloud.channels);
}
SCATR_EXPORT(voxelize);

}  // namespace
}  // namespace scatr
