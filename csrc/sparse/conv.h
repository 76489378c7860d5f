// Sparse convolution: the checked arguments and the arithmetic that the CPU and CUDA share.
// V: input voxels, W: output voxels, K: taps of the kernel, I and O: input and output channels.
#pragma once

#include "common/array.h"
#include "sparse/sizes.h"

namespace scatr {
namespace {

template <class T>
struct Gather {
  int outputs, taps, in_channels, out_channels;
  const T* features;          // [V, I]
  const int32_t* neighbours;  // [K, W]: the input under each tap of each output, or -1

  Gather(const Array& input, const Array& map, int64_t channels)
      : outputs(map.size(1)), taps(map.size(0)), in_channels(input.size(1)), out_channels(channels),
        features(input.data<T>({kAny, kAny})), neighbours(map.data<int32_t>({taps, outputs})) {
    SCATR_CHECK(taps <= kMaxTaps, "a kernel has at most %d taps, not %d", kMaxTaps, taps);
    SCATR_CHECK(in_channels > 0 && out_channels > 0, "a convolution needs at least one channel");
    SCATR_CHECK(in_channels % kChannelMultiple == 0 && out_channels % kChannelMultiple == 0,
                "channels must be padded to a multiple of %d", kChannelMultiple);
  }
  SCATR_HOST_DEVICE const int32_t* neighbours_at(int tap) const { return neighbours + int64_t{tap} * outputs; }
  SCATR_HOST_DEVICE const T* row(int input) const { return features + int64_t{input} * in_channels; }
};

struct Affine {
  float scale, shift;
};

// A batch norm in evaluation mode, each array [O]; or none. With one, the convolution ends in a ReLU.
struct Norm {
  const float *weight, *bias, *mean, *variance;
  float eps;

  Norm(const Array& w, const Array& b, const Array& m, const Array& v, float eps, int64_t channels)
      : weight(w.data<float>({channels})), bias(b.data<float>({channels})), mean(m.data<float>({channels})),
        variance(v.data<float>({channels})), eps(eps) {
    SCATR_CHECK(!w == !b && !w == !m && !w == !v, "a norm needs all four of its arrays");
  }
  SCATR_HOST_DEVICE Affine affine(int channel) const {
    if (!weight) return {1, 0};
    const float scale = weight[channel] / sqrtf(variance[channel] + eps);
    return {scale, bias[channel] - mean[channel] * scale};
  }
  // Takes floats or vectors of them. NaN stays NaN.
  template <class Value>
  SCATR_HOST_DEVICE Value activate(Value x) const {
    return weight ? (x < 0.f ? Value{} : x) : x;
  }
};

template <class T>
struct Convolution : Gather<T> {
  const T* weight;  // [O, K, I]
  Norm norm;
  const T* residual;  // [W, O], or null
  T* out;             // [W, O]

  Convolution(const Array& input, const Array& map, const Array& w, const Norm& norm, const Array& skip,
              const Array& result)
      : Gather<T>(input, map, w.size(0)), weight(w.data<T>({kAny, this->taps, this->in_channels})), norm(norm),
        residual(skip.data<T>({this->outputs, this->out_channels})),
        out(result.data<T>({this->outputs, this->out_channels})) {}
};

// The outputs are cut into S splits, each summed apart, and the splits are added in order: no atomics.
template <class T>
struct WeightGradient : Gather<T> {
  const T* grad_out;  // [W, O]
  float* partial;     // [S, O, K, I]; the total ends in the first split
  int splits;

  WeightGradient(const Array& input, const Array& map, const Array& grad, const Array& sums)
      : Gather<T>(input, map, grad.size(1)), grad_out(grad.data<T>({this->outputs, kAny})),
        partial(sums.data<float>({kAny, this->out_channels, this->taps, this->in_channels})), splits(sums.size(0)) {}

  SCATR_HOST_DEVICE int64_t weight_size() const { return int64_t{this->out_channels} * this->taps * this->in_channels; }
  SCATR_HOST_DEVICE int first_output(int split) const { return int64_t{this->outputs} * split / splits; }
  SCATR_HOST_DEVICE void add_splits(int64_t element) const {
    float sum = 0;
    for (int split = 0; split < splits; ++split) sum += partial[split * weight_size() + element];
    partial[element] = sum;
  }
};

}  // namespace
}  // namespace scatr
