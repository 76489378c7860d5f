#include "common/cpu.h"
#include "sparse/maps.h"

namespace scatr {
namespace {

constexpr int kLookAhead = 8;

// The voxels' keys, then kLookAhead that are above any other.
std::vector<int64_t> sorted_keys(const Coord* coords, int count) {
  std::vector<int64_t> keys(count + kLookAhead, INT64_MAX);
  for (int i = 0; i < count; ++i) {
    keys[i] = coords[i].key();
    SCATR_CHECK(in_order(coords, i), "coords must be from 0 to 32767, distinct and sorted by (batch, y, x, z)");
  }
  return keys;
}

// The first key from `at` on that is not below `key`. Counting, in place of a branch for each, is predictable.
inline int advance(const int64_t* keys, int at, int64_t key) {
  while (keys[at + kLookAhead - 1] < key) at += kLookAhead;
#ifdef __AVX512F__
  return at + __builtin_popcount(_mm512_cmplt_epi64_mask(_mm512_loadu_si512(keys + at), _mm512_set1_epi64(key)));
#else
  for (int step = kLookAhead / 2; step; step /= 2) at += step * (keys[at + step - 1] < key);
  return at;
#endif
}

// Inputs and outputs are both sorted, so each column of the window is a merge of the two lists.
// The merges go side by side, since each step of one waits for the step before.
void merge(const NeighbourSearch search, const int64_t* keys, int begin, int end) {
  int64_t offsets[kMaxTaps];
  int cursors[kMaxTaps];
  for (int column = 0; column < search.window.columns(); ++column) {
    offsets[column] = search.column_offset(column);
    cursors[column] = search.first_input_from(search.corner_key(begin) + offsets[column]);
  }
  for (int output = begin; output < end; ++output) {
    const int64_t corner = search.corner_key(output);
    for (int column = 0; column < search.window.columns(); ++column) {
      const int64_t key = corner + offsets[column];
      cursors[column] = advance(keys, cursors[column], key);
      search.fill_column(output, column, key, cursors[column], [keys](int input) { return keys[input]; });
    }
  }
}

void sparse_neighbours(Array inputs, Array outputs, std::vector<int> window, Array neighbours) {
  const NeighbourSearch search(inputs, outputs, window, neighbours);
  const std::vector<int64_t> keys = sorted_keys(search.inputs, search.input_count);
  parallel_for(search.output_count, 2048, [&](int64_t begin, int64_t end) { merge(search, keys.data(), begin, end); });
}
SCATR_EXPORT(sparse_neighbours);

int64_t sparse_outputs_workspace(Array) { return 0; }
SCATR_EXPORT(sparse_outputs_workspace);

// `inputs` and `outputs` are padded; `counts` [2] gives the rows in use of the first and gets those of the second.
// A GPU also sets `disordered` [1] if an input is out of order. Here sparse_neighbours refuses that by itself.
void sparse_outputs(Array inputs, std::vector<int> numbers, std::vector<int> shape, Array words, Array /*workspace*/,
                    Array counts, Array /*disordered*/, Array outputs) {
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
