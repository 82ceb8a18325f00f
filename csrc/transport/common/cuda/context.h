// CUDA contexts, and owners for what is created in them: streams, events, memory and mappings.
//
// Allocating or freeing memory, a pin or a mapping can stall the whole device, so callers keep them
// for reuse. Each object keeps its context alive, and makes it current only for the length of a
// call, so any thread may use or drop the object.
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
  // Returns the Context that all users of the device share. It never creates a primary context: if
  // the application has none on the device, it throws kBackendUnavailable.
  static ContextPtr of(int ordinal);

  explicit Context(int ordinal);
  Context(const Context&) = delete;
  ~Context();

  // Makes the context current on this thread for the life of the Scope.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false;
  };

  // False in a forked child, which must not use or destroy the context or any of its handles.
  bool is_valid() const;

  // Events are pooled, so that repeated transfers create none. The context must be current.
  Handle take_event();
  void return_event(Handle event);

 private:
  const unsigned generation_;
  int device_;
  Handle handle_;
  std::mutex mutex_;
  std::vector<Handle> spare_events_;
};

// While any thread captures a CUDA graph, another thread's queries and allocations would break the
// capture, unless that other thread is in the relaxed capture mode. These functions put the calling
// thread in that mode, and restore its earlier mode. The application's threads restore theirs as
// they leave the engine. Repeating either call costs nothing.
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
    if (!context_ || !context_->is_valid()) return;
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

// Makes a non-blocking stream, which does not synchronise with the default stream.
Owned<Handle> make_stream(ContextPtr context);
Owned<Address> allocate(ContextPtr context, size_t size);
// A slow call, since loading may wait for the whole device.
Owned<Handle> load_module(ContextPtr context, const char* ptx);

// A Fence made of CUDA events. One thread adds the events, and after that any thread may query.
class EventFence final : public Fence {
 public:
  EventFence() = default;
  EventFence(const EventFence&) = delete;
  ~EventFence() override;

  // Records an event after the work that is queued on the stream. The context must be current.
  void add(ContextPtr context, Handle stream);
  bool empty() const { return events_.empty(); }
  bool passed() const override;
  void wait() const;

 private:
  std::vector<std::pair<ContextPtr, Handle>> events_;
};

// Whether the stream is capturing a graph, of which an event recorded on it would become a part.
// The context must be current.
bool is_capturing(Handle stream);
// Whether all of the stream's work has ended. The stream must not be capturing, and the context
// must be current.
bool is_idle(Handle stream);

}  // namespace tx::cuda
