// Finds the words in which two buffers of one GPU differ, with the kernel in compare.cu.
// Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tx::cuda {

// As delta::find_changes(), on device addresses. It runs on a stream of its own and waits only for
// that, so the application's work on the buffers must have ended. The first call for a device loads
// the kernel, even if `size` is 0, and that may wait for the whole device.
void find_changes(int device, uintptr_t before, uintptr_t after, uintptr_t mask, size_t size);

}  // namespace tx::cuda
