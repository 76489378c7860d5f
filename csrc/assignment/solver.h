// The CPU solver for one problem, for any cpu*.cpp file to use.
#pragma once

#include <algorithm>
#include <vector>

#include "assignment/scans.h"

namespace scatr::assignment {
namespace {

// The distance of a slot that is visited or not yet in use: it fails every comparison, so needs no flag.
constexpr double kClosed = NAN;

// Takes any shape, and is fastest with no more rows than columns. T is float or double. Keep one per thread:
// it reuses its memory from problem to problem.
//
// A search passes only through taken columns, and ends only in some row's cheapest free column. So taken
// columns are numbered densely, as slots, and a step scans those alone: at most 150 of a model's 900.
template <typename T>
class alignas(64) Solver {  // so that two threads' solvers share no cache line
 public:
  // Finds the most pairs possible and, among those, the least total cost. Writes each row's column, or kNone,
  // to matches [rows] or, if `by_column`, each column's row to matches [cols].
  void solve(const Problem<T>& problem, int64_t* matches, bool by_column = false);

 private:
  struct Row {
    Least<T> spare;    // its cheapest free column when last looked for; a lower bound once that is taken
    size_t start = 0;  // where its edges to the slots lie in `lengths_`
    int gathered = 0;  // how many of them are filled in
  };
  struct Visit {
    int slot;
    double distance;
  };
  // The nearest free column that a search has seen, and the slot before it.
  struct Exit {
    double distance = kFar;
    int col = kNone, from = kNone;
  };

  void reset(const Problem<T>& problem);
  bool is_free(int col) const { return unavailable_[col] == 0; }
  int take(int col);
  const double* lengths_to_slots(int row);
  void offer_exit(int row, int from, double offset, Exit& exit);
  ChainEnd search(int root);
  void augment(int root);

  Problem<T> problem_;
  int slots_, capacity_;
  std::vector<T> unused_, unavailable_;  // [cols]: infinity if masked, and if masked or taken; else 0
  std::vector<Row> rows_;
  std::vector<int> column_, owner_;                  // [slots]
  std::vector<double> price_, distance_, previous_;  // [slots]
  std::vector<double> lengths_;                      // [rows that a search has reached, slots]
  std::vector<int> pending_;
  std::vector<Visit> visits_;
};

template <typename T>
void Solver<T>::solve(const Problem<T>& problem, int64_t* matches, bool by_column) {
  reset(problem);
  for (int row = 0; row < problem.rows; ++row) {
    if (!problem.uses_row(row)) continue;
    const Least<T> favourite = cheapest(problem.row_costs(row), unused_.data(), problem.cols);
    if (favourite.index == kNone) continue;
    rows_[row].spare = favourite;
    if (is_free(favourite.index)) {
      owner_[take(favourite.index)] = row;
    } else {
      pending_.push_back(row);
    }
  }
  for (int root : pending_) augment(root);
  std::fill_n(matches, by_column ? problem.cols : problem.rows, kNone);
  for (int slot = 0; slot < slots_; ++slot) write_pair(matches, by_column, owner_[slot], column_[slot]);
}

template <typename T>
void Solver<T>::reset(const Problem<T>& problem) {
  problem_ = problem;
  slots_ = 0;
  capacity_ = ceil_div(std::min(problem.rows, problem.cols), kLanes<double>) * kLanes<double>;
  unused_.resize(problem.cols);
  for (int col = 0; col < problem.cols; ++col) unused_[col] = problem.uses_col(col) ? T{0} : T(kFar);
  unavailable_ = unused_;
  rows_.assign(problem.rows, Row{});
  column_.resize(capacity_);
  owner_.resize(capacity_);
  price_.assign(capacity_, 0);
  distance_.assign(capacity_, kClosed);
  previous_.resize(capacity_);
  lengths_.clear();
  pending_.clear();
}

// Gives a free column the next slot.
template <typename T>
int Solver<T>::take(int col) {
  unavailable_[col] = T(kFar);
  column_[slots_] = col;
  return slots_++;
}

// The row's edge to each slot. Slots are only ever added, so each edge is gathered once.
template <typename T>
const double* Solver<T>::lengths_to_slots(int row) {
  Row& state = rows_[row];
  if (state.gathered == 0) {
    state.start = lengths_.size();
    lengths_.resize(state.start + capacity_);
  }
  double* lengths = lengths_.data() + state.start;
  const T* costs = problem_.row_costs(row);
  for (int slot = state.gathered; slot < slots_; ++slot) lengths[slot] = edge_length(costs[column_[slot]]);
  state.gathered = slots_;
  return lengths;
}

// Moves `exit` to the cheapest free column of the row in slot `from`, if that is nearer.
template <typename T>
void Solver<T>::offer_exit(int row, int from, double offset, Exit& exit) {
  Least<T>& spare = rows_[row].spare;
  const auto distance = [&] { return offset + edge_length(spare.value); };
  if (distance() < exit.distance && !is_free(spare.index))
    spare = cheapest(problem_.row_costs(row), unavailable_.data(), problem_.cols);
  if (distance() < exit.distance) exit = {distance(), spare.index, from};
}

// Fills `visits_` and `previous_`, and returns the slot in which the root's cheapest chain ends.
template <typename T>
ChainEnd Solver<T>::search(int root) {
  std::fill_n(distance_.begin(), slots_, kFar);
  visits_.clear();
  Exit exit;
  ChainEnd eviction;
  Step step{lengths_to_slots(root), price_.data(), distance_.data(), previous_.data(), 0, kNone, slots_};
  for (int row = root;;) {
    const auto [distance, slot] = relax(step);
    offer_exit(row, step.from, step.offset, exit);
    if (exit.distance <= distance) break;  // a tie goes to the free column, so equal costs end at once
    row = owner_[slot];
    visits_.push_back({slot, distance});
    distance_[slot] = kClosed;
    step.from = slot;
    step.length = lengths_to_slots(row);
    step.offset = chain_cost(distance, price_[slot], step.length[slot]);
    eviction.consider_evicting(slot, distance, step.offset);
  }
  if (exit.col == kNone) return eviction;
  const int slot = take(exit.col);
  previous_[slot] = exit.from;
  return {slot, exit.distance};
}

template <typename T>
void Solver<T>::augment(int root) {
  const ChainEnd end = search(root);
  if (end.col == kNone) return;
  for (const auto [slot, distance] : visits_) price_[slot] = raised_price(price_[slot], distance, end.distance);
  shift_chain(owner_.data(), previous_.data(), end.col, root);
}

}  // namespace
}  // namespace scatr::assignment
