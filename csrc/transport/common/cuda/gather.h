// What the host tells the kernel in gather.cu.
#pragma once

#include "memory/index.h"

namespace tx::kernel {

constexpr uint32_t kThreads = 256;          // in a block,
constexpr uint32_t kTileBytes = 16 * 1024;  // which copies this much of one piece

// A range of one tensor's packed form.
struct Piece {
  uint64_t tensor;  // the address of its first element
  uint64_t packed;  // the address of the range's packed bytes
  uint64_t position, size;
  uint32_t first_tile;  // the pieces stand in this order
  uint32_t first_axis, rank;
  uint32_t unit;  // 1, 2, 4, 8 or 16: it divides every address, stride and size
};

struct Job {
  const Piece* pieces;
  const Axis* axes;
  uint32_t count;
  uint32_t scatter;  // from the packed bytes into the tensors, if it is not 0
};

}  // namespace tx::kernel
