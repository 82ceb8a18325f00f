// Request, the handle of an asynchronous operation: a batch of reads, a copy, a wait for a stream,
// or a slow call on a service thread.
//
// A request is either polled, and does its work in progress(), or is finished by another thread.
// The Scheduler wakes a task when the request that it waits for is done. Thread-safe, except that
// only one thread at a time calls progress().
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/error.h"

namespace tx {

class Copier;

// A queue through which other threads report completions to an engine. A number is the token of a
// finished request, or the serial number of a registration that has ended.
class CompletionQueue {
 public:
  // Sets the function that wakes the engine from its sleep. The function may be empty.
  void set_wakeup(std::function<void()> wakeup);
  void push(uint64_t number, bool wake = true);
  bool empty() const { return empty_; }
  // Removes and returns all the numbers.
  std::vector<uint64_t> take();
  void wake();

 private:
  std::mutex mutex_;
  std::function<void()> wakeup_;
  std::vector<uint64_t> numbers_;
  std::atomic<bool> empty_ = true;
};

// The base class is not polled: the thread that does the work calls finish().
class Request {
 public:
  virtual ~Request() = default;

  // Whether the request needs calls of progress() in order to advance.
  virtual bool is_polled() const { return false; }
  // Does a bounded amount of work, outside the engine's lock. Returns false if there was nothing to
  // do but wait. Throwing an Error finishes the request with that error.
  virtual bool progress(Copier&) { return false; }
  // Asks the request to end soon. This must not block, and the request may still succeed.
  virtual void cancel() {}

  // Completes the request, which promises that the operation will not touch its memory again. Only
  // the first call has an effect.
  void finish(std::optional<Error> error = {}) noexcept;
  bool done() const { return done_.load(std::memory_order_acquire); }
  // Valid once done() is true.
  const std::optional<Error>& error() const { return error_; }

  // The number of bytes that have arrived so far. It stays 0 if the request cannot tell.
  std::atomic<uint64_t> moved = 0;
  // How long the request should take. The scheduler busy-polls it for that long before backing off.
  Duration expected{};

 private:
  friend class Scheduler;

  std::mutex mutex_;
  std::atomic<bool> done_ = false;
  std::optional<Error> error_;
  std::shared_ptr<CompletionQueue> queue_;
  uint64_t token_ = 0;
  Time due_;  // the time of its next poll
};
using RequestPtr = std::shared_ptr<Request>;

// Allocates nothing.
Error out_of_memory();
inline Error cancelled(const char* work) {
  return Error(ErrorCode::kCancelled, "the ", work, " was cancelled");
}

// The backoff between two polls of something that has shown no progress for `waited`. It is 0 at
// first and then a fraction of `waited`, so a stopped peer or a long kernel costs almost no CPU.
Duration backoff_after(Duration waited);

// Runs `work`, and returns the Error that it throws, if any. std::bad_alloc becomes an Error too.
template <class Work>
std::optional<Error> error_of(Work&& work) noexcept {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

}  // namespace tx
