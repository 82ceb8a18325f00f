// What the protocol needs of GPUs. transport/common/cuda implements it, and so does the simulation.
// Thread-safe.
#pragma once

#include <span>

#include "base/service.h"
#include "memory/region.h"

namespace tx {

// Points in the work of some streams.
class Fence {
 public:
  virtual ~Fence() = default;
  // Whether the work has passed them all. It does not wait.
  virtual bool passed() const = 0;
};
using FencePtr = std::shared_ptr<const Fence>;

// Ends once the fence has been passed, or at once when it is cancelled.
RequestPtr wait_for(FencePtr fence);

// A range of a tensor's packed form, and the address of those bytes in a bounce buffer.
struct StagedPiece {
  const Region* region;
  size_t position, size;
  uintptr_t packed;
};
enum class Direction { kPack, kUnpack };

// Copies between tensors and bounce buffers, on streams of its own.
class GpuCopier {
 public:
  virtual ~GpuCopier() = default;
  // A slow call that does ahead of time what the first copy would have to.
  virtual void prepare(int device) = 0;
  // The pieces lie in one buffer, in rising order. Either it or each of their tensors is on a GPU.
  virtual RequestPtr copy(std::vector<StagedPiece> pieces, Direction direction,
                          int buffer_device) = 0;
};

class Gpus {
 public:
  // One of the driver's allocations, from which a library's allocator cuts many tensors.
  struct Allocation {
    uint64_t id;  // never given to another; 0 if there is none
    uintptr_t start;
    size_t size;
    bool shareable;
  };
  struct Memory {
    uintptr_t address;
    std::shared_ptr<void> owner;
  };

  virtual ~Gpus() = default;

  // Those on which this process has a context. It starts no CUDA.
  virtual std::vector<int32_t> in_use() = 0;
  virtual Allocation allocation_at(uintptr_t address) = 0;
  // Its slow calls go to `service`.
  virtual std::unique_ptr<GpuCopier> make_copier(ServicePtr service) = 0;

  // These are slow calls, and so is dropping what they return.
  virtual Memory allocate(int device, size_t size) = 0;
  virtual std::shared_ptr<void> pin(int device, uintptr_t address, size_t size) = 0;
  virtual void with_context(int device, const std::function<void()>& work) = 0;
};

}  // namespace tx
