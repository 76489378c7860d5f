// The instructions of csrc/sparse/tensor_core.h, which includes this inside its namespace.
#pragma once

// A copy lands as late as it may, when its thread waits for it. Until then its destination holds NaN.
struct PendingCopies {
  struct Copy {
    void* to;
    const void* from;
    int group;
  };
  std::vector<Copy> copies;
  int groups = 0;
};

inline PendingCopies& pending_copies() {
  thread_local std::vector<PendingCopies> by_thread(1024);  // a plain static would be taken for shared memory
  return by_thread[threadIdx.x];
}

inline void copy_async(void* to, const void* from, bool wanted) {
  SCATR_CHECK((uintptr_t(to) | uintptr_t(from)) % sizeof(Chunk) == 0, "misaligned asynchronous copy");
  memset(to, 0xff, sizeof(Chunk));
  pending_copies().copies.push_back({to, wanted ? from : nullptr, pending_copies().groups});
}

inline void commit_copies() { ++pending_copies().groups; }

template <int Pending>
void wait_copies() {
  auto& [copies, groups] = pending_copies();
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < groups - Pending; ++copy)
    *static_cast<Chunk*>(copy->to) = copy->from ? *static_cast<const Chunk*>(copy->from) : Chunk{};
  copies.erase(copies.begin(), copy);
}

template <bool Transpose>
Operand load_matrices(const void* row) {
  struct Row {
    uint16_t halves[8];
  } rows[warpSize];
  emulator::gather(kFullWarp, *static_cast<const Row*>(row), rows);
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  Operand operand;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int j) -> uint32_t {
      return Transpose ? rows[8 * i + j].halves[group] : rows[8 * i + group].halves[j];
    };
    operand.words[i] = at(pair) | at(pair + 1) << 16;
  }
  return operand;
}

template <class T>
float word_product(uint32_t a, uint32_t b) {
  using Narrow = std::conditional_t<std::is_same_v<T, Half>, Half, BFloat16>;
  const auto half = [](uint32_t bits) { return to_float(Narrow{uint16_t(bits)}); };
  if constexpr (std::is_same_v<T, float>) return bit_cast<float>(a & 0xffffe000) * bit_cast<float>(b & 0xffffe000);
  else return half(a) * half(b) + half(a >> 16) * half(b >> 16);
}

template <class T>
void mma(Sums& sums, const Operand& left, const Operand& right, int half) {
  struct Registers {
    Operand a;
    uint32_t b[2];
  } lanes[warpSize];
  emulator::gather(kFullWarp, Registers{left, {right.words[half], right.words[half + 2]}}, lanes);
  for (int i = 0; i < 4; ++i) {
    const Registers *row = lanes + emulator::lane() / 4 * 4, *column = lanes + (emulator::lane() % 4 * 2 + i % 2) * 4;
    for (int word = 0; word < 8; ++word)
      sums.values[i] += word_product<T>(row[word % 4].a.words[word / 4 * 2 + i / 2], column[word % 4].b[word / 4]);
  }
}
