// layer_norm(relu(input @ weight.T + bias + residual)), each part after the product optional. A chunk of rows goes
// through all of it while it is in the cache. The rows may be stored as bfloat16; all arithmetic is in float32.
#include "common/cpu_matmul.h"

namespace scatr {
namespace {

constexpr int kChunk = 96;  // rows

// An array of rows, or None, and one thread's view of a chunk of it as floats.
class Rows {
 public:
  Rows(const Array& array, int64_t rows, int width)
      : width(width), narrow(array.dtype == DType::BFloat16 ? array.data<BFloat16>() : nullptr),
        wide(array.dtype == DType::BFloat16 ? nullptr : array.data<float>()) {
    SCATR_CHECK(!array || (array.size(-1) == width && array.numel() == rows * width),
                "argument %d must hold %ld rows of %d", array.position, rows, width);
  }
  Rows(const Rows& other) : width(other.width), narrow(other.narrow), wide(other.wide) {}  // with a buffer of its own

  // Where the chunk from row `begin` on is computed; null for None. `write` then stores it.
  float* room(int64_t begin) {
    if (!narrow) return wide ? wide + begin * width : nullptr;
    return own_room();
  }
  const float* read(int64_t begin, int count) {
    if (narrow) convert(count * width, narrow + begin * width, room(begin));
    return room(begin);
  }
  // The chunk of a map with `columns` columns, where the array is that map at half the size.
  const float* read_stretched(int64_t begin, int count, int64_t columns) {
    float* to = own_room();
    for (int64_t i = 0, y = begin / columns, x = begin % columns; i < count; ++i, to += width) {
      const int64_t from = (y / 2 * (columns / 2) + x / 2) * width;
      narrow ? convert(width, narrow + from, to) : convert(width, wide + from, to);
      if (++x == columns) x = 0, ++y;
    }
    return own_room();
  }
  void write(int64_t begin, int count) {
    if (narrow) convert(count * width, room(begin), narrow + begin * width);
  }

 private:
  float* own_room() {
    if (!buffer) buffer = std::make_unique<Scratch>(kChunk * width);
    return buffer->data();
  }

  const int64_t width;
  BFloat16* const narrow;
  float* const wide;
  std::unique_ptr<Scratch> buffer;
};

struct Layer {
  int ins, outs;
  int64_t rows;
  const float *weight, *gain;  // the gain is the layer norm's, or null

  Layer(const Array& input, const Array& weight_, const Array& gain_)
      : ins(input.size(-1)), outs(weight_.size(0)), rows(input.numel() / std::max(ins, 1)),
        weight(weight_.data<float>({outs, ins})), gain(gain_.data<float>({outs})) {
    SCATR_CHECK(ins > 0 && outs > 0, "needs at least one channel");
  }
  Rows inputs(const Array& array) const { return {array, rows, ins}; }
  Rows outputs(const Array& array) const { return {array, rows, outs}; }
  int shares() const { return int(std::min<int64_t>(shares_of(rows * (ins + 32) * outs), std::max<int64_t>(rows / 24, 1))); }

  // Calls `body(first row, count)` on each chunk of a share.
  template <class Body>
  void for_each_chunk(int64_t share, int shares, const Body& body) const {
    for (int64_t begin = rows * share / shares, end = rows * (share + 1) / shares; begin < end; begin += kChunk)
      body(begin, int(std::min<int64_t>(kChunk, end - begin)));
  }
};

// The mean and inverse standard deviation of each row. A loop for each, so that the rows' latencies overlap.
struct Moments {
  float mean[kChunk], inverse[kChunk];

