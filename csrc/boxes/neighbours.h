// Each box's nearest boxes, and how they lie in its own frame. scatr/ops/neighbours.py has the plain twin.
#pragma once

#include <cmath>

#include "common/cpu.h"

namespace scatr::boxes {
namespace {

constexpr int kGeometry = 24, kMaxCount = 16, kBlock = 16;
constexpr int kCues = 4, kContext = 9;  // as in scatr/data/detections.py
constexpr int kSameClass = 1, kNearness = 3, kLengthError = 13, kHeadingError = 18;

struct Box {
  float x, y, z, log_length, log_width, log_height, sin, cos, vx, vy;
};

// The nearest boxes among `n`, of which the first `tracks` and the rest are each sorted by `sets`, if given.
class Neighbours {
 public:
  Neighbours(const Box* boxes, const int64_t* classes, const int64_t* sets, int64_t n, int64_t tracks, int64_t count)
      : boxes_(boxes), classes_(classes), sets_(sets), n_(n), tracks_(tracks), count_(count), x_(n), y_(n), length_(n), width_(n) {
    for (int64_t i = 0; i < n; ++i) {
      x_[i] = boxes[i].x, y_[i] = boxes[i].y;
      length_[i] = std::exp(boxes[i].log_length), width_[i] = std::exp(boxes[i].log_width);
    }
  }

  // Fills columns begin..end of index [2 * count, n] and geometry [2 * count, n, kGeometry]: detections, then tracks.
  void find(int64_t begin, int64_t end, int64_t* index, float* geometry) const {
    std::vector<float> costs(n_ + kBlock);
    for (int64_t i = begin; i < end; ++i)
      for (int kind = 0; kind < 2; ++kind) {
        int64_t nearest[kMaxCount];
        rank(i, kind ? 0 : tracks_, kind ? tracks_ : n_, costs.data(), nearest);
        for (int64_t slot = 0; slot < count_; ++slot) {
          const int64_t place = (kind * count_ + slot) * n_ + i;
          index[place] = nearest[slot];
          describe(i, nearest[slot], geometry + place * kGeometry);
        }
      }
  }

 private:
  void rank(int64_t i, int64_t first, int64_t last, float* __restrict costs, int64_t* nearest) const {
    if (sets_) {
      const auto [from, to] = std::equal_range(sets_ + first, sets_ + last, sets_[i]);
      first = from - sets_, last = to - sets_;
    }
    const Box a = boxes_[i];
    const float aspect = std::clamp(width_[i] / length_[i], 0.3f, 1.f), shrink = aspect * aspect;
    const int64_t own = classes_[i];
    for (int64_t j = first; j < last; ++j) {
      const float dx = x_[j] - a.x, dy = y_[j] - a.y, other = classes_[j] != own;
      const float along = (dx * a.cos + dy * a.sin) * shrink, across = dy * a.cos - dx * a.sin;
      costs[j] = (along * along + across * across) * (1 + 15 * other) + other;
    }
    costs[i] = INFINITY;
    // A cost's bits order as it does, so with the row below them, an insertion sort needs no branch.
    const uint64_t none = uint64_t{bit_cast<uint32_t>(float{INFINITY})} << 32;
    uint64_t best[kMaxCount];
    std::fill_n(best, kMaxCount, none);
    for (int64_t block = first; block < last; block += kBlock) {
      // In a crowd, most blocks hold nothing nearer than what is kept. Costs past `last` only cause a needless look.
      const float farthest = bit_cast<float>(uint32_t(best[count_ - 1] >> 32));
      int nearer = 0;
#pragma omp simd reduction(| : nearer)
      for (int j = 0; j < kBlock; ++j) nearer |= costs[block + j] < farthest;
      if (!nearer) continue;
      for (int64_t j = block; j < std::min(block + kBlock, last); ++j) {
        uint64_t key = uint64_t{bit_cast<uint32_t>(costs[j])} << 32 | j;
        for (int64_t slot = 0; slot < count_; ++slot) {
          const uint64_t held = best[slot];
          best[slot] = key < held ? key : held, key = key < held ? held : key;
        }
      }
    }
    for (int64_t slot = 0; slot < count_; ++slot) nearest[slot] = best[slot] < none ? uint32_t(best[slot]) : i;
  }

  void describe(int64_t i, int64_t j, float* __restrict out) const {
    if (i == j) return void(std::fill_n(out, kGeometry, 0.f));
    const Box &a = boxes_[i], &b = boxes_[j];
    const float dx = b.x - a.x, dy = b.y - a.y, distance = std::sqrt(dx * dx + dy * dy);
    const float ahead = dx * a.cos + dy * a.sin, along = std::abs(ahead), across = std::abs(dy * a.cos - dx * a.sin);
    const float cos = a.cos * b.cos + a.sin * b.sin, sin = std::abs(a.cos * b.sin - a.sin * b.cos);
    const float dl = b.log_length - a.log_length, dw = b.log_width - a.log_width, dh = b.log_height - a.log_height;
    const float dvx = b.vx - a.vx, dvy = b.vy - a.vy;
    const float range = std::sqrt(a.x * a.x + a.y * a.y) + 1e-3f, speed = std::sqrt(a.vx * a.vx + a.vy * a.vy);
    const float overlap = std::max(0.f, 1 - 2 * along / (length_[i] + length_[j])) *
                          std::max(0.f, 1 - 2 * across / (width_[i] + width_[j]));
    const float values[kGeometry] = {
        1, float(classes_[i] == classes_[j]), overlap, distance, distance, ahead, along, along,
        along, across, across, std::abs(dy * b.cos - dx * b.sin), std::abs(b.z - a.z), std::abs(dl), std::abs(dw), std::abs(dh),
        dl + dw + dh, cos, sin, sin, std::sqrt(dvx * dvx + dvy * dvy), (dx * a.vx + dy * a.vy) / (1 + speed),
        (dx * a.x + dy * a.y) / range, std::abs(dy * a.x - dx * a.y) / range};
    static constexpr float scales[kGeometry] = {
        0, 1, 1, 0.3f, 3, 1, 0.3f, 2,
        8, 0.3f, 1.5f, 1, 0.3f, 0.15f, 0.15f, 0.15f,
        1, 1, 0.1f, 1, 2, 1, 3, 1};
#pragma omp simd
    for (int f = 0; f < kGeometry; ++f) out[f] = values[f] / (scales[f] + std::abs(values[f]));
  }

  const Box* boxes_;
  const int64_t *classes_, *sets_;
  int64_t n_, tracks_, count_;
  std::vector<float> x_, y_, length_, width_;
};

}  // namespace
}  // namespace scatr::boxes
