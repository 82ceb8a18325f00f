// Device memory and pinned host memory. A device address is never accessible: the bytes lie
// elsewhere. Call these under the driver's lock.
#pragma once

#include "driver.h"

namespace stand_in {

// Returns the last block that overlaps the range when both are rounded out to `unit`, or null.
Block* touching(Blocks& blocks, CUdeviceptr start, size_t size = 1, size_t unit = 1);

// Drops a reference to a block. The last one waits for the device, as a real driver does, and
// removes the block.
void release(Blocks& blocks, CUdeviceptr start, Block::Kind kind, Error otherwise);

// New pages, full of junk.
std::shared_ptr<std::byte> junk(size_t size);

// Whether the address is in the range that is reserved for device memory.
bool is_device_address(CUdeviceptr address);

// Gives the block an id and the lowest device address that is free.
CUdeviceptr place(Block block);

// Returns the memory that backs a device range. The range must lie in one allocation, which must
// belong to `context` if that is given. The pointer is valid only while the lock is held.
std::byte* device_bytes(CUdeviceptr start, size_t size, const Context* context = nullptr);

}  // namespace stand_in
