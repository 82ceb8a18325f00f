// Packs any number of small, strided or indexed tensors in one launch, or unpacks them.
//
// Users need no CUDA toolkit: the core holds this as PTX, in gather.ptx.inc. After a change here or
// in the headers, run `make ptx`.
#include "transport/common/cuda/gather.h"

namespace tx::kernel {

struct alignas(16) Wide {
  uint64_t low, high;
};

template <class Unit>
__device__ void move(uint64_t from, uint64_t to) {
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

__device__ void move(uint64_t from, uint64_t to, uint32_t unit) {
  if (unit == 16) return move<Wide>(from, to);
  if (unit == 8) return move<uint64_t>(from, to);
  if (unit == 4) return move<uint32_t>(from, to);
  if (unit == 2) return move<unsigned short>(from, to);
  move<unsigned char>(from, to);
}

__device__ Piece piece_of(const Job& job, uint32_t tile) {
  uint32_t low = 0;
  for (uint32_t high = job.count; high - low > 1;) {
    const uint32_t middle = low + (high - low) / 2;
    (job.pieces[middle].first_tile <= tile ? low : high) = middle;
  }
  return job.pieces[low];
}

// Neighbouring threads take neighbouring units, so the packed side is always coalesced.
extern "C" __global__ void tx_gather(Job job) {
  const Piece piece = piece_of(job, blockIdx.x);
  const Axis* axes = job.axes + piece.first_axis;
  const uint64_t begin = uint64_t(blockIdx.x - piece.first_tile) * kTileBytes;
  const uint64_t end = piece.size - begin < kTileBytes ? piece.size : begin + kTileBytes;
  for (uint64_t at = begin + threadIdx.x * piece.unit; at < end; at += kThreads * piece.unit) {
    const uint64_t strided = piece.tensor + offset_of(axes, piece.rank, piece.position + at);
    const uint64_t packed = piece.packed + at;
    move(job.scatter ? packed : strided, job.scatter ? strided : packed, piece.unit);
  }
}

}  // namespace tx::kernel
