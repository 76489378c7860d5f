// Sparse convolution as a matrix product [W, K I] x [K I, O] whose left side is gathered into shared memory.
// A block owns a tile of outputs, and skips the taps under which none of them has a neighbour.
// The map comes from group.cu: `order` gives the output of each of its columns.
#include "common/pack.h"
#include "sparse/conv.h"
#include "sparse/tensor_core.h"

namespace scatr {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kRows = 64;       // outputs in a tile
constexpr int kStepChunks = 4;  // depth of a step of the pipeline

// Where a line keeps a chunk. The twist puts the eight lines that are read together on different banks.
__device__ __forceinline__ int slot(int line, int chunk) { return line * kStepChunks + (chunk ^ (line / 2 % 4)); }

__device__ __forceinline__ Operand load_operand(const Chunk* lines, int first_line, int first_chunk) {
  return load_matrices<false>(lines + slot(first_line + lane_index() % 16, first_chunk + lane_index() / 16));
}

// A thread's place along the depth: the rows of the taps in use, end to end, in chunks.
struct Cursor {
  unsigned taps;  // the current one and those after it
  int chunk;

  __device__ __forceinline__ void advance(int chunks, int row_chunks) {
    for (chunk += chunks; chunk >= row_chunks; chunk -= row_chunks) taps &= taps - 1;
  }
};

// Copies the tile's part of the map to `inputs`, and returns a bit for each tap in use.
template <class T>
__device__ __forceinline__ unsigned load_map(const Gather<T>& conv, int first_row, int (&inputs)[kMaxTaps][kRows]) {
  __shared__ unsigned warp_taps[kWarps];
  const int row = threadIdx.x % kRows;
  unsigned taps = 0;
#pragma unroll
  for (int pass = 0; pass < ceil_div(kMaxTaps * kRows, kThreads); ++pass) {
    const int tap = (pass * kThreads + threadIdx.x) / kRows;
    if (tap >= conv.taps) continue;
    const int input = first_row + row < conv.outputs ? __ldg(conv.neighbours_at(tap) + first_row + row) : -1;
    inputs[tap][row] = input;
    taps |= unsigned(input >= 0) << tap;
  }
  taps = __reduce_or_sync(kFullWarp, taps);
  if (lane_index() == 0) warp_taps[warp_index()] = taps;
  __syncthreads();
  return warp_taps[0] | warp_taps[1] | warp_taps[2] | warp_taps[3];
}

template <class T>
__device__ __forceinline__ void finish(const Convolution<T>& conv, int row, int channel, const Affine* affine,
                                       float first, float second) {
  using Pair = Pack<T, 2>;
  const int64_t at = int64_t{row} * conv.out_channels + channel;
  first = first * affine[0].scale + affine[0].shift;
  second = second * affine[1].scale + affine[1].shift;
  if (conv.residual) {
    const Pair residual = *reinterpret_cast<const Pair*>(conv.residual + at);
    first += to_float(residual.at[0]), second += to_float(residual.at[1]);
  }
  first = conv.norm.activate(first), second = conv.norm.activate(second);
  *reinterpret_cast<Pair*>(conv.out + at) = {{from_float<T>(first), from_float<T>(second)}};
}

template <class T, int Columns>
__global__ __launch_bounds__(kThreads) void convolve_kernel(const Convolution<T> conv, const int32_t* order) {
  constexpr int kBuffers = Columns > 64 ? 3 : 4, kWarpsAcross = Columns > 32 ? 2 : 1;
  constexpr int kWarpRows = kRows * kWarpsAcross / kWarps, kWarpColumns = Columns / kWarpsAcross;
  constexpr int kChunkSize = sizeof(Chunk) / sizeof(T), kPassLines = kThreads / kStepChunks;
  __shared__ Chunk lefts[kBuffers][kRows * kStepChunks], rights[kBuffers][Columns * kStepChunks];
  __shared__ int inputs[kMaxTaps][kRows];
  __shared__ Affine affine[Columns];

  const int first_row = blockIdx.x * kRows, first_column = blockIdx.y * Columns;
  if (threadIdx.x < Columns) affine[threadIdx.x] = conv.norm.affine(first_column + threadIdx.x);
  const unsigned taps = load_map(conv, first_row, inputs);

  const int row_chunks = conv.in_channels / kChunkSize;
  const int my_chunk = threadIdx.x % kStepChunks, my_line = threadIdx.x / kStepChunks;
  Cursor cursor{taps, 0};
  cursor.advance(my_chunk, row_chunks);
  const auto load = [&](int buffer) {
    const bool inside = cursor.taps != 0;
    const int tap = inside ? __ffs(cursor.taps) - 1 : 0, channel = cursor.chunk * kChunkSize;
#pragma unroll
    for (int pass = 0; pass < kRows / kPassLines; ++pass) {
      const int line = pass * kPassLines + my_line, input = inputs[tap][line];
      copy_async(&lefts[buffer][slot(line, my_chunk)], conv.row(max(input, 0)) + channel, inside && input >= 0);
    }
#pragma unroll
    for (int pass = 0; pass < ceil_div(Columns, kPassLines); ++pass) {
      const int line = pass * kPassLines + my_line;
      const T* from = conv.weight + (int64_t{first_column + line} * conv.taps + tap) * conv.in_channels + channel;
      if (line < Columns) copy_async(&rights[buffer][slot(line, my_chunk)], from, inside);
    }
    cursor.advance(kStepChunks, row_chunks);
  };

  const int warp_row = warp_index() / kWarpsAcross * kWarpRows;
  const int warp_column = warp_index() % kWarpsAcross * kWarpColumns;
  WarpTile<T, kWarpRows / 16, kWarpColumns / 16> tile;
  pipeline<kBuffers>(ceil_div(__popc(taps) * row_chunks, kStepChunks), load, [&](int buffer) {
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2)
      tile.add([&](int m) { return load_operand(lefts[buffer], warp_row + 16 * m, chunk); },
               [&](int n) { return load_operand(rights[buffer], warp_column + 16 * n, chunk); });
  });
  tile.for_each_pair([&](int row, int column, float first, float second) {
    row += first_row + warp_row, column += warp_column;
    if (row < conv.outputs) finish(conv, __ldg(order + row), first_column + column, affine + column, first, second);
  });
}

// Takes the widest tile that divides the channels.
template <class T, int Columns = 128>
void convolve(const Convolution<T>& conv, const int32_t* order) {
  if constexpr (Columns > kChannelMultiple)
    if (conv.out_channels % Columns) return convolve<T, Columns / 2>(conv, order);
  const dim3 grid(ceil_div(conv.outputs, kRows), conv.out_channels / Columns);
  launch(convolve_kernel<T, Columns>, grid, kThreads, 0, conv, order);
}

void sparse_conv(Array features, Array grouped, Array weight, Array norm_weight, Array norm_bias, Array mean,
                 Array variance, float eps, Array residual, Array out) {
  const Norm norm(norm_weight, norm_bias, mean, variance, eps, weight.size(0));
  Array neighbours = grouped;
  --neighbours.shape[0];
  const int32_t* order = grouped.data<int32_t>({kAny, kAny}) + neighbours.numel();
  dispatch<float, Half, BFloat16>(features, [&](auto zero) {
    convolve(Convolution<decltype(zero)>(features, neighbours, weight, norm, residual, out), order);
  });
}
SCATR_EXPORT(sparse_conv);

}  // namespace
}  // namespace scatr
