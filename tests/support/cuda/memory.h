// Device memory and pinned host memory. A device address is never accessible: the bytes lie
// elsewhere. Call these under the driver's lock.
#pragma once

#include "driver.h"

namespace stand_in {

// The last block that shares a unit of that many bytes with the range, or null.
Block* touching(Blocks& blocks, CUdeviceptr start, size_t size = 1, size_t unit = 1);

// Takes a block out, once the device has finished its work: a real driver waits for that too.
void release(Blocks& blocks, CUdeviceptr start, Block::Kind kind, Error otherwise);

// New pages, full of junk.
std::shared_ptr<std::byte> junk(size_t size);

// Whether the address is one that device memory has, had or may have.
bool is_device_address(CUdeviceptr address);

// Gives the block an id and the lowest device address that is free.
CUdeviceptr place(Block block);

// Where a range of device memory really is. It must lie in one allocation, which is of that
// context if one is given. The answer holds only until the lock is let go.
std::byte* device_bytes(CUdeviceptr start, size_t size, const Context* context = nullptr);

}  // namespace stand_in
