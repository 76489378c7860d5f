// Exposes the shared CPU code to tests.
#include "common/cpu.h"

namespace scatr {
namespace {

// Converts whole vectors, and the rest one by one.
void convert(Array from, Array to) {
  dispatch<float, Half, BFloat16>(from, [&](auto in_type) {
    dispatch<float, Half, BFloat16>(to, [&](auto out_type) {
      using Out = decltype(out_type);
      const auto* in = from.data<decltype(in_type)>({kAny});
      Out* out = to.data<Out>({from.size(0)});
      parallel_for(from.size(0), 64, [&](int64_t i, int64_t end) {
        for (; i + kLanes<float> <= end; i += kLanes<float>) store_floats(out + i, load_floats(in + i));
        for (; i < end; ++i) out[i] = from_float<Out>(to_float(in[i]));
      });
    });
  });
}
SCATR_EXPORT(convert);

int64_t reduce_vector(Array values, Array out) {
  const Vec<float> v = load(values.data<float>({16})) * broadcast(2.f);
  float* results = out.data<float>({3});
  results[0] = reduce_sum(v);
  results[1] = reduce_min(v);
  results[2] = reduce_max(v);
  return kLanes<float>;
}
SCATR_EXPORT(reduce_vector);

void team_sizes(Array out) {
  int* sizes = out.data<int>({kAny});
  parallel_tasks(out.size(0), [&](int64_t task) { sizes[task] = omp_get_num_threads(); });
}
SCATR_EXPORT(team_sizes);

int64_t add_up(Array, Array optional, int64_t integer, float number, const std::vector<int>& numbers) {
  return optional.numel() + integer + int64_t(2 * number) + numbers.at(0) + numbers.at(1);
}
SCATR_EXPORT(add_up);

}  // namespace
}  // namespace scatr
