// A model-based test of the host registration cache, with no threads and no real memory.
#pragma once

#include <cstdint>

namespace tx::test {

// Applies the same random operations to a HostCache and to a model, and aborts if they differ.
void check_cache(uint64_t seed);

}  // namespace tx::test
