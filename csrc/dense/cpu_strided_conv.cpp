// 3 x 3 convolution with a stride of 2 and a padding of 1, in float32. Maps are [B, Y, X, channels] and weights
// [O, 3, 3, I]. The patches of a few output cells are gathered in the cache, and multiplied as in a linear layer.
#include "common/cpu_matmul.h"

namespace scatr {
namespace {

constexpr int kChunk = 48;  // output cells

struct Sizes {
  int64_t batch, height, width, ins, down, across, outs;  // of the input, and then of the output

  Sizes(const Array& input, const Array& weight, const Array& output)
      : batch(input.size(0)), height(input.size(1)), width(input.size(2)), ins(input.size(3)), down((height + 1) / 2),
        across((width + 1) / 2), outs(weight.size(0)) {
    input.check_shape({batch, height, width, ins}), weight.check_shape({outs, 3, 3, ins});
    output.check_shape({batch, down, across, outs});
    SCATR_CHECK(ins > 0 && outs > 0, "needs at least one channel");
  }
  int64_t cells() const { return batch * down * across; }
  int shares() const { return shares_of(cells() * 9 * ins * outs); }

  // Calls `body(first cell, count, patches [count, 9 * ins])` on each chunk of a share of the cells.
  template <class Body>
  void for_each_chunk(const float* input, int64_t share, int shares, const Body& body) const {
    const Scratch patches(kChunk * 9 * ins);
    for (int64_t begin = cells() * share / shares, end = cells() * (share + 1) / shares; begin < end; begin += kChunk) {
      const int count = int(std::min<int64_t>(kChunk, end - begin));
      float* to = patches.data();
      for (int64_t cell = begin; cell < begin + count; ++cell) {
        const int64_t line = cell / across, sample = line / down;
        const int64_t top = 2 * (line - sample * down) - 1, left = 2 * (cell - line * across) - 1;
        for (int64_t y = top; y < top + 3; ++y)
          for (int64_t x = left; x < left + 3; ++x, to += ins) {
            if (y < 0 || y >= height || x < 0 || x >= width) std::fill_n(to, ins, 0.f);
            else convert(ins, input + ((sample * height + y) * width + x) * ins, to);
          }
      }
      body(begin, count, patches.data());
    }
  }
};

// With a bias comes a ReLU.
void strided_conv(Array input_, Array weight, Array bias_, Array output_) {
  const Sizes sizes(input_, weight, output_);
  const int steps = 9 * sizes.ins, outs = sizes.outs, shares = sizes.shares();
  const float *input = input_.data<float>(), *bias = bias_.data<float>({outs});
  float* const output = output_.data<float>();
  const Scratch packed(weight.numel());
  const Right weights = pack_transposed(steps, outs, weight.data<float>(), packed.data());
  parallel_tasks(shares, [&](int64_t share) {
    sizes.for_each_chunk(input, share, shares, [&](int64_t begin, int count, const float* patches) {
      float* const out = output + begin * outs;
      multiply(count, steps, outs, {patches, steps}, weights, {out, outs});
      for (float* row = out; bias && row < out + count * outs; row += outs)
        for_each_vector(outs, [=](int i, int lanes) {
          store_lanes(row + i, relu(load_lanes(row + i, lanes) + load_lanes(bias + i, lanes)), lanes);
        });
    });
  });
}
SCATR_EXPORT(strided_conv);

// A row of the input is reached from one row of the output, or from two, so no thread adds to another's.
void find_input_gradient(const Sizes s, const float* weight, const float* upstream, float* gradient) {
  parallel_for(s.batch * s.height, 4, [=](int64_t begin, int64_t end) {
    const Scratch taps(s.across * 3 * s.ins);  // what each output cell gives its three cells of this row
    for (int64_t row = begin; row < end; ++row) {
      const int64_t y = row % s.height;
      for (int64_t from = y / 2; from <= std::min((y + 1) / 2, s.down - 1); ++from)
        multiply(s.across, s.outs, 3 * s.ins, {upstream + (row / s.height * s.down + from) * s.across * s.outs, s.outs},
                 {weight + (y + 1 - 2 * from) * 3 * s.ins, 9 * s.ins}, {taps.data(), 3 * s.ins, from > y / 2});
      for (int64_t x = 0; x < s.width; ++x) {
        float *to = gradient + (row * s.width + x) * s.ins, *tap = taps.data() + (x / 2 * 3 + 1 + x % 2) * s.ins;
        if (x % 2 && x + 1 < s.width) add_row(s.ins, tap + s.ins, tap);  // the first tap of the next output cell
        convert(s.ins, tap, to);
      }
    }
  });
}

// `input_gradient` may be None.
void strided_conv_backward(Array input_, Array weight, Array upstream_, Array input_gradient, Array weight_gradient) {
  const Sizes sizes(input_, weight, upstream_);
  const float *input = input_.data<float>(), *upstream = upstream_.data<float>();
  const int steps = 9 * sizes.ins, outs = sizes.outs, shares = sizes.shares();
  float* const of_weight = weight_gradient.data<float>({outs, 3, 3, sizes.ins});
  if (float* of_input = input_gradient.data<float>({sizes.batch, sizes.height, sizes.width, sizes.ins}))
    find_input_gradient(sizes, weight.data<float>(), upstream, of_input);
  const int64_t size = weight.numel();
  const Scratch later((shares - 1) * size);
  parallel_tasks(shares, [&](int64_t share) {
    float* const sums = share ? later.data() + (share - 1) * size : of_weight;
    std::fill_n(sums, size, 0.f);
    sizes.for_each_chunk(input, share, shares, [&](int64_t begin, int count, const float* patches) {
      multiply(outs, count, steps, transposed(upstream + begin * outs, outs), {patches, steps}, {sums, steps, true});
    });
  });
  add_rows(shares - 1, size, later.data(), of_weight);
}
SCATR_EXPORT(strided_conv_backward);

}  // namespace
}  // namespace scatr
