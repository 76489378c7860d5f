#include "common/cpu.h"
#include "sparse/maps.h"

namespace scatr {
namespace {

void check_sorted(const Coord* coords, int count) {
  for (int i = 1; i < count; ++i)
    SCATR_CHECK(coords[i - 1].key() < coords[i].key(), "voxels must be distinct and sorted by (batch, y, x, z)");
}

// Inputs and outputs are both sorted, so each column of the window is a merge of the two lists.
void sparse_neighbours(Array inputs, Array outputs, std::vector<int> window, Array neighbours) {
  const NeighbourSearch search(inputs, outputs, window, neighbours);
  check_sorted(search.inputs, search.input_count);
  parallel_for(search.output_count, 2048, [search](int64_t begin, int64_t end) {
    for (int column = 0; column < search.window.columns(); ++column) {
      const int tap_y = column / search.window.x.kernel, tap_x = column % search.window.x.kernel;
      int input = search.first_input_from(search.lowest_key(begin, tap_y, tap_x));
      for (int output = begin; output < end; ++output) {
        const int64_t key = search.lowest_key(output, tap_y, tap_x);
        while (input < search.input_count && search.inputs[input].key() < key) ++input;
        search.fill_column(output, column, key, input);
      }
    }
  });
}
SCATR_EXPORT(sparse_neighbours);

int64_t sparse_outputs_workspace(Array) { return 0; }
SCATR_EXPORT(sparse_outputs_workspace);

// `inputs` and `outputs` are padded; `counts` [2] gives the rows in use of the first and gets those of the second.
void sparse_outputs(Array inputs, std::vector<int> numbers, std::vector<int> shape, Array words, Array /*workspace*/,
                    Array counts, Array outputs) {
  const Window window(numbers);
  const Occupancy occupancy(words, shape);
  const Coord* coords = coords_of(inputs);
  int32_t* count = counts.data<int32_t>({2});
  std::fill_n(occupancy.words, occupancy.word_count, 0);
  for (int i = 0; i < count[0]; ++i)
    occupancy.mark(coords[i], window, [](uint32_t* word, uint32_t bits) { *word |= bits; });
  Coord *first = coords_of(outputs), *end = first;
  for (int64_t word = 0; word < occupancy.word_count; ++word) end = occupancy.list(word, end);
  count[1] = end - first;
}
SCATR_EXPORT(sparse_outputs);

}  // namespace
}  // namespace scatr
