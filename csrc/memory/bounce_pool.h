// A pool of bounce buffers: memory that is registered once, through which the bytes are staged that
// a transport cannot move in place.
//
// A pool always has at least one buffer, so a claim may wait but never fails. Claims are served in
// order. The pool grows while claims wait, and shrinks when it is idle. Buffers that a GPU uses are
// kept, since freeing them would stall that GPU. Used under the engine's lock.
#pragma once

#include <list>

#include "base/scheduler.h"
#include "memory/gpus.h"
#include "memory/registration.h"

namespace tx {

struct BounceBuffer {
  std::shared_ptr<void> memory;
  uintptr_t address;
  std::shared_ptr<void> pin = {};  // keeps host memory pinned for CUDA
  RegistrationPtr registration = {};
  bool serves_gpu = false;  // it is GPU memory, or host memory that has been claimed for a GPU
};
using BounceBufferPtr = std::shared_ptr<BounceBuffer>;

class BouncePool final : public Task {
 public:
  // Holds buffers on behalf of a peer, which may stall and never finish reading them.
  class Holder {
   public:
    // Called when other claims have waited too long. The holder must drop its claims as soon as it
    // can, even if that fails its transfers.
    virtual void reclaim() = 0;

   protected:
    ~Holder() = default;
  };

  // A request for one buffer. It waits in the pool's queue, and then holds the buffer. Destroying
  // it leaves the queue or returns the buffer.
  class Claim {
   public:
    Claim(std::shared_ptr<BouncePool> pool, int gpu, Task& task, Holder* holder);
    Claim(const Claim&) = delete;
    ~Claim();

    // Null until the claim has been served.
    const BounceBuffer* buffer() const { return buffer_.get(); }

   private:
    friend class BouncePool;

    const std::shared_ptr<BouncePool> pool_;
    const int gpu_;
    Task& task_;
    Holder* const holder_;
    BounceBufferPtr buffer_;
    std::list<Claim*>::iterator place_;
  };

  BouncePool(Scheduler& scheduler, std::shared_ptr<Registrar> registrar, Gpus& gpus, int device,
             size_t buffer_size);

  // A slow call, which must come before any other call of the pool.
  void add_first_buffer() { free_.push_back(make_buffer()); }
  // `gpu` is the device that will copy to or from the buffer, or kHost. `task` is woken when the
  // claim is served. The task and the holder must outlive the claim.
  std::unique_ptr<Claim> claim(int gpu, Task& task, Holder* holder = nullptr);
  // Ends the registrations, and returns the references that keep the buffers' memory mapped. The
  // pool must have no claims.
  std::vector<std::shared_ptr<void>> close();

  const int device;  // where the buffers are: a GPU's ordinal, or kHost
  const size_t buffer_size;

 private:
  void advance() override;
  void serve();
  void grow_or_reclaim();
  void shrink();
  void start(std::function<void()> slow_call);
  void set_timer(Time when);
  BounceBufferPtr make_buffer();
  size_t size() const { return free_.size() + served_.size(); }

  Scheduler& scheduler_;
  std::shared_ptr<Registrar> registrar_;
  Gpus& gpus_;

  std::vector<BounceBufferPtr> free_;
  std::list<Claim*> waiting_, served_;  // oldest first
  RequestPtr call_;                     // the slow call that makes or pins `pending_`
  BounceBufferPtr pending_;
  Time last_served_, last_returned_, next_growth_, timer_;
};

}  // namespace tx
