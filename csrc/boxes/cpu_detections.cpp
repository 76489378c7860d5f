// A detector's boxes as the box model's input, for scatr/data/detections.py. A frame has so few boxes that numpy's
// calls would take as long as the model. All arithmetic is in double precision.
#include "boxes/neighbours.h"

namespace scatr::boxes {
namespace {

constexpr double kMaxRange = 300;       // metres
constexpr double kLeastPercent = 25;    // no logit is this high, and some percentage soon is
constexpr double kNegligibleLogit = 3;  // below 5%, one probability is as poor as another
constexpr double kMemory = 0.998;       // the weight that the sums keep from frame to frame

// What a stream's frames have shown of its detector.
struct Statistics {
  double least, most;  // of the scores, as given
  double side;         // the largest sine of a bearing, which is 1 for a sensor that sees all around
  double reach;        // the largest range, in metres
  struct Sums {
    double boxes, logits, weak, weak_recurring, strong, strong_recurring;
  } sums;

  // 1 where the scores are probabilities, 100 where they are percentages, and otherwise 0.
  double certain_score() const {
    if (least < 0 || (most > 1 && most <= kLeastPercent) || most > 100) return 0;
    return most <= 1 ? 1 : 100;
  }
  double logit(double score) const {
    if (!certain_score()) return score;
    const double probability = std::clamp(score / certain_score(), 1e-7, 1 - 1e-7);
    return std::log(probability / (1 - probability));
  }
};

// A box state [10] of frame b, in frame a, which may be scaled and mirrored.
template <class T>
Box moved(const T* state, const double* a_from_b) {
  const auto centre = [&](const double* row) { return float(row[0] * state[0] + row[1] * state[1] + row[2] * state[2] + row[3]); };
  const auto planar = [&](int row, double x, double y) { return a_from_b[4 * row] * x + a_from_b[4 * row + 1] * y; };
  const double growth = std::log(std::hypot(a_from_b[8], a_from_b[9], a_from_b[10]));
  const double cos = planar(0, state[7], state[6]), sin = planar(1, state[7], state[6]), length = std::hypot(sin, cos);
  return {centre(a_from_b), centre(a_from_b + 4), centre(a_from_b + 8),
          float(state[3] + growth), float(state[4] + growth), float(state[5] + growth), float(sin / length), float(cos / length),
          float(planar(0, state[8], state[9])), float(planar(1, state[8], state[9]))};
}

void move_states(Array states_, Array a_from_b_, Array out_) {
  const int64_t count = states_.size(0);
  const float* states = states_.data<float>({count, 10});
  const double* a_from_b = a_from_b_.data<double>({4, 4});
  Box* out = reinterpret_cast<Box*>(out_.data<float>({count, 10}));
  for (int64_t i = 0; i < count; ++i) out[i] = moved(states + 10 * i, a_from_b);
}
SCATR_EXPORT(move_states);

// Of a world box [7] and its velocity [2]. Files must state a velocity, so detectors that have none write zeros.
Box state_of(const double* box, const double* velocity, const double* lidar_from_world) {
  const double speed = std::hypot(velocity[0], velocity[1]), known = speed > 0 && speed < 1e3 ? 1 : NAN;
  const auto log_size = [&](int axis) { return std::log(std::max(box[3 + axis], 0.01)); };
  const double state[] = {box[0], box[1], box[2], log_size(0), log_size(1), log_size(2),
                          std::sin(box[6]), std::cos(box[6]), known * velocity[0], known * velocity[1]};
  return moved(state, lidar_from_world);
}

// One frame's N detections, in the world frame -> their states and cues, and the stream's context. It updates
// `statistics`. Places [M, 3] are the x, y and class of a frame's boxes: the last frame's are read, and these written.
void observe_detections(Array boxes_, Array velocities_, Array scores_, Array classes_, Array lidar_from_world_,
                        Array last_places_, Array statistics_, Array places_, Array states_, Array cues_, Array context_) {
  const int64_t count = boxes_.size(0), earlier = last_places_.size(0);
  const double *boxes = boxes_.data<double>({count, 7}), *velocities = velocities_.data<double>({count, 2});
  const double *scores = scores_.data<double>({count}), *lidar_from_world = lidar_from_world_.data<double>({4, 4});
  const double* last_places = last_places_.data<double>({earlier, 3});
  const int64_t* classes = classes_.data<int64_t>({count});
  Statistics& stream = *reinterpret_cast<Statistics*>(statistics_.data<double>({sizeof(Statistics) / sizeof(double)}));
  double* places = places_.data<double>({count, 3});
  Box* states = reinterpret_cast<Box*>(states_.data<float>({count, 10}));
  float *cues = cues_.data<float>({count, kCues}), *context = context_.data<float>({kContext});

  const double certain_before = stream.certain_score();
  for (int64_t i = 0; i < count; ++i) stream.least = std::min(stream.least, scores[i]), stream.most = std::max(stream.most, scores[i]);
  if (stream.least > stream.most) return void(std::fill_n(context, kContext, 0.f));  // no box so far
  const double high = stream.logit(stream.most), floor = high > 1 - kNegligibleLogit ? -std::max(kNegligibleLogit, high) : -INFINITY;
  const double low = std::max(stream.logit(stream.least), floor), span = high - low + 1e-6;

  Statistics::Sums& sums = stream.sums;
  const double kept = stream.certain_score() == certain_before ? kMemory : 0;
  for (double* sum : {&sums.boxes, &sums.logits, &sums.weak, &sums.weak_recurring, &sums.strong, &sums.strong_recurring}) *sum *= kept;
  std::vector<double> logits(count);
  for (int64_t i = 0; i < count; ++i) {
    const double* box = boxes + 7 * i;
    const Box& state = states[i] = state_of(box, velocities + 2 * i, lidar_from_world);
    const double range = std::hypot(state.x, state.y) + 1e-3;
    stream.side = std::max(stream.side, std::abs(state.x) / range);
    stream.reach = std::min(std::max(stream.reach, range), kMaxRange);
    sums.boxes += 1, sums.logits += logits[i] = std::max(stream.logit(scores[i]), low);

    // Whether weak boxes come back in the same place tells a detector's noise from its faint objects.
    places[3 * i] = box[0], places[3 * i + 1] = box[1], places[3 * i + 2] = classes[i];
    if (!earlier) continue;
    bool recurs = false;
    for (const double* last = last_places; last < last_places + 3 * earlier; last += 3)
      recurs |= (last[2] == classes[i]) & ((last[0] - box[0]) * (last[0] - box[0]) + (last[1] - box[1]) * (last[1] - box[1]) < 1);
    const double strength = (logits[i] - low + 1e-6) / span, weak = std::pow(1 - strength, 6), strong = strength * strength;
    sums.weak += weak, sums.weak_recurring += weak * recurs, sums.strong += strong, sums.strong_recurring += strong * recurs;
  }
  const double mean = std::clamp(sums.logits / std::max(sums.boxes, 1e-9) - low, 0.0, span);

  // Each term is shifted and scaled to lie mostly within -2..2.
  for (const double logit : logits) {
    const double excess = logit - low;
    for (const double cue : {std::clamp(std::asinh(logit / 2), -4.0, 4.0), 4 * (excess + 1e-6) / span - 2,
                             std::min(std::log1p(excess), 4.0) - 1, std::log((excess + 0.05 * span) / (mean + 0.05 * span))})
      *cues++ = cue;
  }
  for (const double term : {stream.side, std::log(stream.reach / 60), std::clamp(std::asinh(low), -4.0, 4.0),
                            std::min(std::log1p(span), 4.0) - 2, 4 * mean / span - 1.5,
                            3 / std::sqrt(9 + sums.boxes),  // how little there is to go by
                            4 * (sums.weak_recurring + 1) / (sums.weak + 2) - 2,
                            4 * (sums.strong_recurring + 1) / (sums.strong + 2) - 2,
                            double(high == low)})  // the detector gives no scores
    *context++ = term;
}
SCATR_EXPORT(observe_detections);

}  // namespace
}  // namespace scatr::boxes
