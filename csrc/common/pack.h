#pragma once

namespace scatr {

// Neighbouring values that a GPU moves together, 16 bytes to an instruction. It faults on a misaligned one.
template <class T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Pack {
  T at[Width];
};

}  // namespace scatr
