// Copies to, from and within one GPU, on a stream that belongs to this library.
//
// The stream never waits for the application's streams: a caller queues a copy only once the
// application's work on that memory has ended. So a slow kernel of the application delays only the
// transfers that depend on it. Thread-safe.
#pragma once

#include "transport/common/cuda/context.h"
#include "transport/common/cuda/gather.h"

namespace tx::cuda {

class Stream {
 public:
  // What a list of pieces needs besides cuMemcpyAsync: the gather kernel, for small or strided
  // tensors, and also scratch memory on the GPU if the packed bytes are in host memory.
  enum class Needs { kNothing, kKernel, kKernelAndScratch };

  explicit Stream(int device);

  static Needs needs_of(std::span<const StagedPiece> pieces, bool packed_on_host);
  bool has(Needs needs) const { return needs <= has_; }
  // Loads the kernel and allocates the scratch memory, as needed. A slow call, since loading may
  // wait for the whole device. Only one thread at a time may call it.
  void prepare(Needs needs);

  // Calls `work`, which queues copies, and adds an event after them to the fence. If this throws,
  // no copy is left running.
  void queue(EventFence& fence, const std::function<void()>& work);
  // Only `work` may call these two. copy() queues one memcpy, and move() packs or unpacks pieces.
  void copy(uintptr_t to, uintptr_t from, size_t size);
  void move(std::span<const StagedPiece> pieces, Direction direction, bool packed_on_host);

 private:
  struct Kernel;

  void launch(std::span<const StagedPiece> pieces, Direction direction, int64_t shift);
  void copy_scratch(std::span<const StagedPiece> pieces, Direction direction, int64_t shift);

  const ContextPtr context_;
  const Owned<Handle> stream_;
  std::mutex mutex_;
  std::atomic<Needs> has_ = Needs::kNothing;
  // Stream order protects the kernel's table and the scratch memory, so each copy can reuse them
  // without waiting for the previous one.
  std::shared_ptr<Kernel> kernel_;
  std::optional<Owned<Address>> scratch_;
};

// Packs a tensor into host memory or into memory of its own GPU, and waits for that. It makes a
// stream each time, so it is for rare copies.
void pack_and_wait(const Region& from, uintptr_t to, bool to_host);
inline void download(const Region& from, std::byte* to) {
  pack_and_wait(from, reinterpret_cast<uintptr_t>(to), true);
}

// A Request for work on the library's streams. Queued work cannot be cancelled, but it ends soon,
// since it waits for nothing else.
class StreamRequest : public Request {
 public:
  bool is_polled() const override { return true; }
  void cancel() override { cancelled_ = true; }
  bool progress(Copier&) override;

 protected:
  // Queues the work and adds its end to `fence`. Returns false if it has to be called again later.
  virtual bool queue(EventFence& fence) = 0;

 private:
  EventFence fence_;
  bool queued_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tx::cuda
