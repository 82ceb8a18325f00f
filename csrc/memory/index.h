// The index arithmetic of strided and indexed memory, which the host's copy and the GPU's kernel
// share.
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
  Axis() = default;
  TX_EVERYWHERE Axis(int64_t extent, int64_t stride, const int64_t* indices = nullptr)
      : extent(extent), stride(stride), indices(indices) {}

  // The offset of a step along the axis. It is unsigned, so that a peer's numbers cannot overflow.
  TX_EVERYWHERE uint64_t offset_of(uint64_t step) const {
    return (indices ? uint64_t(indices[step]) : step) * uint64_t(stride);
  }
  TX_EVERYWHERE bool operator==(const Axis& other) const {
    return extent == other.extent && stride == other.stride && indices == other.indices;
  }

  int64_t extent;
  int64_t stride;          // in bytes; may be zero or negative
  const int64_t* indices;  // null, or an index list with an entry for each step
};

// Returns the offset from View::data of the byte at `position` of the packed (row-major) form. The
// axes are a View's: none for contiguous memory, and otherwise the last counts bytes.
TX_EVERYWHERE int64_t offset_of(const Axis* axes, uint32_t rank, uint64_t position) {
  if (rank == 0) return position;
  uint64_t offset = 0;
  for (uint32_t i = rank - 1; i > 0; --i) {
    offset += axes[i].offset_of(position % axes[i].extent);
    position /= axes[i].extent;
  }
  return offset + axes[0].offset_of(position);
}

}  // namespace tx
