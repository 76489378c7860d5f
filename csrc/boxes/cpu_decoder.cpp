// One frame of the box model, for tracking. PyTorch takes several times as long to dispatch its 400 small ops as
// this takes to compute them. `BoxDecoder.forward` in scatr/model/boxes/decoder.py is the specification.
#include "boxes/layers.h"

namespace scatr::boxes {
namespace {

constexpr int kOwn = 11 + kContext, kObserved = 9, kRateCount = 3;
constexpr float kRates[kRateCount] = {0.5f, 0.15f, 0.03f};

// What follows the feature in a row of the track state.
struct History {
  float means[kRateCount][kObserved], undetected_seconds, place_gain, velocity_gain, quarter_logit, class_number;
};
constexpr int kHistory = sizeof(History) / sizeof(float) - 1;

Box advanced(Box box, const float* pose, float elapsed) {
  const float x = box.x + box.vx * elapsed, y = box.y + box.vy * elapsed;
  const auto centre = [&](const float* row) { return row[0] * x + row[1] * y + row[2] * box.z + row[3]; };
  const auto planar = [&](const float* row, float u, float v) { return row[0] * u + row[1] * v; };
  return {centre(pose), centre(pose + 4), centre(pose + 8), box.log_length, box.log_width, box.log_height,
          planar(pose + 4, box.cos, box.sin), planar(pose, box.cos, box.sin), planar(pose, box.vx, box.vy), planar(pose + 4, box.vx, box.vy)};
}

float* write_own_terms(const Box& box, const float* context, float seconds, float* out) {
  const float distance = std::sqrt(box.x * box.x + box.y * box.y) + 1e-3f;
  const float log_range = std::log(std::clamp(distance, 1.f, 300.f) / 60), side = context[0];
  const Planar velocity = Planar{box.vx, box.vy}.turned(-box.sin, box.cos);
  for (const float log_size : {box.log_length, box.log_width, box.log_height}) *out++ = 2 * std::clamp(log_size, -2.f, 3.5f) - 1;
  for (const float term : {2 * log_range + 1.5f, std::tanh(box.z - std::exp(box.log_height) / 2 + 1.8f), std::asinh(velocity.x),
                           std::asinh(std::abs(velocity.y)), std::abs(box.x * box.cos + box.y * box.sin) / distance,
                           side < 0.97f ? std::tanh(8 * (side - std::abs(box.x) / distance)) : 0,
                           std::tanh(7 * (context[1] - log_range)), std::log(seconds) + 1.5f})
    *out++ = term;
  return std::copy_n(context, kContext, out);
}

void write_recalled(const History& history, float seconds, float* out) {
  for (int r = 0; r < kRateCount; ++r) *out++ = std::log(history.means[r][0] / kRates[r]) / 2;
  for (const float* means : history.means) *out++ = 2 * means[1] / means[0] - 1;
  for (const float* means : history.means)
    for (int o = 2; o < kObserved; ++o) *out++ = means[o] / (means[1] + 1e-6f);
  for (const float term : {std::log(history.undetected_seconds / seconds), history.place_gain, history.velocity_gain, history.quarter_logit})
    *out++ = term;
}

// `errors` is the geometry of the pair, or null for a new track.
void observe(History& history, float hit, const float* cues, float detection_logit, const float* errors, float front) {
  const auto error = [&](int which) { return errors ? 2 * errors[which] - 1 : 0; };
  const float observed[kObserved] = {1, 1, cues[0] / 2, cues[1] / 2, std::tanh(detection_logit),
                                     error(kNearness), error(kLengthError), error(kHeadingError), front};
  for (int r = 0; r < kRateCount; ++r)
    for (int o = 0; o < kObserved; ++o) history.means[r][o] += kRates[r] * ((o ? hit : 1) * observed[o] - history.means[r][o]);
}

// The T tracks of the last frame and the P detections of this one -> those N queries after the last layer.
void decode_detections(Array packed, std::vector<int> sizes,
                       Array track_features,  // [T, width + kHistory + 1]
                       Array track_boxes,     // [T, 10]
                       Array current_from_previous, float elapsed,
                       Array detected_boxes,  // [P, 10]
                       Array detected_cues, Array detected_classes, Array stream_context,
                       Array out_features, Array out_boxes, Array out_reported, Array out_logits) {
  SCATR_CHECK(sizes.size() == 7 && *std::min_element(sizes.begin(), sizes.end()) > 0, "takes seven positive sizes");
  const Shape shape{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6]};
  SCATR_CHECK(shape.neighbours <= kMaxCount && shape.pair_width % shape.heads == 0, "the sizes do not fit each other");
  const int tracks = track_boxes.size(0), count = detected_boxes.size(0), n = tracks + count;
  const int width = shape.width, carried_width = width + kHistory + 1;
  Weights weights(packed.data<float>({kAny}), packed.size(0));
  const float *carried = track_features.data<float>({tracks, carried_width}), *pose = current_from_previous.data<float>({4, 4});
  const float *cues = detected_cues.data<float>({count, kCues}), *context = stream_context.data<float>({kContext});
  const Box* earlier = reinterpret_cast<const Box*>(track_boxes.data<float>({tracks, 10}));
  const Box* detected = reinterpret_cast<const Box*>(detected_boxes.data<float>({count, 10}));
  float *next = out_features.data<float>({n, carried_width}), *logits = out_logits.data<float>({n});
  Box* boxes = reinterpret_cast<Box*>(out_boxes.data<float>({n, 10}));
  Box* reported = reinterpret_cast<Box*>(out_reported.data<float>({n, 10}));
  const float seconds = std::max(std::abs(elapsed), 0.02f);

