// What lives in a CUDA context. Each object keeps its context alive, and makes it current only for
// the length of a call, so any thread may use or drop it.
//
// Making or freeing memory, a pin or a mapping can stall the whole device: keep them for reuse.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "memory/gpus.h"
#include "transport/common/cuda/driver.h"

namespace tx::cuda {

class Context;
using ContextPtr = std::shared_ptr<Context>;

// A device's primary context, which torch, CuPy and JAX all use.
class Context {
 public:
  // It throws rather than create one. All users of a device share one Context.
  static ContextPtr of(int ordinal);

  explicit Context(int ordinal);
  Context(const Context&) = delete;
  ~Context();

  // Makes it current, unless it is already.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false;
  };

  // False in a forked child, which has to leave it all alone.
  bool ours() const;

  // Events are used again, so that a warm transfer makes none. The context must be current.
  Handle take_event();
  void give_back(Handle event);

 private:
  const unsigned generation_;
  int device_;
  Handle handle_;
  std::mutex mutex_;
  std::vector<Handle> spare_events_;
};

// While any thread captures a graph, a thread's queries and allocations would break that capture
// unless it has said that they are safe. This says so until the calling thread restores its mode,
// which the application's threads do as they leave the engine. Repeating either costs nothing.
void relax_capture_mode();
void restore_capture_mode();

// Owns one of a context's handles, of type T.
template <class T>
class Owned {
 public:
  // `make` fills the handle in, with the context current, or throws.
  Owned(ContextPtr context, const std::function<void(T*)>& make, Result (*Api::*destroy)(T))
      : context_(std::move(context)), destroy_(destroy) {
    Context::Scope scope(*context_);
    relax_capture_mode();
    make(&handle_);
  }
  Owned(Owned&&) = default;
  ~Owned() {
    if (!context_ || !context_->ours()) return;
    Context::Scope scope(*context_);
    relax_capture_mode();
    (api().*destroy_)(handle_);
  }

  T get() const { return handle_; }
  const ContextPtr& context() const { return context_; }

 private:
  ContextPtr context_;
  Result (*Api::*destroy_)(T);
  T handle_{};
};

// It does not wait for the default stream, nor that for it.
Owned<Handle> make_stream(ContextPtr context);
Owned<Address> allocate(ContextPtr context, size_t size);

// Events in some streams. Add them on one thread, and then any thread may ask.
class EventFence final : public Fence {
 public:
  EventFence() = default;
  EventFence(const EventFence&) = delete;
  ~EventFence() override;

  // The point that the stream's queue has reached. The context must be current.
  void add(ContextPtr context, Handle stream);
  bool empty() const { return events_.empty(); }
  bool passed() const override;
  void wait() const;

 private:
  std::vector<std::pair<ContextPtr, Handle>> events_;
};

// An event in such a stream would become part of the graph. The context must be current.
bool is_capturing(Handle stream);
// For a stream that is not capturing. The context must be current.
bool is_idle(Handle stream);

}  // namespace tx::cuda
