// The parameters that the host passes to the kernel in gather.cu. They are plain data.
#pragma once

#include "memory/index.h"

namespace tx::kernel {

constexpr uint32_t kThreads = 256;          // threads per block
constexpr uint32_t kTileBytes = 16 * 1024;  // each block copies one such tile of one piece

// A range of one tensor's packed form.
struct Piece {
  uint64_t tensor;  // the address of its first element
  uint64_t packed;  // the address of the range's packed bytes
  uint64_t position, size;
  uint32_t first_tile;        // the index of its first block; pieces are sorted by it
  uint32_t first_axis, rank;  // its axes in Job::axes
  uint32_t unit;  // bytes per load: 1, 2, 4, 8 or 16; divides every address, stride and size
};

struct Job {
  const Piece* pieces;
  const Axis* axes;
  uint32_t count;    // of pieces
  uint32_t scatter;  // 0 packs the tensors; any other value unpacks into them
};

}  // namespace tx::kernel
