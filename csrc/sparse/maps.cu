#include <algorithm>

#include "common/scan.h"
#include "sparse/maps.h"

namespace scatr {
namespace {

constexpr int kThreads = 256;

// A thread for each output and column of its window. A warp's searches take nearly the same path, so share loads.
__global__ void neighbours_kernel(const NeighbourSearch search) {
  const int64_t output = global_thread_index();
  if (output >= search.output_count) return;
  const int column = blockIdx.y;
  const int64_t key = search.corner_key(output) + search.column_offset(column);
  search.fill_column(output, column, key, search.first_input_from(key),
                     [&](int input) { return input < search.input_count ? search.inputs[input].key() : INT64_MAX; });
}

void sparse_neighbours(Array inputs, Array outputs, std::vector<int> window, Array neighbours) {
  const NeighbourSearch search(inputs, outputs, window, neighbours);
  const dim3 grid(ceil_div(search.output_count, kThreads), search.window.columns());
  launch(neighbours_kernel, grid, kThreads, 0, search);
}
SCATR_EXPORT(sparse_neighbours);

__global__ void mark_kernel(const Coord* inputs, const int32_t* count, const Window window, const Occupancy occupancy,
                            int32_t* disordered) {
  for (int64_t i = global_thread_index(), end = *count; i < end; i += gridDim.x * blockDim.x) {
    if (!in_order(inputs, i)) *disordered = 1;
    occupancy.mark(inputs[i], window, [](uint32_t* word, uint32_t bits) { atomicOr(word, bits); });
  }
}

struct CountWord {
  const uint32_t* words;
  __device__ int32_t operator()(int64_t word) const { return __popc(words[word]); }
};

struct ListWord {
  Occupancy occupancy;
  Coord* outputs;
  __device__ void operator()(int64_t word, int32_t before, int32_t count) const {
    if (count) occupancy.list(word, outputs + before);
  }
};

int64_t sparse_outputs_workspace(Array) { return kScanWorkspace; }
SCATR_EXPORT(sparse_outputs_workspace);

void sparse_outputs(Array inputs, std::vector<int> window, std::vector<int> shape, Array words, Array workspace,
                    Array counts, Array disordered, Array outputs) {
  const Occupancy occupancy(words, shape);
  int32_t* count = counts.data<int32_t>({2});
  fill_bytes(occupancy.words, 0, occupancy.word_count * sizeof(uint32_t));
  const int blocks = std::min<int64_t>(ceil_div(inputs.size(0), kThreads), 8 * multiprocessor_count());
  launch(mark_kernel, blocks, kThreads, 0, coords_of(inputs), count, Window(window), occupancy,
         disordered.data<int32_t>({1}));
  exclusive_scan(occupancy.word_count, CountWord{occupancy.words}, ListWord{occupancy, coords_of(outputs)},
                 workspace.data<int32_t>({kScanWorkspace}), count + 1);
}
SCATR_EXPORT(sparse_outputs);

}  // namespace
}  // namespace scatr
