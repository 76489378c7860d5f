// Voxelize on the CPU: radix-sort the points by cell, then reduce each run. Memory does not grow with the grid.
#include <numeric>

#include "common/cpu_memory.h"
#include "voxel/voxelize.h"

namespace scatr {
namespace {

using Word = uint64_t;  // a cell's key above a point's index
constexpr int kMaxDigitBits = 11;
constexpr int64_t kPointsPerThread = 8192;

int bit_width(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Writes the words of points [begin, end). Returns whether a batch index was out of range.
bool make_words(const Cloud& cloud, int32_t begin, int32_t end, uint64_t outside, Word* __restrict words) {
  constexpr int kBlock = 256;
  const Grid grid = cloud.grid;
  const int64_t one_sample[kBlock] = {};
  float x[kBlock], y[kBlock], z[kBlock];
  int64_t bad = 0;
  for (int32_t first = begin; first < end; first += kBlock) {
    const int size = std::min(kBlock, end - first);
    const float* p = cloud.point(first);
    for (int i = 0; i < size; ++i, p += cloud.channels) x[i] = p[0], y[i] = p[1], z[i] = p[2];
    const int64_t* sample = cloud.batch_index ? cloud.batch_index + first : one_sample;
    for (int64_t i = 0; i < size; ++i) {
      words[first + i] = grid.key(sample[i], x[i], y[i], z[i], outside) << kPointBits | Word(first + i);
      bad |= !grid.has_sample(sample[i]);
    }
  }
  return bad;
}

// Ranges of cells, each with few enough points to be sorted in the cache.
struct Buckets {
  int key_bits;                 // those that vary inside a bucket
  int count;                    // one more follows them, for the points outside the grid
  std::vector<int32_t> starts;  // [count + 1]
  bool bad_batch_index;
};

// A stable counting sort by the top bits of the key, into `words`.
Buckets partition(const Cloud& cloud, Word* words, Word* spare) {
  const uint64_t last_key = cloud.grid.cells() - 1;
  const int top_bits = std::clamp(bit_width(cloud.size) - 10, 0, kMaxDigitBits);
  const int key_bits = std::max(bit_width(last_key) - top_bits, 0), shift = kPointBits + key_bits;
  const int count = int(last_key >> key_bits) + 1;
  const int64_t chunks = std::clamp<int64_t>(cloud.size / kPointsPerThread, 1, thread_count());
  const auto edge = [&](int64_t chunk) { return int32_t(cloud.size * chunk / chunks); };

  std::vector<std::vector<int32_t>> next(chunks, std::vector<int32_t>(count + 1));
  std::vector<char> bad(chunks);
  parallel_tasks(chunks, [&](int64_t chunk) {
    int32_t* sizes = next[chunk].data();
    for (int32_t begin = edge(chunk), last = edge(chunk + 1); begin < last; begin += 2048) {
      const int32_t end = std::min(begin + 2048, last);
      bad[chunk] |= make_words(cloud, begin, end, uint64_t(count) << key_bits, spare);
      for (int32_t i = begin; i < end; ++i) ++sizes[spare[i] >> shift];
    }
  });
  Buckets buckets{key_bits, count, std::vector<int32_t>(count + 1), std::count(bad.begin(), bad.end(), 1) > 0};
  for (int32_t bucket = 0, start = 0; bucket <= count; ++bucket) {
    buckets.starts[bucket] = start;
    for (auto& sizes : next) start += std::exchange(sizes[bucket], start);
  }
  parallel_tasks(chunks, [&, shift](int64_t chunk) {
    int32_t* to = next[chunk].data();
    for (int32_t i = edge(chunk), end = edge(chunk + 1); i < end; ++i) words[to[spare[i] >> shift]++] = spare[i];
  });
  return buckets;
}

// Sorts by the low `key_bits` of the key, stably. Returns whichever of the two arrays holds the result.
const Word* sort_bucket(Word* words, Word* spare, int32_t size, int key_bits) {
  if (size <= 16) return std::sort(words, words + size), words;
  const int passes = ceil_div(key_bits, std::min(bit_width(size), kMaxDigitBits));
  int32_t next[1 << kMaxDigitBits];
  for (int pass = 0; pass < passes; ++pass, std::swap(words, spare)) {
    const int bits = ceil_div(key_bits, passes), shift = kPointBits + pass * bits, mask = (1 << bits) - 1;
    std::fill_n(next, mask + 1, 0);
    for (int32_t i = 0; i < size; ++i) ++next[words[i] >> shift & mask];
    std::exclusive_scan(next, next + mask + 1, next, 0);
    for (int32_t i = 0; i < size; ++i) spare[next[words[i] >> shift & mask]++] = words[i];
  }
  return words;
}

// Fills `order`, and returns where in it each occupied cell begins, then where the last one ends.
// That list takes the place of `words`; `scratch` is [N].
std::pair<const int32_t*, int32_t> sort_into_runs(const Buckets& buckets, Word* words, Word* spare, int32_t* order,
                                                  int32_t* scratch) {
  std::vector<int32_t> first_run(buckets.count + 1);
  parallel_tasks(buckets.count, [&](int64_t bucket) {
    const int32_t start = buckets.starts[bucket], size = buckets.starts[bucket + 1] - start;
    const Word* sorted = sort_bucket(words + start, spare + start, size, buckets.key_bits);
    int32_t runs = 0;
    uint64_t previous = ~uint64_t{0};
    for (int32_t i = 0; i < size; ++i) {
      const uint64_t key = sorted[i] >> kPointBits;
      order[start + i] = int32_t(sorted[i] & ((1 << kPointBits) - 1));
      scratch[start + runs] = start + i;
      runs += key != std::exchange(previous, key);
    }
    first_run[bucket] = runs;
  });
  std::exclusive_scan(first_run.begin(), first_run.end(), first_run.begin(), 0);
  int32_t* edges = reinterpret_cast<int32_t*>(words);
  parallel_for(buckets.count, 128, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b)
      std::copy_n(scratch + buckets.starts[b], first_run[b + 1] - first_run[b], edges + first_run[b]);
  });
  edges[first_run.back()] = buckets.starts.back();
  return {edges, first_run.back()};
}

// The `rank`-th least, from 0, of distinct point indices below `limit`. Overwrites `values`.
int32_t select(int32_t* values, int32_t size, int32_t rank, int32_t limit) {
  const int shift = std::max(bit_width(limit) - 8, 0);
  int32_t sizes[256] = {}, bin = 0;
  for (int32_t i = 0; i < size; ++i) ++sizes[values[i] >> shift];
  while (rank >= sizes[bin]) rank -= sizes[bin++];
  int32_t* end = std::remove_if(values, values + size, [&](int32_t value) { return value >> shift != bin; });
  std::nth_element(values, values + rank, end);
  return values[rank];
}

// Turns the runs that survive the caps into voxels, and returns how many. `firsts` is scratch space, [N].
int32_t keep_runs(const Cloud& cloud, const int32_t* edges, int32_t runs, int32_t max_points, int32_t max_voxels,
                  const Groups& groups, int32_t* firsts) {
  const auto sample_at = [&](int32_t position) { return cloud.sample(groups.order[position]); };
  int32_t voxel = 0;
  for (const int32_t *run = edges, *last = edges + runs, *end; run < last; run = end) {
    end = std::partition_point(run, last, [&](int32_t start) { return sample_at(start) == sample_at(*run); });
    const int32_t size = int32_t(end - run), full = voxel + std::min(size, max_voxels);
    const auto write = [&](int32_t row, int32_t i) {
      groups.starts[row] = run[i];
      groups.counts[row] = std::min(run[i + 1] - run[i], max_points);
    };
    if (size <= max_voxels) {
      for (int32_t i = 0; i < size; ++i) write(voxel + i, i);
    } else {
      for (int32_t i = 0; i < size; ++i) firsts[i] = groups.order[run[i]];
      const int32_t first_dropped = select(firsts, size, max_voxels, cloud.size);
      for (int32_t i = 0, row = voxel; row < full; row += groups.order[run[i++]] < first_dropped) write(row, i);
    }
    voxel = full;
  }
  return voxel;
}

// Channels [first, first + Width) of voxels [begin, end). Also labels their points, and writes their coordinates.
template <int Width>
void average(const Cloud cloud, const Groups groups, const Means means, int64_t begin, int64_t end, int first) {
  constexpr int kAhead = 64;  // points; the gather is what this loop waits for
  for (int64_t voxel = begin; voxel < end; ++voxel) {
    const int32_t start = groups.starts[voxel], count = groups.counts[voxel];
    double sum[Width] = {};
    for (int32_t at = start; at < start + count; ++at) {
      const int32_t later = groups.order[std::min(at + kAhead, cloud.size - 1)];
      __builtin_prefetch(cloud.point(later) + first);
      __builtin_prefetch(cloud.point(later) + first + Width - 1);  // a point may straddle two cache lines
      __builtin_prefetch(groups.point_voxel + later);
      const float* point = cloud.point(groups.order[at]) + first;
      for (int c = 0; c < Width; ++c) sum[c] += point[c];
      groups.point_voxel[groups.order[at]] = int32_t(voxel);
    }
    for (int c = 0; c < Width; ++c) means.features[voxel * cloud.channels + first + c] = mean_of(sum[c], count);
    if (first == 0) means.coords[voxel] = coords_of(cloud, groups.order[start]);
  }
}

void average_voxels(const Cloud& cloud, const Groups& groups, const Means& means, int64_t voxels) {
  parallel_for(groups.points, 1 << 16, [&](int64_t begin, int64_t end) {
    std::fill(groups.point_voxel + begin, groups.point_voxel + end, -1);
  });
  constexpr decltype(&average<1>) by_width[] = {average<1>, average<2>, average<3>, average<4>,
                                                average<5>, average<6>, average<7>, average<8>};
  constexpr int64_t kTile = 2048;
  parallel_tasks(ceil_div(voxels, kTile), [&](int64_t tile) {
    const int64_t begin = tile * kTile, end = std::min(begin + kTile, voxels);
    for (int first = 0; first < cloud.channels; first += 8)
      by_width[std::min(cloud.channels - first, 8) - 1](cloud, groups, means, begin, end, first);
  });
}

void fill_spare_rows(const Cloud& cloud, const Groups& groups, const Means& means, int64_t voxels) {
  const int64_t spare = groups.rows - voxels;
  std::fill_n(means.features + voxels * cloud.channels, spare * cloud.channels, 0.f);
  std::fill_n(means.coords + voxels, spare, Coords{});
  std::fill_n(groups.starts + voxels, spare, 0);
  std::fill_n(groups.counts + voxels, spare, 0);
}

int64_t voxel_workspace_words(Array points, Array batch_index, std::vector<float> metres, std::vector<int32_t> shape) {
  return 2 * int64_t(Cloud(points, batch_index, metres, shape).size) + 1;
}
SCATR_EXPORT(voxel_workspace_words);

void voxelize(Array points, Array batch_index, std::vector<float> metres, std::vector<int32_t> shape,
              int32_t max_points, int32_t max_voxels, bool padded, Array workspace, Array features, Array coords,
              Array point_voxel, Array counts, Array order, Array starts, Array totals_) {
  const Cloud cloud(points, batch_index, metres, shape);
  const Groups groups(cloud.size, order, point_voxel, starts, counts);
  const Means means(cloud, groups, max_voxels, features, coords);
  int32_t* totals = totals_.data<int32_t>({kTotals});
  Word* words = workspace.data<Word>({voxel_workspace_words(points, batch_index, metres, shape)});
  Word* spare = words + cloud.size + 1;
  prefer_huge_pages(words, workspace.numel());

  const Buckets buckets = partition(cloud, words, spare);
  const auto [edges, runs] = sort_into_runs(buckets, words, spare, groups.order, groups.point_voxel);
  std::fill(groups.order + edges[runs], groups.order + cloud.size, -1);
  const int32_t voxels = keep_runs(cloud, edges, runs, max_points, max_voxels, groups, groups.point_voxel);
  average_voxels(cloud, groups, means, voxels);
  if (padded) fill_spare_rows(cloud, groups, means, voxels);
  totals[kVoxelCount] = voxels, totals[kBadBatchIndex] = buckets.bad_batch_index;
}
SCATR_EXPORT(voxelize);

}  // namespace
}  // namespace scatr
