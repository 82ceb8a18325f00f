// Preflight checks that descriptors, memory or threads are available.
//
// They run ahead of code that would abort or hang if it ran out half way: UCX, a new thread, an
// event loop. They reserve nothing, so another thread may still take the resources. Each throws
// kLimitExceeded, as "Could not <action>", with the limit to raise. Thread-safe.
#pragma once

#include <cstddef>
#include <string_view>

namespace tx {

void require_descriptors(std::string_view action, size_t count);
void require_memory(std::string_view action, size_t bytes);
void require_threads(std::string_view action, size_t count);

}  // namespace tx
