#include "common/cpu.h"

#include "overlap/overlap.h"

namespace scatr::overlap {
namespace {

std::vector<Box> read_boxes(const Array& array) {
  const double* values = array.data<double>({kAny, 7});
  std::vector<Box> boxes;
  boxes.reserve(array.size(0));
  for (int64_t i = 0; i < array.size(0); ++i) boxes.emplace_back(values + 7 * i);
  return boxes;
}

// first [N, 7] and second [M, 7] -> out [N, M].
void pairwise_giou(Array first, Array second, Array out) {
  const std::vector<Box> rows = read_boxes(first), cols = read_boxes(second);
  double* giou = out.data<double>({first.size(0), second.size(0)});
  for (const Box& a : rows)
    for (const Box& b : cols) *giou++ = generalized_iou(a, b);
}
SCATR_EXPORT(pairwise_giou);

// ranked [N, 7] and groups [N] -> out [N]: whether no earlier survivor of its group overlaps a box too much.
void suppress_boxes(Array ranked, Array groups, double max_iou, Array out) {
  const std::vector<Box> boxes = read_boxes(ranked);
  const int64_t count = ranked.size(0);
  const int64_t* group = groups.data<int64_t>({count});
  bool* survives = out.data<bool>({count});
  std::vector<int64_t> survivors;
  for (int64_t i = 0; i < count; ++i) {
    survives[i] = std::none_of(survivors.begin(), survivors.end(), [&](int64_t better) {
      return group[better] == group[i] && suppression_iou(boxes[better], boxes[i]) > max_iou;
    });
    if (survives[i]) survivors.push_back(i);
  }
}
SCATR_EXPORT(suppress_boxes);

}  // namespace
}  // namespace scatr::overlap
