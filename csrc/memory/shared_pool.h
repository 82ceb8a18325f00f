// The shared pool, which allocates the memory of tx.empty() in segments that peers can map.
//
// Each new segment is larger than all the earlier ones together, so there are only a few. A block
// that this process has dropped becomes a spare, and serves the next tensor of its size class once
// no other process holds it. A spare that stays idle gives its pages back. There is one pool for
// the process, and a forked child starts with an empty one. Thread-safe.
#pragma once

#include "memory/pool.h"
#include "memory/segment.h"

namespace tx::shared {

// Returns a spare that still has its pages, or an empty Block. It is quick.
pool::Block reuse(size_t size);
// Returns a block with new pages. It is slow, and throws kLimitExceeded.
pool::Block allocate(size_t size);
// Frees the pages of the spares that have been unused since `idle_since`, and those that
// peers have left behind.
void trim(Time idle_since);
// The bytes of the blocks that have pages.
size_t resident_bytes();

struct Location {
  SegmentPtr segment;
  Range block;
};
// Finds the block in use that all of a view lies in.
std::optional<Location> locate(const View& view);
// Returns the block in use that an address lies in, or an empty allocation.
Allocation allocation_at(const std::byte* address);

}  // namespace tx::shared
