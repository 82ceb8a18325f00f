// The parameters that the host passes to the kernel in compare.cu. They are plain data.
#pragma once

#include "transport/common/cuda/gather.h"

namespace tx::kernel {

struct Comparison {
  uint64_t before, after, mask;  // addresses
  uint64_t size;                 // the bytes in each buffer; a block compares kTileBytes of them
};

}  // namespace tx::kernel
