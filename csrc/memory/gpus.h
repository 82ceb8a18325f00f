// The interface through which the protocol uses GPUs. transport/common/cuda implements it, and so
// does the simulation in the tests. Thread-safe.
#pragma once

#include <span>

#include "base/service.h"
#include "memory/region.h"

namespace tx {

// Marks a point in the queued work of one or more streams, as CUDA events do.
class Fence {
 public:
  virtual ~Fence() = default;
  // Whether every stream has reached its point. This does not block.
  virtual bool passed() const = 0;
};
using FencePtr = std::shared_ptr<const Fence>;

// Returns a request that finishes when the fence has been passed, or at once if it is cancelled.
RequestPtr wait_for(FencePtr fence);

// A byte range of a tensor's packed (row-major) form, and where those bytes are in a bounce buffer.
struct StagedPiece {
  const Region* region;
  size_t position, size;  // the range
  uintptr_t packed;       // the address in the bounce buffer
};
// kPack copies from tensors to a bounce buffer, and kUnpack the other way.
enum class Direction { kPack, kUnpack };

// Copies between tensors and bounce buffers, on streams of its own.
class GpuCopier {
 public:
  virtual ~GpuCopier() = default;
  // A slow call that creates the device's stream and loads the kernel ahead of the first copy.
  virtual void prepare(int device) = 0;
  // The pieces lie in one bounce buffer, in rising order of address. Either that buffer is on a
  // GPU, or every piece's tensor is.
  virtual RequestPtr copy(std::vector<StagedPiece> pieces, Direction direction,
                          int buffer_device) = 0;
};

class Gpus {
 public:
  // One allocation of the CUDA driver, which an allocator such as torch's divides among tensors.
  struct Allocation {
    uint64_t id;  // never reused; 0 if there is no allocation
    uintptr_t start;
    size_t size;
    bool shareable;  // it has a CUDA IPC handle
  };
  struct Memory {
    uintptr_t address;
    std::shared_ptr<void> owner;  // dropping it frees the memory
  };

  virtual ~Gpus() = default;

  // The ordinals of the GPUs on which this process has a context. This does not initialise CUDA.
  virtual std::vector<int32_t> in_use() = 0;
  virtual Allocation allocation_at(uintptr_t address) = 0;
  // The copier makes its slow calls on `service`.
  virtual std::unique_ptr<GpuCopier> make_copier(ServicePtr service) = 0;

  // The remaining methods are slow calls, and so is dropping what they return.

  virtual Memory allocate(int device, size_t size) = 0;
  // Pins host memory until the result is dropped. Returns null if it is pinned already.
  virtual std::shared_ptr<void> pin(int device, uintptr_t address, size_t size) = 0;
  // Runs `work` with the device's context current.
  virtual void with_context(int device, const std::function<void()>& work) = 0;
};

}  // namespace tx
