// voxel_max on the CPU: a voxel's running maximum stays in registers. The backward pass writes each point once.
#include "common/cpu_memory.h"
#include "voxel/max.h"

namespace scatr {
namespace {

constexpr int kWide = kLanes<int32_t>;
constexpr int kAhead = 32;  // points to prefetch: both passes wait on scattered rows

template <class T>
auto* bits_of(Array array, int64_t rows, int64_t channels) {
  return reinterpret_cast<typename Ordered<T>::Bits*>(array.data<T>({rows, channels}));
}

template <int Lanes, class Bits>
Vec<int32_t, Lanes> load_widened(const Bits* from) {
  Vec<Bits, Lanes> bits;
  memcpy(&bits, from, sizeof bits);
  return __builtin_convertvector(bits, Vec<int32_t, Lanes>);
}

template <int Lanes, class Bits>
void store_narrowed(Bits* to, Vec<int32_t, Lanes> wide) {
  const auto bits = __builtin_convertvector(wide, Vec<Bits, Lanes>);
  memcpy(to, &bits, sizeof bits);
}

// Covers the channels with calls of `body(first, lanes, vectors)`, whose last two arguments are constants.
// The last vector may overlap the one before it, which both passes allow.
template <class Body>
void for_channel_blocks(int64_t channels, const Body& body) {
  using std::integral_constant;
  const auto singly = [&](auto lanes, int64_t first) {
    for (; first < channels; first += lanes)
      body(std::min(first, channels - lanes), lanes, integral_constant<int, 1>{});
  };
  if (channels < 4) return singly(integral_constant<int, 1>{}, 0);
  if (channels < kWide) return singly(integral_constant<int, 4>{}, 0);
  const integral_constant<int, kWide> wide;
  int64_t first = 0;
  for (; first + 4 * kWide <= channels; first += 4 * kWide) body(first, wide, integral_constant<int, 4>{});
  for (; first + 2 * kWide <= channels; first += 2 * kWide) body(first, wide, integral_constant<int, 2>{});
  singly(wide, first);
}

// Lanes * Vectors channels of one voxel. The pointers are at the first of those channels.
template <class T, int Lanes, int Vectors, class Bits>
void max_block(const Bits* features, int64_t channels, const Groups& groups, int64_t voxel, Bits* maxima,
               int32_t* argmax) {
  using V = Vec<int32_t, Lanes>;
  const int32_t start = groups.starts[voxel], count = groups.counts[voxel];
  V best[Vectors], owner[Vectors];
  for (int k = 0; k < Vectors; ++k) best[k] = V{} + (count ? Ordered<T>::kBelowAll : 0), owner[k] = V{} - 1;
  for (int32_t at = start; at < start + count; ++at) {
    const int32_t point = groups.order[at], later = groups.order[std::min(at + kAhead, groups.points - 1)];
    for (int k = 0; k < Vectors; ++k) {
      __builtin_prefetch(features + later * channels + k * Lanes);
      const V rank = Ordered<T>::rank(load_widened<Lanes>(features + point * channels + k * Lanes));
      owner[k] = rank > best[k] ? V{} + point : owner[k];
      best[k] = rank > best[k] ? rank : best[k];
    }
  }
  for (int k = 0; k < Vectors; ++k) {
    store_narrowed<Lanes>(maxima + k * Lanes, Ordered<T>::bits(best[k]));
    store_narrowed<Lanes>(argmax + k * Lanes, owner[k]);
  }
}

void voxel_max(Array features_, Array order, Array point_voxel, Array starts, Array counts, Array maxima_,
               Array argmax_) {
  const Groups groups(features_.size(0), order, point_voxel, starts, counts);
  const int64_t channels = features_.size(1), voxels = groups.rows;
  int32_t* argmax = argmax_.data<int32_t>({voxels, channels});
  dispatch<float, Half, BFloat16>(features_, [&](auto zero) {
    using T = decltype(zero);
    const auto* features = bits_of<T>(features_, groups.points, channels);
    auto* maxima = bits_of<T>(maxima_, voxels, channels);
    constexpr int64_t kTile = 256;
    parallel_tasks(ceil_div(voxels, kTile), [&](int64_t tile) {
      for (int64_t voxel = tile * kTile; voxel < std::min((tile + 1) * kTile, voxels); ++voxel)
        for_channel_blocks(channels, [&](int64_t first, auto lanes, auto vectors) {
          const int64_t to = voxel * channels + first;
          max_block<T, lanes, vectors>(features + first, channels, groups, voxel, maxima + to, argmax + to);
        });
    });
  });
}
SCATR_EXPORT(voxel_max);

template <class Bits>
void route_row(const Bits* __restrict grad, const int32_t* __restrict argmax, int32_t point, int64_t channels,
               Bits* __restrict to) {
  for (int64_t c = 0; c < channels; ++c) to[c] = grad[c] & -Bits(argmax[c] == point);
}

void voxel_max_backward(Array grad_, Array argmax_, Array point_voxel_, Array grad_features_) {
  const int64_t voxels = grad_.size(0), channels = grad_.size(1), points = point_voxel_.size(0);
  const int32_t* argmax = argmax_.data<int32_t>({voxels, channels});
  const int32_t* point_voxel = point_voxel_.data<int32_t>({points});
  dispatch<float, Half, BFloat16>(grad_, [&](auto zero) {
    using T = decltype(zero);
    const auto* grad = bits_of<T>(grad_, voxels, channels);
    auto* grad_features = bits_of<T>(grad_features_, points, channels);
    prefer_huge_pages(grad_features, points * channels);
    parallel_for(points, 2048, [=](int64_t begin, int64_t end) {
      for (int64_t point = begin; point < end; ++point) {
        const int64_t from = point_voxel[point] * channels;
        const int64_t later = point_voxel[std::min(point + kAhead, points - 1)] * channels;
        for (int64_t at = later; at < later + channels; at += 16)
          __builtin_prefetch(argmax + at), __builtin_prefetch(grad + at);
        auto* to = grad_features + point * channels;
        if (from < 0) std::fill_n(to, channels, 0);
        else route_row(grad + from, argmax + from, int32_t(point), channels, to);
      }
    });
  });
}
SCATR_EXPORT(voxel_max_backward);

}  // namespace
}  // namespace scatr
