// Bounce buffers: our own memory, registered once, for the bytes that cannot be moved in place.
// Used under the engine's lock.
//
// A pool always has one buffer, so a claim may wait but never fails. Claims are served in order. It
// grows while they wait, and shrinks when it is idle, but for the buffers that serve a GPU: freeing
// those would stall it.
#pragma once

#include <list>

#include "base/scheduler.h"
#include "memory/gpus.h"
#include "memory/registration.h"

namespace tx {

struct BounceBuffer {
  std::shared_ptr<void> memory;
  uintptr_t address;
  std::shared_ptr<void> pin = {};
  RegistrationPtr registration = {};
  bool serves_gpu = false;
};
using BounceBufferPtr = std::shared_ptr<BounceBuffer>;

class BouncePool final : public Task {
 public:
  // Whoever keeps buffers for a peer, which may never finish with them.
  class Holder {
   public:
    // Drops its claims as soon as it can, whatever becomes of its transfers.
    virtual void reclaim() = 0;

   protected:
    ~Holder() = default;
  };

  // A place in the queue, and then a buffer. Dropping it gives either back.
  class Claim {
   public:
    Claim(std::shared_ptr<BouncePool> pool, int gpu, Task& task, Holder* holder);
    Claim(const Claim&) = delete;
    ~Claim();

    // Null until it has been served.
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

  // A slow call, which comes before any other.
  void add_first_buffer() { free_.push_back(make_buffer()); }
  // `gpu` is the one that will copy to or from the buffer, or kHost. The task is woken if it has to
  // wait. Both it and the holder outlive the claim.
  std::unique_ptr<Claim> claim(int gpu, Task& task, Holder* holder = nullptr);
  // For a pool with no claims. It ends the registrations, and returns what keeps the memory mapped.
  std::vector<std::shared_ptr<void>> close();

  const int device;
  const size_t buffer_size;

 private:
  void advance() override;
  void serve();
  void relieve_shortage();
  void shrink();
  void start(std::function<void()> slow_call);
  void set_timer(Time when);
  BounceBufferPtr make_buffer();
  size_t size() const { return free_.size() + served_.size(); }

  Scheduler& scheduler_;
  std::shared_ptr<Registrar> registrar_;
  Gpus& gpus_;

  std::vector<BounceBufferPtr> free_;
  std::list<Claim*> waiting_, served_;  // the oldest first
  RequestPtr call_;                     // makes or pins `pending_`
  BounceBufferPtr pending_;
  Time last_served_, last_returned_, next_growth_, timer_;
};

}  // namespace tx
