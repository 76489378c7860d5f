// The weights' gradient as a matrix product [O, W] x [W, K I] whose right side is gathered into shared memory.
// The depth W is long and the result small, so blocks share out the depth too.
#include "sparse/conv.h"
#include "sparse/tensor_core.h"

namespace scatr {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kColumns = 128, kWarpColumns = kColumns / kWarps, kBuffers = 3;

// `Width` channels of the outputs of one step. Here the depth runs down the rows, so operands are read transposed.
template <class T, int Width>
struct __align__(16) Slab {
  static constexpr int kProductRows = 32 / sizeof(T), kRows = 2 * kProductRows;
  static constexpr int kChunkSize = sizeof(Chunk) / sizeof(T), kRowChunks = Width / kChunkSize;
  T values[kRows][Width + 8];  // the padding spreads a column over the banks

  // The first of the channels that this thread copies, in each of its rows.
  __device__ __forceinline__ static int my_column() { return threadIdx.x % kRowChunks * kChunkSize; }

  // `source(row)` is where this thread's chunk of a row lies, or null for zeros. `spare` is any global address.
  template <class Source>
  __device__ __forceinline__ void fill(const T* spare, Source source) {
    constexpr int kPassRows = kThreads / kRowChunks, kPasses = ceil_div(kRows, kPassRows);
    const int first_row = threadIdx.x / kRowChunks;
    if (first_row >= kRows) return;
    const T* from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) from[pass] = source(first_row + pass * kPassRows);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      copy_async(&values[first_row + pass * kPassRows][my_column()], from[pass] ? from[pass] : spare, from[pass]);
  }

  __device__ __forceinline__ Operand operand(int row, int column) const {
    const int lane = lane_index();
    if constexpr (std::is_same_v<T, float>) {
      Operand operand;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        operand.words[i] = __float_as_uint(values[row + lane % 4 + i / 2 * 4][column + lane / 4 + i % 2 * 8]);
      return operand;
    } else {
      return load_matrices<true>(&values[row + lane % 8 + lane / 16 * 8][column + lane / 8 % 2 * 8]);
    }
  }
};

template <class T, int Channels>
__global__ __launch_bounds__(kThreads) void weight_gradient_kernel(const WeightGradient<T> job) {
  using Grads = Slab<T, Channels>;
  using Inputs = Slab<T, kColumns>;
  __shared__ Grads grads[kBuffers];
  __shared__ Inputs inputs[kBuffers];

  const int columns = job.taps * job.in_channels, split = blockIdx.z;
  const int first_column = blockIdx.x * kColumns, first_channel = blockIdx.y * Channels;
  const int my_column = first_column + Inputs::my_column();
  const int my_tap = my_column / job.in_channels, my_channel = my_column % job.in_channels;
  const int end = job.first_output(split + 1);
  int output = job.first_output(split);

  const auto load = [&](int buffer) {
    inputs[buffer].fill(job.grad_out, [&](int row) -> const T* {
      const int input = my_tap < job.taps && output + row < end ? __ldg(job.neighbours_at(my_tap) + output + row) : -1;
      return input < 0 ? nullptr : job.row(input) + my_channel;
    });
    grads[buffer].fill(job.grad_out, [&](int row) -> const T* {
      if (output + row >= end) return nullptr;
      return job.grad_out + int64_t{output + row} * job.out_channels + first_channel + Grads::my_column();
    });
    output += Inputs::kRows;
  };

  const int warp_column = warp_index() * kWarpColumns;
  WarpTile<T, Channels / 16, kWarpColumns / 16> tile;
  pipeline<kBuffers>(ceil_div(end - output, int{Inputs::kRows}), load, [&](int buffer) {
#pragma unroll
    for (int row = 0; row < Inputs::kRows; row += Inputs::kProductRows)
      tile.add([&](int m) { return grads[buffer].operand(row, 16 * m); },
               [&](int n) { return inputs[buffer].operand(row, warp_column + 16 * n); });
  });
  tile.for_each_pair([&](int channel, int column, float first, float second) {
    column += first_column + warp_column;
    float* to = job.partial + split * job.weight_size() + int64_t{first_channel + channel} * columns + column;
    if (column < columns) *reinterpret_cast<float2*>(to) = make_float2(first, second);
  });
}

template <class T>
__global__ void add_splits_kernel(const WeightGradient<T> job) {
  if (global_thread_index() < job.weight_size()) job.add_splits(global_thread_index());
}

// Takes the tallest tile that divides the channels.
template <class T, int Channels = 64>
void sum_splits(const WeightGradient<T>& job) {
  if constexpr (Channels > kChannelMultiple)
    if (job.out_channels % Channels) return sum_splits<T, Channels / 2>(job);
  const dim3 grid(ceil_div(job.taps * job.in_channels, kColumns), job.out_channels / Channels, job.splits);
  launch(weight_gradient_kernel<T, Channels>, grid, kThreads, 0, job);
}

void sparse_conv_weight_gradient(Array features, Array neighbours, Array grad_out, Array partial) {
  dispatch<float, Half, BFloat16>(features, [&](auto zero) {
    using T = decltype(zero);
    const WeightGradient<T> job(features, neighbours, grad_out, partial);
    sum_splits(job);
    if (job.splits > 1) launch(add_splits_kernel<T>, ceil_div(job.weight_size(), kThreads), kThreads, 0, job);
  });
}
SCATR_EXPORT(sparse_conv_weight_gradient);

}  // namespace
}  // namespace scatr