  Moments(const float* values, int64_t rows, int width, float eps) {
    for (int64_t row = 0; row < rows; ++row) {
      Floats sum{};
      for_each_vector(width, [&](int i, int lanes) { sum += load_lanes(values + row * width + i, lanes); });
      mean[row] = reduce_sum(sum) / width;
    }
    for (int64_t row = 0; row < rows; ++row) {
      Floats sum{};
      for_each_vector(width, [&](int i, int lanes) {
        const Floats centred = load_lanes(values + row * width + i, lanes) - mean[row];
        sum += first_lanes(lanes) ? centred * centred : Floats{};
      });
      inverse[row] = reduce_sum(sum);
    }
    for (int row = 0; row < rows; ++row) inverse[row] = 1 / std::sqrt(inverse[row] / width + eps);
  }
  Floats standard(Floats values, int row) const { return (values - mean[row]) * inverse[row]; }
};

// `hidden` takes the values before the norm, in float32, if the backward pass will need them. Where the input is a
// map [B, Y, X, I], the residual may be one of half its size, each of whose cells is added to four.
void linear(Array input, Array weight, Array bias_, Array residual_, bool rectify, Array gain, Array shift_, float eps,
            Array hidden_, Array output) {
  const Layer layer(input, weight, gain);
  const int ins = layer.ins, outs = layer.outs, shares = layer.shares();
  const float *bias = bias_.data<float>({outs}), *shift = shift_.data<float>({outs});
  SCATR_CHECK(!layer.gain == !shift, "a norm needs both of its arrays");
  const bool coarser = input.ndim == 4 && residual_.ndim == 4 && residual_.numel() < output.numel();
  if (coarser) input.check_shape({residual_.size(0), 2 * residual_.size(1), 2 * residual_.size(2), ins});
  const Rows all[] = {layer.inputs(input), Rows(residual_, coarser ? layer.rows / 4 : layer.rows, outs), layer.outputs(hidden_),
                      layer.outputs(output)};
  prefer_huge_pages(static_cast<uint16_t*>(output.pointer), output.numel() * (output.dtype == DType::Float32 ? 2 : 1));
  const Scratch packed(int64_t{ins} * outs);
  const Right weights = pack_transposed(ins, outs, layer.weight, packed.data());
  parallel_tasks(shares, [&](int64_t share) {
    Rows inputs = all[0], residuals = all[1], hiddens = all[2], outputs = all[3];
    layer.for_each_chunk(share, shares, [&, outs](int64_t begin, int count) {
      float *const out = outputs.room(begin), *const hidden = layer.gain && hidden_ ? hiddens.room(begin) : out;
      const float* residual = coarser ? residuals.read_stretched(begin, count, input.shape[2]) : residuals.read(begin, count);
      multiply(count, ins, outs, {inputs.read(begin, count), ins}, weights, {hidden, outs});
      for_each_vector(outs, [=](int i, int lanes) {
        const Floats offset = bias ? load_lanes(bias + i, lanes) : Floats{};
        for (int64_t at = i; at < int64_t{count} * outs; at += outs) {
          Floats value = load_lanes(hidden + at, lanes) + offset;
          if (residual) value += load_lanes(residual + at, lanes);
          store_lanes(hidden + at, rectify ? relu(value) : value, lanes);
        }
      });
      if (const float* gain = layer.gain) {
        const Moments moments(hidden, count, outs, eps);
        for (int64_t row = 0, at = 0; row < count; ++row, at += outs)
          for_each_vector(outs, [&, gain, shift](int i, int lanes) {
            const Floats standard = moments.standard(load_lanes(hidden + at + i, lanes), row);
            store_lanes(out + at + i, standard * load_lanes(gain + i, lanes) + load_lanes(shift + i, lanes), lanes);
          });
      }
      outputs.write(begin, count);
    });
  });
}
SCATR_EXPORT(linear);

// Writes the gradient of a chunk's values before the norm, and adds to that of the gain.
void layer_norm_backward(const Layer& layer, int count, float eps, const float* hidden, const float* up, float* of_hidden,
                         float* of_gain) {
  const int outs = layer.outs;
  const Moments moments(hidden, count, outs, eps);
  float means[kChunk], slopes[kChunk];
  for (int64_t row = 0, at = 0; row < count; ++row, at += outs) {
    Floats sum{}, dot{};
    for_each_vector(outs, [&](int i, int lanes) {
      const Floats scaled = load_lanes(up + at + i, lanes) * load_lanes(layer.gain + i, lanes);
      sum += scaled, dot += scaled * moments.standard(load_lanes(hidden + at + i, lanes), row);
    });
    means[row] = reduce_sum(sum) / outs, slopes[row] = reduce_sum(dot) / outs;
  }
  for_each_vector(outs, [&](int i, int lanes) {
    const Floats gain = load_lanes(layer.gain + i, lanes);
    Floats sum = load_lanes(of_gain + i, lanes);
    for (int64_t row = 0, at = i; row < count; ++row, at += outs) {
      const Floats standard = moments.standard(load_lanes(hidden + at, lanes), row), gradient = load_lanes(up + at, lanes);
      sum += gradient * standard;
      store_lanes(of_hidden + at, (gradient * gain - means[row] - standard * slopes[row]) * moments.inverse[row], lanes);
    }
    store_lanes(of_gain + i, sum, lanes);
  });
}

// `hidden` is the output, or the values before the norm. `sum_gradient` takes the gradient before the ReLU, which is
// the residual's; without a norm or a ReLU that is `upstream`, and both are None. So may any other gradient be.
void linear_backward(Array input, Array weight, bool rectify, Array gain, float eps, Array hidden_, Array upstream,
                     Array sum_gradient, Array input_gradient, Array weight_gradient, Array bias_gradient,
                     Array gain_gradient, Array shift_gradient) {
  const Layer layer(input, weight, gain);
  const int ins = layer.ins, outs = layer.outs, shares = layer.shares();
  const Rows all[] = {layer.inputs(input), layer.outputs(hidden_), layer.outputs(upstream), layer.outputs(sum_gradient),
                      layer.inputs(input_gradient)};
  SCATR_CHECK(!(rectify || layer.gain) || (hidden_ && sum_gradient), "a ReLU or a norm needs the hidden values");
  float* const totals[] = {bias_gradient.data<float>({outs}), gain_gradient.data<float>({outs}),
                           shift_gradient.data<float>({outs}), weight_gradient.data<float>({outs, ins})};
  const int64_t size = whole_lines(int64_t{outs} * (3 + ins));  // of one share's sums, in that order
  const Scratch sums(shares * size);
  parallel_tasks(shares, [&](int64_t share) {
    float* own = sums.data() + share * size;
    std::fill_n(own, size, 0.f);
    Rows inputs = all[0], hiddens = all[1], upstreams = all[2], of_sums = all[3], of_inputs = all[4];
    layer.for_each_chunk(share, shares, [&](int64_t begin, int count) {
      const float *gradient = upstreams.read(begin, count), *hidden = hiddens.read(begin, count);
      float* of_sum = of_sums.room(begin);
      if (layer.gain) {
        add_rows(count, outs, gradient, own + 2 * outs);
        layer_norm_backward(layer, count, eps, hidden, gradient, of_sum, own + outs);
        gradient = of_sum;
      }
      if (rectify) {
        for_each_vector(count * outs, [=](int i, int lanes) {
          const auto closed = load_lanes(hidden + i, lanes) <= 0.f;
          store_lanes(of_sum + i, closed ? Floats{} : load_lanes(gradient + i, lanes), lanes);
        });
        gradient = of_sum;
      }
      of_sums.write(begin, count);
      add_rows(count, outs, gradient, own);
      multiply(outs, count, ins, transposed(gradient, outs), {inputs.read(begin, count), ins}, {own + 3 * outs, ins, true});
      if (input_gradient) multiply(count, outs, ins, {gradient, outs}, {layer.weight, ins}, {of_inputs.room(begin), ins});
      of_inputs.write(begin, count);
    });
  });
  for (int share = 1; share < shares; ++share) add_row(size, sums.data() + share * size, sums.data());
  for (int i = 0; i < 4; ++i)
    if (totals[i]) std::copy_n(sums.data() + i * outs, i < 3 ? outs : int64_t{outs} * ins, totals[i]);
}
SCATR_EXPORT(linear_backward);

}  // namespace
}  // namespace scatr
