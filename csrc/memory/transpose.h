// Vector kernels that transpose a small tile, chosen for the CPU at run time. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tx {

constexpr int64_t kTransposeBlock = 8;

// Writes element [r][c] of `from` to [c][r] of `to`. Pitches are the bytes between rows. Both
// counts are multiples of kTransposeBlock.
using Transposer = void (*)(const std::byte* from, int64_t from_pitch, std::byte* to,
                            int64_t to_pitch, int64_t rows, int64_t columns);

// Null where there is no kernel for this element size on this CPU.
Transposer transposer(size_t itemsize);

}  // namespace tx
