// The layout of the bird's-eye view: [B, Y, X, C, Z] in memory, which is [B, C*Z, Y, X] with channels last.
#pragma once

#include "voxel/voxelize.h"

namespace scatr {
namespace {

struct BevShape {
  int64_t batch_size, rows, columns, channels, height;

  explicit BevShape(Array bev)
      : batch_size(bev.size(0)), rows(bev.size(1)), columns(bev.size(2)), channels(bev.size(3)), height(bev.size(4)) {}

  template <class T>
  T* data(Array bev) const {
    return bev.data<T>({batch_size, rows, columns, channels, height});
  }

  // Scratch space of one entry per cell, used in (batch, y, x, z) order.
  int32_t* table(Array table) const { return table.data<int32_t>({batch_size, height, rows, columns}); }

  SCATR_HOST_DEVICE int64_t pillars() const { return batch_size * rows * columns; }
  SCATR_HOST_DEVICE int64_t pillar_size() const { return channels * height; }
  SCATR_HOST_DEVICE int64_t pillar(Coords at) const { return (at.batch * rows + at.y) * columns + at.x; }

  // False for the padding rows of voxelize.
  SCATR_HOST_DEVICE bool contains(Coords at) const {
    return at.batch >= 0 && at.batch < batch_size && at.z >= 0 && at.z < height && at.y >= 0 && at.y < rows &&
           at.x >= 0 && at.x < columns;
  }
};

// A row of int32 [V, 4], which a caller's slice may have left unaligned.
SCATR_HOST_DEVICE Coords coords_at(const int32_t* coords, int64_t voxel) {
  const int32_t* row = coords + 4 * voxel;
  return {row[0], row[1], row[2], row[3]};
}

}  // namespace
}  // namespace scatr
