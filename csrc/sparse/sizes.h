#pragma once

namespace scatr {

constexpr int kMaxTaps = 27;          // MAX_TAPS in scatr/ops/sparse_maps.py
constexpr int kChannelMultiple = 16;  // scatr/ops/sparse.py pads the channels

}  // namespace scatr
