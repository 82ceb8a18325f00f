// The index arithmetic of strided memory, which the host's copy and the GPU's kernel share.
//
// NVRTC compiles this file too, and has no standard headers. Nothing here has shared state.
#pragma once

#ifdef __CUDACC__
#define TX_EVERYWHERE __host__ __device__ inline
#else
#include <cstdint>
#define TX_EVERYWHERE inline
#endif

namespace tx {

#ifdef __CUDACC__
using int64_t = long;
using uint64_t = unsigned long;
using uint32_t = unsigned;
#endif

struct Axis {
  int64_t extent;
  int64_t stride;  // in bytes; may be zero or negative

  TX_EVERYWHERE bool operator==(const Axis& other) const {
    return extent == other.extent && stride == other.stride;
  }
};

// Returns the offset from the first element of the byte at `position` of the packed (row-major)
// form. The axes are a View's: none for contiguous memory, and otherwise the last counts bytes.
TX_EVERYWHERE int64_t offset_of(const Axis* axes, uint32_t rank, uint64_t position) {
  if (rank == 0) return position;
  int64_t offset = 0;
  for (uint32_t i = rank - 1; i > 0; --i) {
    offset += int64_t(position % axes[i].extent) * axes[i].stride;
    position /= axes[i].extent;
  }
  return offset + int64_t(position) * axes[0].stride;
}

}  // namespace tx
