// The host registration cache against a model, with no thread and no real memory.
#pragma once

#include <cstdint>

namespace tx::test {

void check_cache(uint64_t seed);

}  // namespace tx::test
