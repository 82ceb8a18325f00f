// Copies to, from and within one GPU, on a stream of our own. Thread-safe.
//
// The stream never waits for the application's: whoever queues a copy has seen to that. So one slow
// kernel of the application's holds up only the transfers that depend on it.
#pragma once

#include "transport/common/cuda/context.h"
#include "transport/common/cuda/gather.h"

namespace tx::cuda {

class Stream {
 public:
  // What a list of pieces needs beside the copy engine.
  enum class Needs { kNothing, kKernel, kKernelAndScratch };

  explicit Stream(int device);

  static Needs needs_of(std::span<const StagedPiece> pieces, bool packed_on_host);
  bool has(Needs needs) const { return needs <= has_; }
  // A slow call, for one thread at a time: loading the kernel may wait for the whole device.
  void prepare(Needs needs);

  // Has `work` queue copies, and adds their end to the fence. If it throws, none is left running.
  void queue(EventFence& fence, const std::function<void()>& work);
  // These two are for that work.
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
  // Work that follows on the stream may reuse these at once.
  std::shared_ptr<Kernel> kernel_;
  std::optional<Owned<Address>> scratch_;
};

// Packs a tensor into host memory, and waits for that. It makes a stream each time, so it is for
// rare copies.
void download(const Region& from, std::byte* to);

// Work on streams of ours. Once it is queued it cannot be stopped, but it waits for nothing.
class StreamRequest : public Request {
 public:
  bool is_polled() const override { return true; }
  void cancel() override { cancelled_ = true; }
  bool progress(Copier&) override;

 protected:
  // False if it has to be tried again.
  virtual bool queue(EventFence& fence) = 0;

 private:
  EventFence fence_;
  bool queued_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tx::cuda