  std::vector<int64_t> classes(n);
  std::copy_n(detected_classes.data<int64_t>({count}), count, classes.data() + tracks);
  std::vector<History> histories(n);
  std::vector<float> confidence(tracks);
  Matrix of_tracks(tracks, kOwn + width + kHistory), of_detections(count, kOwn + kCues + 1);
  for (int i = 0; i < tracks; ++i) {
    const float* row = carried + int64_t{i} * carried_width;
    History& history = histories[i];
    memcpy(&history, row + width, sizeof history);
    history.undetected_seconds += std::abs(elapsed) + 1e-4f;
    boxes[i] = advanced(earlier[i], pose, elapsed);
    classes[i] = history.class_number, confidence[i] = sigmoid(4 * history.quarter_logit);
    write_recalled(history, seconds, std::copy_n(row, width, write_own_terms(boxes[i], context, seconds, of_tracks[i])));
  }
  for (int j = 0; j < count; ++j) {
    Box& box = boxes[tracks + j] = detected[j];
    const bool has_velocity = std::isfinite(box.vx);
    if (!has_velocity) box.vx = box.vy = 0;
    *std::copy_n(cues + j * kCues, kCues, write_own_terms(box, context, seconds, of_detections[j])) = has_velocity;
  }

  const float* group_feature = weights.take(width);
  Matrix proposals = weights.two_layers(of_detections, shape.hidden, width);
  weights.normalise(proposals);
  const Matrix detection_logits = weights.linear(proposals, 1);
  Matrix features = weights.two_layers(of_tracks, shape.hidden, width);
  weights.normalise(features);
  for (int j = 0; j < count; ++j) add_row(width, group_feature, proposals[j]);
  features.values.insert(features.values.end(), proposals.values.begin(), proposals.values.end()), features.rows = n;

  const Pairs pairs(boxes, classes.data(), n, tracks, shape.neighbours), candidates = pairs.first(shape.neighbours, tracks);
  for (int layer = 0; layer < shape.before; ++layer) attend_to_neighbours(weights, shape, features, pairs);
  const std::vector<Attended> attended = attend_to_detections(weights, shape, features, confidence, candidates);
  for (int i = 0; i < tracks; ++i) {
    History& history = histories[i];
    const auto& [best, hit, gains] = attended[i];
    const int64_t j = candidates.index[best] - tracks;  // negative where there is no detection, and so no hit
    const float no_cues[kCues] = {}, since = std::copysign(history.undetected_seconds, elapsed);
    const float front = filter(boxes[i], boxes[tracks + j], j >= 0 && std::isfinite(detected[j].vx), attended[i], since);
    observe(history, hit, j < 0 ? no_cues : cues + j * kCues, j < 0 ? 0 : *detection_logits[j], candidates.geometry[best], front);
    if (history.means[1][kObserved - 1] < 0) {
      for (float* means : history.means) means[kObserved - 1] *= -1;
      boxes[i].sin *= -1, boxes[i].cos *= -1;
    }
    history.undetected_seconds *= 1 - hit;
    history.place_gain = sigmoid(gains[0]) * hit, history.velocity_gain = sigmoid(gains[7]) * hit;
  }
  for (int j = 0; j < count; ++j) {
    History& history = histories[tracks + j] = {{}, 0, 1, 1, 0, float(classes[tracks + j])};
    observe(history, 1, cues + j * kCues, *detection_logits[j], nullptr, 1);
  }

  const Pairs moved(boxes, classes.data(), n, tracks, shape.neighbours);
  for (int layer = 0; layer < shape.after; ++layer) attend_to_neighbours(weights, shape, features, moved);
  const Matrix heads = weights.two_layers(features, width, 7);
  SCATR_CHECK(weights.finished(), "there are too many weights for this shape");
  for (int i = 0; i < n; ++i) {
    const float* head = heads[i];
    logits[i] = head[0], histories[i].quarter_logit = head[0] / 4;
    memcpy(std::copy_n(features[i], width, next + int64_t{i} * carried_width), &histories[i], sizeof(History));
    if (i >= tracks) boxes[i].vx += head[1] * boxes[i].cos, boxes[i].vy += head[1] * boxes[i].sin;
    Box& box = reported[i] = boxes[i];
    const float stretch = 1 + 0.1f * head[2] / (std::sqrt(box.x * box.x + box.y * box.y) + 1e-3f);
    box.x *= stretch, box.y *= stretch, box.z += 0.3f * head[3];
    box.log_length += 0.3f * head[4], box.log_width += 0.3f * head[5], box.log_height += 0.3f * head[6];
  }
}
SCATR_EXPORT(decode_detections);

}  // namespace
}  // namespace scatr::boxes
