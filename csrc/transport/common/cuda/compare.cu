// Writes a mask with a bit for each 2-byte word in which two buffers differ (see memory/delta.h).
//
// Users need no CUDA toolkit: the core holds this as PTX, in compare.ptx.inc. After a change here
// or in the headers, run `make ptx`.
#include "transport/common/cuda/compare.h"

namespace tx::kernel {

// The eight words of one byte of the mask, which a thread reads with one load.
struct alignas(16) EightWords {
  uint32_t pairs[4];
};

// Neighbouring threads take neighbouring words, so all loads and stores are coalesced.
extern "C" __global__ void tx_compare(Comparison job) {
  constexpr uint32_t kUnit = sizeof(EightWords);
  const uint64_t begin = uint64_t(blockIdx.x) * kTileBytes;
  const uint64_t end = job.size - begin < kTileBytes ? job.size : begin + kTileBytes;
  for (uint64_t at = begin + threadIdx.x * kUnit; at < end; at += kThreads * kUnit) {
    const EightWords before = *reinterpret_cast<const EightWords*>(job.before + at);
    const EightWords after = *reinterpret_cast<const EightWords*>(job.after + at);
    uint32_t bits = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t difference = before.pairs[i] ^ after.pairs[i];
      bits |= (uint32_t((difference & 0xffff) != 0) | uint32_t(difference > 0xffff) << 1) << 2 * i;
    }
    *reinterpret_cast<unsigned char*>(job.mask + at / kUnit) = bits;
  }
}

}  // namespace tx::kernel
